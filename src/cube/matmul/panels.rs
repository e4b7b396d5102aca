//! The product of many rows, through Burn's own float product.
//!
//! ```text
//! for each panel, which is as many outputs as a bounded buffer holds:
//!     decode its weights
//!     multiply by Burn's kernel, and write those columns of the output
//! ```

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::FloatTensorOps;
use burn::backend::{Slice, TensorMetadata};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, kernel::into_contiguous};
use burn_quant_kernels::format::{LANES, STEP, Spec};
use cubecl::prelude::*;

use super::band::Four;
use super::quarter::{codes_of, float_levels, group_floats, load_lines, shared_table};
use crate::cube::decode::decode_view;
use crate::cube::launch::{buffer, cube_dim, cubes_for, empty, padded};
use crate::cube::view::{Decoder, KernelView, Regions};

/// Writes whole tiles as `[inputs, outputs]`. A unit takes a step of four outputs.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn decode_tiles<F: Float>(
    lines: &[Four<u32>],
    words: &[u32],
    out: &mut [Four<F>],
    regions: Regions,
    quarters: usize,
    #[comptime] spec: Spec,
    #[define(F)] _dtype: ElemType,
) {
    let table = shared_table(spec, false);
    let (step, across) = (ABSOLUTE_POS / quarters, ABSOLUTE_POS % quarters);
    if step < regions.steps {
        let (tile, quarter) = (regions.first_major / LANES + across / 4, across % 4);
        let loaded = load_lines(lines, &regions, tile, step, quarter, spec);
        #[unroll]
        for group in 0..comptime!(STEP / spec.group) {
            let scale = group_floats(words, &regions, tile, step, quarter, group, spec, false);
            let mut minimum = Four::new(0f32);
            if comptime!(spec.minimum) {
                minimum = group_floats(words, &regions, tile, step, quarter, group, spec, true);
            }
            #[unroll]
            for input in comptime!(group * spec.group)..comptime!((group + 1) * spec.group) {
                let levels = float_levels(
                    codes_of(&loaded, comptime!(input / 4), spec),
                    &table,
                    comptime!(input % 4),
                    spec,
                );
                out[(step * STEP + input) * quarters + across] =
                    Four::<F>::cast_from(scale * levels - minimum);
            }
        }
    }
}

/// The view's axes are the outputs and the inputs.
pub fn by_panel(
    input: CubeTensor,
    words: &CubeTensor,
    view: &KernelView,
    sums_rows: bool,
    bytes: usize,
    out: CubeTensor,
) -> CubeTensor {
    let (outputs, inputs, shape) = (view.axes[0], view.axes[1], out.shape());
    let (rows, client, dtype) = (shape.num_elements() / outputs.len, &words.client, out.dtype);
    let mut input = CubeBackend::float_reshape(into_contiguous(input), [rows, inputs.len].into());
    let mut out = CubeBackend::float_reshape(out, [rows, outputs.len].into());
    let pitch = inputs.len.next_multiple_of(STEP);
    let tiled = match view.decoder {
        Decoder::Block(spec) if !sums_rows => Some(spec),
        _ => None,
    };
    if tiled.is_some() {
        input = padded(input, pitch);
    }
    // A panel starts a tile or a block, or lies within a block.
    let whole = match tiled {
        Some(_) => LANES,
        None if outputs.len > outputs.block => outputs.block,
        None => 1,
    };
    let width = (bytes / (pitch * dtype.size()) / whole).max(1) * whole;
    for first in (0..outputs.len).step_by(width) {
        let len = width.min(outputs.len - first);
        let mut window = view.window(0, first, len);
        let weights = if let Some(spec) = tiled {
            let quarters = len.next_multiple_of(LANES) / 4;
            let panel = empty(words, [pitch, 4 * quarters], dtype);
            decode_tiles::launch(
                client,
                cubes_for(client, pitch / STEP * quarters),
                cube_dim(),
                buffer(words),
                buffer(words),
                buffer(&panel),
                window.regions.arg(),
                quarters,
                spec,
                dtype_to_storage_type(dtype),
            );
            panel
        } else {
            window.axes.swap(0, 1);
            decode_view(words, &window, None, Some(dtype))
        };
        let mut part = CubeBackend::float_matmul(input.clone(), weights);
        if part.shape()[1] > len {
            part = CubeBackend::float_slice(part, &[Slice::full(), (0..len).into()]);
        }
        out = if len == outputs.len {
            part
        } else {
            CubeBackend::float_slice_assign(
                out,
                &[Slice::full(), (first..first + len).into()],
                part,
            )
        };
    }
    CubeBackend::float_reshape(out, shape)
}
