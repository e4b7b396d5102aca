//! Picks and launches the kernel for a product.

pub(super) mod any_layout;
pub(super) mod band;
pub(super) mod panels;
mod quarter;
pub(super) mod rounding;
pub(super) mod stream;

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::features::Plane;

use self::any_layout::{MatrixLaunch, Quads, SIDE, few_rows, many_rows};
use self::band::{BandOptions, ExtentLaunch};
use self::panels::by_panel;
use self::stream::stream_tiles;
use super::family::view_of;
use super::launch::{UNITS, buffer, cube_dim, cubes_for, empty, padded};
use super::view::{Decoder, KernelView, Strides};
use crate::format::{Buffer, Compute, LANES, Product, STEP};

/// The most rows for which reading the weight again and again beats staging it.
const FEW_ROWS: usize = 16;

/// The most bytes of a weight that are ever decoded at once.
const PANEL_BYTES: usize = 64 << 20;

/// A way to multiply. Each takes every layout and shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernel {
    /// Streams the weight past a few rows. Only tiles can round the activations.
    Stream {
        /// Whether the sums cross planes before they cross shared memory.
        planes: bool,
    },
    /// Stages squares of both operands in shared memory.
    Staged,
    /// Decodes panels for Burn's own product, which may round both operands for matrix units.
    Panels {
        /// The most bytes in a panel.
        bytes: usize,
    },
}

pub fn matmul(input: CubeTensor, packed: &Buffer<CubeTensor>, product: Product) -> CubeTensor {
    let (words, layout) = (packed.words(), packed.layout());
    let shape = burn_std::Shape::from(product.output_dims(&input.shape(), layout));
    let (inputs, outputs) = product.lengths(layout.matrix());
    if inputs == 0 || shape.num_elements() == 0 {
        return CubeBackend::float_zeros(shape, &input.device, input.dtype.into());
    }
    let properties = words.client.properties();
    let kernel = match product.compute {
        _ if shape.num_elements() / outputs <= FEW_ROWS => Kernel::Stream {
            planes: properties.features.plane.contains(Plane::Ops)
                && properties.hardware.plane_size_min >= 4,
        },
        Compute::Exact | Compute::Fp8 => Kernel::Staged,
        Compute::Int8 | Compute::AdaptiveInt8 => Kernel::Panels { bytes: PANEL_BYTES },
    };
    let out = empty(words, shape, input.dtype);
    multiply(kernel, input, packed, product, out)
}

/// Multiplies into a contiguous `out`. No dimension is zero.
pub fn multiply(
    kernel: Kernel,
    input: CubeTensor,
    packed: &Buffer<CubeTensor>,
    product: Product,
    out: CubeTensor,
) -> CubeTensor {
    let (words, mut view) = (packed.words(), view_of(packed.layout()));
    view.axes.drain(..view.axes.len() - 2);
    if product.sums_rows {
        view.axes.swap(0, 1);
    }
    let (outputs, inputs) = (view.axes[0], view.axes[1]);
    let rows = out.meta.num_elements() / outputs.len;
    assert_eq!(input.meta.num_elements(), rows * inputs.len, "the input does not fit the weight");
    let (client, dtype) = (&words.client, dtype_to_storage_type(out.dtype));
    let matrix = || MatrixLaunch::new(view.regions.arg(), outputs.arg(), inputs.arg());
    let extent = |pitch| ExtentLaunch::new(rows, outputs.len, pitch);

    match kernel {
        Kernel::Panels { bytes } => {
            return by_panel(input, words, &view, product.sums_rows, bytes, out);
        }
        Kernel::Staged => {
            let cubes = cubes_for(client, UNITS * rows.div_ceil(SIDE) * outputs.len.div_ceil(SIDE));
            many_rows::launch(
                client,
                cubes,
                cube_dim(),
                buffer(words),
                buffer(&input),
                buffer(&out),
                matrix(),
                extent(inputs.len),
                view.decoder,
                dtype,
            );
        }
        Kernel::Stream { planes } => {
            let int8 = product.compute.allows_integers();
            let tallest = tallest_band(view.decoder, product.sums_rows, int8);
            let (band, sliced) =
                (rows.next_power_of_two().min(tallest), view.regions.first_major > 0);
            let options = BandOptions { rows: band, int8, planes, sliced };
            let cubes = cubes_for(
                client,
                UNITS * rows.div_ceil(options.rows) * outputs.len.div_ceil(LANES),
            );
            let pitch = inputs.len.next_multiple_of(STEP);
            let (input, result) = (buffer(&padded(input, pitch)), buffer(&out));
            match view.decoder {
                // SAFETY: a `Buffer` holds all of its layout's tiles, and the input's rows are padded
                // to whole steps, so the kernel's reads lie within both. It clamps its rows, and
                // checks each write.
                Decoder::Block(spec) if !product.sums_rows => unsafe {
                    let (lines, words) = (buffer(words), buffer(words));
                    stream_tiles::launch_unchecked(
                        client,
                        cubes,
                        cube_dim(),
                        lines,
                        words,
                        input,
                        result,
                        view.regions.arg(),
                        extent(pitch),
                        spec,
                        options,
                        dtype,
                    );
                },
                decoder => {
                    let options = BandOptions { int8: false, sliced: false, ..options };
                    few_rows::launch(
                        client,
                        cubes,
                        cube_dim(),
                        buffer(words),
                        input,
                        result,
                        matrix(),
                        extent(pitch),
                        decoder,
                        quads(&view),
                        options,
                        dtype,
                    );
                }
            }
        }
    }
    out
}

/// The most rows that one pass over the weight serves. More would spill registers.
pub(super) fn tallest_band(decoder: Decoder, sums_rows: bool, int8: bool) -> usize {
    match decoder {
        // Each group of a step has a minimum to take off.
        Decoder::Block(spec) if int8 && spec.minimum && spec.group < STEP => 2,
        Decoder::Block(spec) if spec.bits <= 4 && !sums_rows => 4,
        _ => 2,
    }
}

fn quads(view: &KernelView) -> Quads {
    let runs = |axis: &Strides, other: &Strides| {
        let starts =
            [view.regions.first_major, other.major_stride, axis.len, axis.block.min(axis.len)];
        matches!(view.decoder, Decoder::Scheme(_))
            && axis.major_stride == 1
            && starts.iter().all(|start| start.is_multiple_of(4))
    };
    match (&view.axes[0], &view.axes[1]) {
        (outputs, inputs) if runs(outputs, inputs) => Quads::Outputs,
        (outputs, inputs) if runs(inputs, outputs) => Quads::Inputs,
        _ => Quads::None,
    }
}
