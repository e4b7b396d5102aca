//! Decodes any layout, whole or by rows.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use burn_std::DType;
use cubecl::prelude::*;

use super::launch::{buffer, cube_dim, cubes_for, empty};
use super::read::{Axis, Kind, Regions, View, grid_scale, value_at};

use crate::format::{Grid, Layout};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    pub kind: Kind,
    /// Whether the first axis goes through a list of indices.
    pub indexed: bool,
    /// Whether to write each value's scale in its place.
    pub scales: bool,
}

#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn decode_kernel<F: Float>(
    words: &[u32],
    indices: &[u32],
    out: &mut [F],
    regions: Regions,
    axes: Sequence<Axis>,
    count: usize,
    #[comptime] options: Options,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS >= count {
        terminate!();
    }
    let (kind, rank) = (comptime!(options.kind), axes.len().comptime());
    let mut rest = ABSOLUTE_POS;
    let mut code = 0usize;
    let mut scale = 0usize;
    #[unroll]
    for outward in 0..rank {
        let axis = axes.index(comptime!(rank - 1 - outward));
        let mut position = rest % axis.len;
        if comptime!(options.indexed && outward + 1 == rank) {
            // A kernel cannot report a bad index, but it must not read outside the buffer.
            position = min(usize::cast_from(indices[rest]), axis.len - 1);
        }
        rest /= axis.len;
        code += axis.code(position);
        scale += axis.scale(position, kind);
    }
    let value = if comptime!(options.scales) {
        grid_scale(words, &regions, regions.scale + scale, comptime!(kind.coding()))
    } else {
        value_at(words, &regions, code, scale, kind)
    };
    out[ABSOLUTE_POS] = F::cast_from(value);
}

/// `dtype` is the type of the values, or `None` for their scales.
pub(super) fn decode_view(
    words: &CubeTensor,
    view: &View,
    indices: Option<&CubeTensor>,
    dtype: Option<DType>,
) -> CubeTensor {
    let mut dims: Vec<_> = view.axes.iter().map(|axis| axis.len).collect();
    if let Some(indices) = indices {
        dims[0] = indices.meta.num_elements();
    }
    let out = empty(words, dims, dtype.unwrap_or(DType::F32));
    let count = out.meta.num_elements();
    if count > 0 {
        decode_kernel::launch(
            &words.client,
            cubes_for(&words.client, count),
            cube_dim(),
            buffer(words),
            buffer(indices.unwrap_or(words)),
            buffer(&out),
            view.regions(),
            view.all_axes(),
            count,
            Options { kind: view.kind, indexed: indices.is_some(), scales: dtype.is_none() },
            dtype_to_storage_type(out.dtype),
        );
    }
    out
}

/// The values in `dtype`, or without one their scales.
pub fn decode(words: &CubeTensor, layout: &Layout, dtype: Option<DType>) -> CubeTensor {
    decode_view(words, &View::of(layout), None, dtype)
}

/// As [`decode`], for the positions of the first axis that 32-bit `indices` name.
pub fn decode_rows(
    words: &CubeTensor,
    layout: &Layout,
    indices: &CubeTensor,
    dtype: Option<DType>,
) -> CubeTensor {
    decode_view(words, &View::of(layout), Some(indices), dtype)
}

#[cube(launch)]
pub fn copy_word(words: &[u32], out: &mut [u32], index: usize) {
    out[0] = words[index];
}

pub fn global_scale(words: &CubeTensor, grid: &Grid) -> CubeTensor {
    let out = empty(words, [1], DType::F32);
    let (count, dim) = (CubeCount::new_single(), CubeDim::new_single());
    copy_word::launch(&words.client, count, dim, buffer(words), buffer(&out), grid.global_at() / 4);
    out
}
