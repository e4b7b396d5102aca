//! Each 16-bit kernel, forced in turn, against the CPU's exact product.

use burn::prelude::*;
use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use burn_quant::testing::ForcedFloat16::{self, Cooperative, Squares, Streaming, Warpgroups};
use burn_quant::testing::OnGpu;
use burn_quant::{Compute, Format, QTensor};
use burn_quant_suite::Trial;

use crate::gpu::relative_error;
use crate::kernels::{formats, is_tiled, packed, uneven};

/// The normalised mean squared error that `Compute::Float16` promises.
pub const BOUND: f32 = 5e-5;

const SPARSE: ForcedFloat16 = Streaming { processors: 1 << 20, plain: false };
const CROWDED: ForcedFloat16 = Streaming { processors: 1, plain: false };
const PLAIN: ForcedFloat16 = Streaming { processors: 1, plain: true };
const SWIZZLED: ForcedFloat16 = Squares { swizzled: true, plain: false };
const PADDED: ForcedFloat16 = Squares { swizzled: false, plain: true };

pub fn trials(device: &CubeDevice) -> Vec<Trial> {
    type Case = fn(&CubeDevice, Format);
    let cases: [(_, Case); 6] = [
        ("few_rows", few_rows),
        ("squares", squares),
        ("each_weight", each_weight),
        ("half_inputs", half_inputs),
        ("warpgroups", warpgroups),
        ("cooperative", cooperative),
    ];
    let has = |format, forced, dtype| {
        OnGpu::new(device, &weight([16, 384], format), Compute::Float16, false)
            .float16(forced, 1, dtype)
            .is_some()
    };
    let has_f16 = Device::new(device.clone()).supports_dtype(DType::F16);
    let [has_warpgroups, has_cooperative] =
        [Warpgroups(0), Cooperative].map(|forced| has(Format::Q4_0, forced, DType::F16));
    let mut trials = Vec::new();
    for (name, case) in cases {
        for format in formats().filter(|&format| is_tiled(format)) {
            let can_run = match name {
                "half_inputs" => has_f16,
                "warpgroups" => has_warpgroups,
                "cooperative" => has_cooperative && has(format, Cooperative, DType::F16),
                _ => true,
            };
            let device = device.clone();
            let trial = Trial::test(format!("gpu::float16::{name}::{format}"), move || {
                case(&device, format);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(!can_run));
        }
    }
    trials
}

fn weight(dims: [usize; 2], format: Format) -> QTensor {
    packed(&uneven(dims, 3), format)
}

/// With an edge in both directions, as far as the format has a kernel for that.
fn ragged(format: Format) -> QTensor {
    weight([134, if matches!(format, Format::Absmax(_)) { 1216 } else { 1200 }], format)
}

/// An order of the inputs has no kernel for the backward product.
fn directions(format: Format) -> &'static [bool] {
    if format.to_string().ends_with(":ordered") { &[false] } else { &[false, true] }
}

fn multiply(
    device: &CubeDevice,
    weight: &QTensor,
    sums_rows: bool,
    forced: ForcedFloat16,
    input: Tensor<2>,
) -> Tensor<2> {
    let on_gpu = OnGpu::new(device, weight, Compute::Float16, sums_rows);
    let kernel = on_gpu.float16(forced, input.dims()[0], input.dtype()).expect("there is a kernel");
    Tensor::from_data(on_gpu.multiply(kernel, input.into_data()).convert::<f32>(), &Device::flex())
}

#[track_caller]
fn compare(
    device: &CubeDevice,
    weight: &QTensor,
    (rows, dtype): (usize, DType),
    sums_rows: bool,
    forced: ForcedFloat16,
) {
    let decoded = if sums_rows { weight.dequantize() } else { weight.dequantize().transpose() };
    let input = uneven([rows, decoded.dims()[0]], 4).cast(dtype);
    let expected = input.clone().cast(DType::F32).matmul(decoded);
    let error = relative_error(multiply(device, weight, sums_rows, forced, input), expected);
    assert!(error < BOUND, "{rows} rows of {dtype:?}, {forced:?}, sums_rows={sums_rows}: {error}");
}

fn few_rows(device: &CubeDevice, format: Format) {
    let whole = ragged(format);
    for (rows, forced) in [(3, SPARSE), (13, PLAIN), (37, CROWDED)] {
        compare(device, &whole, (rows, DType::F32), false, forced);
    }
    compare(device, &whole.slice_rows(48..100).unwrap(), (3, DType::F32), false, SPARSE);
}

fn squares(device: &CubeDevice, format: Format) {
    let slice = ragged(format).slice_rows(16..119).unwrap();
    for &sums_rows in directions(format) {
        let forced = if sums_rows { SWIZZLED } else { PADDED };
        compare(device, &ragged(format), (19, DType::F32), sums_rows, forced);
        compare(device, &slice, (3, DType::F32), sums_rows, forced);
    }
}

/// However small a weight is beside its neighbours, a huge activation finds it nearly right.
fn each_weight(device: &CubeDevice, format: Format) {
    for size in [1e-4, 1.0, 1e3] {
        let weight = packed(&(uneven([32, 128], 5).powi_scalar(3) * size), format);
        let one_hot = Tensor::eye(128, &Device::flex());
        let actual = multiply(device, &weight, false, SWIZZLED, one_hot);
        let expected = weight.dequantize().transpose();
        // Six roundings to eight bits, and those of the f32 that a minimum is taken off in.
        let allowed = expected.clone().abs() * (6.0 / 256.0)
            + 1e-6 * expected.clone().abs().max().into_scalar::<f32>();
        let excess = ((actual - expected).abs() - allowed).max().into_scalar::<f32>();
        assert!(excess <= 0.0, "weights near {size}: {excess}");
    }
}

fn half_inputs(device: &CubeDevice, format: Format) {
    let has = |dtype: &DType| Device::new(device.clone()).supports_dtype(*dtype);
    for dtype in [DType::F16, DType::BF16].into_iter().filter(has) {
        compare(device, &ragged(format), (5, dtype), false, CROWDED);
    }
    compare(device, &ragged(format), (5, DType::F16), false, SWIZZLED);
}

/// Every patch, with more stages than it holds at once.
fn warpgroups(device: &CubeDevice, format: Format) {
    let tall = weight([1203, 192], format);
    for (patch, dtype) in [DType::F32, DType::F16, DType::BF16, DType::F16].into_iter().enumerate()
    {
        let sums_rows = patch % 2 == 1 && directions(format).len() == 2;
        let weight = if sums_rows { tall.clone() } else { ragged(format) };
        compare(device, &weight, (300, dtype), sums_rows, Warpgroups(patch));
    }
}

fn cooperative(device: &CubeDevice, format: Format) {
    for &sums_rows in directions(format) {
        compare(device, &ragged(format), (150, DType::F16), sums_rows, Cooperative);
    }
}
