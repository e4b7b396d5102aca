//! Launches the kernel for a product.

pub(super) mod any_layout;
pub(super) mod band;
pub mod choice;
pub mod float16;
pub(super) mod fp8;
pub(super) mod grid;
pub(super) mod panels;
mod quarter;
pub(super) mod stream;
pub mod tiled;

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::{Compute, LANES, Layout, Product, STEP};
use burn_std::DType;

use self::any_layout::{Quads, SIDE, few_rows, many_rows, matrix_arg};
use self::band::{BandOptions, ExtentLaunch, FLOAT_BAND};
use self::choice::choose;
use self::float16::Float16Kernel;
use self::grid::launches;
use self::panels::by_panel;
use self::stream::stream_tiles;
use self::tiled::Tiled;
use super::family::rotated::rotated;
use super::family::view_of;
use super::launch::{buffer, cube_dim, empty, padded};
use super::view::{Decoder, KernelView, Strides};
use crate::buffer::Buffer;

/// The most rows for which reading the weight again and again beats staging it.
const FEW_ROWS: usize = 16;

/// A way to multiply. The first three are portable, and take every layout and shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant)] // It lives for one launch.
pub enum Kernel {
    /// Streams the weight past a few rows of floats.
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
    /// Rounds the activations to bytes.
    Tiled(Tiled),
    /// Rounds both operands to 16-bit floats.
    Float16(Float16Kernel),
}

/// A weight as a product sees it: its axes are the outputs and the inputs.
pub fn oriented(layout: &Layout, product: Product) -> KernelView {
    let mut view = view_of(layout);
    view.axes.drain(..view.axes.len() - 2);
    if product.sums_rows {
        view.axes.swap(0, 1);
    }
    view
}

pub fn matmul(input: CubeTensor, packed: &Buffer<CubeTensor>, product: Product) -> CubeTensor {
    let (words, layout) = (packed.words(), packed.layout());
    let shape = burn_std::Shape::from(product.output_dims(&input.shape(), layout));
    if product.lengths(layout.matrix()).0 == 0 || shape.num_elements() == 0 {
        return CubeBackend::float_zeros(shape, &input.device, input.dtype.into());
    }
    let Layout::Rotated(layout) = layout else { return with_stored(input, packed, product) };
    let (dtype, rotation) = (input.dtype, (words, layout));
    // Sums of a block may leave the range of f16.
    if product.sums_rows {
        let input = CubeBackend::float_cast(input, burn::backend::FloatDType::F32);
        return rotated(&with_stored(input, packed, product), rotation, true, dtype);
    }
    let output = with_stored(rotated(&input, rotation, false, DType::F32), packed, product);
    CubeBackend::float_cast(output, dtype.into())
}

/// The product, which is not empty, with the values that the layout's view gives.
fn with_stored(input: CubeTensor, packed: &Buffer<CubeTensor>, product: Product) -> CubeTensor {
    product_by(choose(&input, packed, product), input, packed, product)
}

fn product_by(
    kernel: Kernel,
    input: CubeTensor,
    packed: &Buffer<CubeTensor>,
    product: Product,
) -> CubeTensor {
    let (words, layout) = (packed.words(), packed.layout());
    let (shape, view) = (product.output_dims(&input.shape(), layout), oriented(layout, product));
    let is_rounded_apart = product.compute == Compute::Fp8 && !matches!(kernel, Kernel::Tiled(_));
    let input = if is_rounded_apart { fp8::rounded(&input) } else { input };
    let out = empty(words, shape, input.dtype);
    multiply(kernel, input, packed, &view, product.sums_rows, out)
}

/// Multiplies by an [`oriented`] view, into a contiguous `out`. No dimension is zero.
pub fn multiply(
    kernel: Kernel,
    input: CubeTensor,
    packed: &Buffer<CubeTensor>,
    view: &KernelView,
    sums_rows: bool,
    out: CubeTensor,
) -> CubeTensor {
    let (words, outputs, inputs) = (packed.words(), view.axes[0], view.axes[1]);
    let rows = out.meta.num_elements() / outputs.len;
    assert_eq!(input.meta.num_elements(), rows * inputs.len, "the input does not fit the weight");
    let (client, dtype) = (&words.client, dtype_to_storage_type(out.dtype));
    let extent = |pitch| ExtentLaunch::new(rows, outputs.len, pitch);

    match kernel {
        Kernel::Tiled(tiled) => return tiled.multiply(&input, packed, view, sums_rows, out),
        Kernel::Float16(kernel) => return kernel.multiply(&input, words, view, out),
        Kernel::Panels { bytes } => return by_panel(input, words, view, sums_rows, bytes, out),
        Kernel::Staged => {
            let input = into_contiguous(input);
            for (cubes, grid) in launches(client, rows.div_ceil(SIDE), outputs.len.div_ceil(SIDE)) {
                many_rows::launch(
                    client,
                    cubes,
                    cube_dim(),
                    buffer(words),
                    buffer(&input),
                    buffer(&out),
                    matrix_arg(view),
                    extent(inputs.len),
                    grid,
                    view.decoder,
                    dtype,
                );
            }
        }
        Kernel::Stream { planes } => {
            let band = if rows == 1 { 1 } else { FLOAT_BAND };
            let options = BandOptions { rows: band, planes, sliced: view.regions.first_major > 0 };
            let pitch = inputs.len.next_multiple_of(STEP);
            let input = into_contiguous(padded(input, pitch));
            for (cubes, grid) in launches(client, rows.div_ceil(band), outputs.len.div_ceil(LANES))
            {
                match view.decoder {
                    // SAFETY: a `Buffer` holds all of its layout's tiles, and the input's rows are padded
                    // to whole steps, so the kernel's reads lie within both. It clamps its rows, and
                    // checks each write.
                    Decoder::Block(spec) if !sums_rows => unsafe {
                        let (lines, words) = (buffer(words), buffer(words));
                        stream_tiles::launch_unchecked(
                            client,
                            cubes,
                            cube_dim(),
                            lines,
                            words,
                            buffer(&input),
                            buffer(&out),
                            view.regions.arg(),
                            extent(pitch),
                            grid,
                            spec,
                            options,
                            dtype,
                        );
                    },
                    decoder => {
                        let options = BandOptions { sliced: false, ..options };
                        few_rows::launch(
                            client,
                            cubes,
                            cube_dim(),
                            buffer(words),
                            buffer(&input),
                            buffer(&out),
                            matrix_arg(view),
                            extent(pitch),
                            grid,
                            decoder,
                            quads(view),
                            options,
                            dtype,
                        );
                    }
                }
            }
        }
    }
    out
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
