//! Picks the kernel for a product. Those that have matched a portable one compete under CubeCL's autotune.

use core::fmt;
use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};

use burn::backend::ops::FloatTensorOps;
use burn::backend::{TensorData, TensorMetadata, read_sync};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::{Compute, Levels, Product};
use burn_std::DType;
use cubecl::prelude::Client;
use cubecl::tune::{LocalTuner, Tunable, TunableSet, local_tuner};

use super::float16::choice::Reading;
use super::float16::twins::Float16;
use super::tiled::abilities::has_planes;
use super::tiled::activations::rounding_units;
use super::tiled::{self, Tiled};
use super::{FEW_ROWS, Kernel, float16, multiply, oriented, product_by};
use crate::buffer::Buffer;
use crate::cube::trust::{can_wait, is_trusted, variant};
use crate::cube::view::{Decoder, KernelView};

/// The most bytes of a weight that are ever decoded at once.
const PANEL_BYTES: usize = 64 << 20;

/// The outputs of a weight that a tiled kernel is first checked on.
const CHECKED_OUTPUTS: usize = 200;

/// A product with fewer weights takes the time of its launches, whatever its kernel.
const MEASURED_FROM: usize = 1 << 17;

/// For each list of kernels and size of product, the place of the fastest.
static FASTEST: RwLock<BTreeMap<u64, usize>> = RwLock::new(BTreeMap::new());

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stream { .. } => f.write_str("stream"),
            Self::Staged => f.write_str("staged"),
            Self::Panels { .. } => f.write_str("panels"),
            Self::Tiled(own) => own.method.fmt(f),
            Self::Float16(own) => own.method.fmt(f),
        }
    }
}

impl Kernel {
    /// Whether a portable kernel could be faster. Some compilers emulate `dp4a` and cooperative matrices, and do not say.
    fn may_be_emulated(self) -> bool {
        match self {
            Self::Tiled(own) => matches!(own.method, tiled::Method::Dots(_)),
            Self::Float16(own) => matches!(own.method, float16::Method::Cooperative(_)),
            _ => false,
        }
    }
}

/// The product is not empty.
pub fn choose(input: &CubeTensor, packed: &Buffer<CubeTensor>, product: Product) -> Kernel {
    let (client, view) = (&packed.words().client, oriented(packed.layout(), product));
    let ([outputs, inputs], dtype) = ([0, 1].map(|axis| view.axes[axis].len), input.dtype);
    let rows = input.shape().num_elements() / inputs;
    let portable = match product.compute {
        _ if rows <= FEW_ROWS => Kernel::Stream { planes: has_planes(client) },
        Compute::Exact | Compute::Fp8 => Kernel::Staged,
        _ => Kernel::Panels { bytes: PANEL_BYTES },
    };
    let mut trusted = fast_kernels(client, &view, product, rows, dtype)
        .filter(|&kernel| matches_portable(kernel, packed, product, dtype));
    if outputs * inputs < MEASURED_FROM {
        return trusted.next().unwrap_or(portable);
    }
    let mut kernels = Vec::from_iter(trusted);
    if kernels.iter().all(|kernel| kernel.may_be_emulated()) {
        kernels.push(portable);
    }
    if let [only] = kernels[..] {
        return only;
    }
    let size =
        (packed.layout().format(), [rows.next_power_of_two(), outputs, inputs], dtype, product);
    let key = variant(client, (&kernels, size));
    let known = FASTEST.read().unwrap_or_else(PoisonError::into_inner).get(&key).copied();
    let measure = || {
        let place =
            fastest(&kernels, format!("{size:?}"), (input.clone(), packed.clone(), product))?;
        FASTEST.write().unwrap_or_else(PoisonError::into_inner).insert(key, place);
        Some(place)
    };
    kernels[known.or_else(|| can_wait(client).then(measure)?).unwrap_or(0)]
}

/// The place of the kernel that autotune finds fastest, now or in an earlier process.
fn fastest(
    kernels: &[Kernel],
    size: String,
    operands: (CubeTensor, Buffer<CubeTensor>, Product),
) -> Option<usize> {
    static TUNER: LocalTuner<String, u64> = local_tuner!();
    type Operands = (CubeTensor, Buffer<CubeTensor>, Product);

    let (client, key) = (operands.0.client.clone(), size.clone());
    let tunable = |&kernel: &Kernel| {
        Tunable::<String, Operands, _, _>::identified(
            kernel,
            move |(input, packed, product): Operands| {
                Ok::<_, String>(product_by(kernel, input, &packed, product))
            },
        )
    };
    let set = TunableSet::new_cloning_inputs(move |_: &Operands| key.clone());
    let (set, device) =
        (Arc::new(kernels.iter().map(tunable).fold(set, TunableSet::with)), variant(&client, ()));
    TUNER.execute(&device, &client, set.clone(), operands);
    let fastest = TUNER.fastest_identity(&device, &set, &size)?;
    log::debug!("{fastest} is the fastest of {} kernels for {size}", kernels.len());
    kernels.iter().position(|&kernel| kernel == fastest)
}

/// The kernels that the device may have for a product, the likeliest to be fastest first.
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
    let (tiling, rows) = match &kernel {
        Kernel::Tiled(tiled) => (tiled.tiling, tiled.method.rows()),
        Kernel::Float16(own) => (own.tiling, own.method.patch()[0]),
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
    // Bytes come from a kernel of their own, which is compiled apart for long rows.
    let len = product.lengths(layout.matrix()).0;
    let rounding = matches!(kernel, Kernel::Tiled(_)).then(|| rounding_units(len));
    is_trusted(
        &words.client,
        (kernel, dtype, rounding),
        format_args!("{} by {} rows, {kernel}", layout.format(), dtype.name()),
        tolerance,
        || run(Kernel::Staged),
        || run(kernel),
    )
}
