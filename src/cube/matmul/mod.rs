//! Picks and launches the kernel for a product.

pub(super) mod any_layout;
pub(super) mod band;
pub mod float16;
pub(super) mod fp8;
pub(super) mod grid;
pub(super) mod panels;
mod quarter;
pub(super) mod stream;
pub mod tiled;

use core::fmt::Display;

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::FloatTensorOps;
use burn::backend::{TensorData, TensorMetadata, read_sync};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::{Compute, LANES, Layout, Levels, Product, STEP};
use burn_std::DType;
use cubecl::prelude::Client;

use self::any_layout::{Quads, SIDE, few_rows, many_rows, matrix_arg};
use self::band::{BandOptions, ExtentLaunch, FLOAT_BAND};
use self::float16::Float16Kernel;
use self::float16::choice::Reading;
use self::float16::twins::Float16;
use self::grid::launches;
use self::panels::by_panel;
use self::stream::stream_tiles;
use self::tiled::Tiled;
use self::tiled::abilities::has_planes;
use super::family::rotated::rotated;
use super::family::view_of;
use super::launch::{buffer, cube_dim, empty, padded};
use super::trust::is_trusted;
use super::view::{Decoder, KernelView, Strides};
use crate::buffer::Buffer;

/// The most rows for which reading the weight again and again beats staging it.
const FEW_ROWS: usize = 16;

/// The most bytes of a weight that are ever decoded at once.
const PANEL_BYTES: usize = 64 << 20;

/// The outputs of a weight that a tiled kernel is first checked on.
const CHECKED_OUTPUTS: usize = 200;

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
    let (words, layout) = (packed.words(), packed.layout());
    let shape = burn_std::Shape::from(product.output_dims(&input.shape(), layout));
    let rows = shape.num_elements() / product.lengths(layout.matrix()).1;
    let view = oriented(layout, product);
    let mut fast = fast_kernels(&words.client, &view, product, rows, input.dtype);
    let kernel = match product.compute {
        _ if let Some(kernel) =
            fast.find(|&kernel| matches_portable(kernel, packed, product, input.dtype)) =>
        {
            kernel
        }
        _ if rows <= FEW_ROWS => Kernel::Stream { planes: has_planes(&words.client) },
        Compute::Exact | Compute::Fp8 => Kernel::Staged,
        _ => Kernel::Panels { bytes: PANEL_BYTES },
    };
    let is_rounded_apart = product.compute == Compute::Fp8 && !matches!(kernel, Kernel::Tiled(_));
    let input = if is_rounded_apart { fp8::rounded(&input) } else { input };
    let out = empty(words, shape, input.dtype);
    multiply(kernel, input, packed, &view, product.sums_rows, out)
}

/// The kernels that the device may have for a product, the fastest first.
fn fast_kernels(
    client: &Client,
    view: &KernelView,
    product: Product,
    rows: usize,
    dtype: DType,
) -> impl Iterator<Item = Kernel> + use<> {
    let reading = Reading::of(view, product, rows, dtype);
    let in_float16 = |method| Some(Kernel::Float16(reading?.kernel(client, method)));
    let tuned = reading.and_then(|reading| reading.tuned(client, rows, view.axes[0].len));
    let cooperative =
        reading.filter(|_| rows > FEW_ROWS).and_then(|reading| reading.cooperative(client));
    let in_bytes = Tiled::choose(client, view, product, rows).map(Kernel::Tiled);
    let mut kernels = [tuned.and_then(in_float16), in_bytes, cooperative.and_then(in_float16)];
    // With few rows, looking up a table's bytes is faster by a third than looking up its floats.
    if let (Some(float16::Method::Streaming(_)), Some(reading)) = (tuned, reading)
        && matches!(reading.tiling.spec.levels, Levels::Table(_))
    {
        kernels.swap(0, 1);
    }
    kernels.into_iter().flatten()
}

/// Tries a kernel on the first outputs of the first weight that it is wanted for.
pub fn matches_portable(
    kernel: Kernel,
    packed: &Buffer<CubeTensor>,
    product: Product,
    dtype: DType,
) -> bool {
    let (tiling, rows, method): (_, _, &dyn Display) = match &kernel {
        Kernel::Tiled(tiled) => (tiled.tiling, tiled.method.rows(), &tiled.method),
        Kernel::Float16(own) => (own.tiling, own.method.patch()[0], &own.method),
        _ => return true,
    };
    let (words, layout) = (packed.words(), packed.layout());
    let run = |kernel| {
        let view = oriented(layout, product);
        let view = view.window(0, 0, view.axes[0].len.min(CHECKED_OUTPUTS));
        let input = tiling.sample(rows + 3, view.axes[1].len).convert_dtype(dtype);
        // Reused memory may hold the result of another kernel's check.
        let out =
            TensorData::full([input.shape()[0], view.axes[0].len], f32::NAN).convert_dtype(dtype);
        let [input, out] =
            [input, out].map(|data| CubeBackend::float_from_data(data, &words.device));
        let out = into_contiguous(out);
        // What is learned about a window does not hold for the weight.
        let window = Buffer::new(words.clone(), layout.clone());
        let out = multiply(kernel, input, &window, &view, product.sums_rows, out);
        read_sync(CubeBackend::float_into_data(out))
    };
    // As bytes NF4's levels are rounded, and FP8 units keep fewer bits of a sum.
    let tolerance = match kernel {
        Kernel::Float16(own) if own.twins.float == Float16::F16 => 2e-3,
        Kernel::Float16(_) => 1e-2,
        _ if tiling.fp8 => 1e-3,
        _ if matches!(tiling.decoder, Decoder::Absmax(_)) => 2e-2,
        _ => 1e-4,
    };
    is_trusted(
        &words.client,
        (kernel, dtype),
        format_args!("{} by {} rows, {method}", layout.format(), dtype.name()),
        tolerance,
        || run(Kernel::Staged),
        || run(kernel),
    )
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
