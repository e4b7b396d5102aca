//! Each GPU kernel, forced in turn, against the CPU.
//!
//! `BURN_QUANT_TENSORS` can name a safetensors file, whose matrices are then compared too.

use std::sync::OnceLock;

use backend_tests::Trial;
use burn::prelude::*;
use burn::store::{ModuleStore, SafetensorsStore};
use burn_cubecl::CubeDevice;
use burn_quant::testing::{Kernel, multiply};
use burn_quant::{Compute, Format, QTensor};
use fastrand::Rng;

/// The error allowed, as a share of Σ|w||x|.
const TOLERANCE: f32 = 1e-5;

/// As `(k, n)`.
const LAYER_SHAPES: [(usize, usize); 9] = [
    (2560, 9216),
    (1024, 2048),
    (1024, 6144),
    (3584, 1024),
    (1024, 3584),
    (1024, 512),
    (2048, 1024),
    (1024, 4096),
    (256, 64),
];

const FUSED: [(Kernel, Compute); 5] = [
    (Kernel::Stream { planes: true }, Compute::Int8),
    (Kernel::Stream { planes: true }, Compute::Exact),
    (Kernel::Stream { planes: false }, Compute::Int8),
    (Kernel::Stream { planes: false }, Compute::Exact),
    (Kernel::Staged, Compute::Exact),
];

pub fn formats() -> impl Iterator<Item = Format> {
    let schemes = [
        "Q4S:block=32",
        "Q8F:block=16x1:scale=f16",
        "E2M1:block=16:scale=ue4m3:global=f32",
        "E4M3:block=3x5:scale=bf16",
    ];
    let named = Format::NAMED.iter().copied().filter(|&format| format != Format::IQ4_XS);
    [Format::IQ4_XS].into_iter().chain(named).chain(schemes.map(|name| name.parse().unwrap()))
}

/// Values on the CPU whose size differs from one run of sixteen to the next.
pub fn uneven(dims: [usize; 2], seed: u64) -> Tensor<2> {
    let (mut rng, mut values) = (Rng::with_seed(seed), vec![0.0; dims[0] * dims[1]]);
    for run in values.chunks_mut(16) {
        let size = (2.0 * rng.f32()).exp() / 1e3;
        run.iter_mut()
            .zip(rng.u128(..).to_le_bytes())
            .for_each(|(value, byte)| *value = size * (f32::from(byte) - 127.5));
    }
    Tensor::from_data(TensorData::new(values, dims), &Device::flex())
}

/// Activations that rounding to eight bits leaves as they are, so both sides multiply the same.
fn eight_bit_rows(rows: usize, len: usize) -> Tensor<2> {
    let (mut rng, mut values) = (Rng::with_seed(1), vec![0.0; rows * len]);
    for step in values.chunks_mut(len).flat_map(|row| row.chunks_mut(32)) {
        let scale = 2f32.powi(rng.i32(-8..-4));
        step.fill_with(|| scale * f32::from(rng.i8(-127..)));
        step[rng.usize(..step.len())] = -127.0 * scale;
    }
    Tensor::from_data(TensorData::new(values, [rows, len]), &Device::flex())
}

/// The CPU's product, and each output's Σ|w||x|.
struct Expected {
    input: TensorData,
    values: Vec<f32>,
    sizes: Vec<f32>,
}

impl Expected {
    fn new(weight: &QTensor, rows: usize, sums_rows: bool) -> Self {
        let decoded = if sums_rows { weight.dequantize().transpose() } else { weight.dequantize() };
        let input = eight_bit_rows(rows, decoded.dims()[1]);
        let product = |weight, input| {
            let weight = QTensor::quantize(weight, Format::F32).unwrap();
            weight.linear(input, Compute::Exact).unwrap().into_data().try_into_vec().unwrap()
        };
        let sizes = product(decoded.clone().abs(), input.clone().abs());
        Self { values: product(decoded, input.clone()), sizes, input: input.into_data() }
    }

    fn check(&self, actual: TensorData) -> Result<(), String> {
        assert!(
            2 * self.values.iter().filter(|&&value| value == 0.0).count() < self.values.len(),
            "mostly zeros"
        );
        assert_eq!(actual.num_elements(), self.values.len());
        for (index, actual) in actual.iter::<f32>().enumerate() {
            let error = (actual - self.values[index]).abs();
            if error.is_nan() || error > TOLERANCE * self.sizes[index] {
                return Err(format!("output {index} is {actual}, not {}", self.values[index]));
            }
        }
        Ok(())
    }
}

fn compare(
    device: &CubeDevice,
    weight: &QTensor,
    rows: usize,
    sums_rows: bool,
    kernels: &[(Kernel, Compute)],
) {
    let expected = Expected::new(weight, rows, sums_rows);
    for &(kernel, compute) in kernels {
        if let Err(fault) = expected.check(multiply(
            device,
            kernel,
            compute,
            sums_rows,
            weight,
            expected.input.clone(),
        )) {
            panic!(
                "{weight:?}, {rows} rows, {kernel:?}, {compute:?}, sums_rows={sums_rows}: {fault}"
            );
        }
    }
}

pub fn trials(device: &CubeDevice) -> Vec<Trial> {
    type Case = fn(&CubeDevice, Format);
    let cases: [(_, Case); 6] = [
        ("layer_sizes", layer_sizes),
        ("ragged", ragged),
        ("planes", planes),
        ("panels", panels),
        ("corrupted_block", corrupted_block),
        ("real_tensors", real_tensors),
    ];
    let trial = |((name, case), format): ((&str, Case), Format)| {
        let device = device.clone();
        let run = move || {
            case(&device, format);
            Ok(())
        };
        let no_file = name == "real_tensors" && std::env::var_os("BURN_QUANT_TENSORS").is_none();
        Trial::test(format!("gpu::kernels::{name}::{format}"), run).with_ignored_flag(no_file)
    };
    cases
        .into_iter()
        .flat_map(|case| formats().map(move |format| (case, format)))
        .map(trial)
        .collect()
}

fn layer_sizes(device: &CubeDevice, format: Format) {
    static SOURCES: OnceLock<[Tensor<2>; 9]> = OnceLock::new();
    for source in SOURCES.get_or_init(|| LAYER_SHAPES.map(|(k, n)| uneven([n, k], 2))) {
        compare(device, &QTensor::quantize(source.clone(), format).unwrap(), 1, false, &FUSED);
    }
}

fn ragged(device: &CubeDevice, format: Format) {
    for (k, n, rows) in [(48, 4, 50), (48, 96, 1), (1040, 33, 1), (1040, 96, 50), (33, 70, 7)] {
        let weight = QTensor::quantize(uneven([n, k], 3), format).unwrap();
        compare(device, &weight, rows, false, &FUSED[1..]);
        compare(device, &weight, rows, true, &FUSED[3..]);
    }
}

/// The cases to repeat at other plane sizes.
fn planes(device: &CubeDevice, format: Format) {
    for (k, n) in [(3584, 1024), (1040, 33)] {
        compare(
            device,
            &QTensor::quantize(uneven([n, k], 4), format).unwrap(),
            2,
            false,
            &FUSED[..2],
        );
    }
}

/// Burn's product may round its operands, so it is held to the bound of Int8 compute.
fn panels(device: &CubeDevice, format: Format) {
    let weight = QTensor::quantize(uneven([100, 300], 5), format).unwrap();
    for (bytes, sums_rows) in [(1 << 20, false), (48 << 10, false), (48 << 10, true)] {
        let expected = Expected::new(&weight, 50, sums_rows);
        let actual = multiply(
            device,
            Kernel::Panels { bytes },
            Compute::Int8,
            sums_rows,
            &weight,
            expected.input,
        );
        let error: f32 =
            actual.iter::<f32>().zip(&expected.values).map(|(a, b)| (a - b).powi(2)).sum();
        assert!(
            error <= 5e-4 * expected.values.iter().map(|value| value * value).sum::<f32>(),
            "{bytes} bytes"
        );
    }
}

fn corrupted_block(device: &CubeDevice, format: Format) {
    let (source, row) = (uneven([1024, 3584], 6), 700);
    let corrupted = source
        .clone()
        .slice_assign(s![row, 1792..1824], -source.clone().slice(s![row, 1792..1824]));
    let expected = Expected::new(&QTensor::quantize(source, format).unwrap(), 1, false);
    let corrupted = QTensor::quantize(corrupted, format).unwrap();
    for (kernel, compute) in FUSED {
        let fault = expected.check(multiply(
            device,
            kernel,
            compute,
            false,
            &corrupted,
            expected.input.clone(),
        ));
        assert!(fault.unwrap_err().starts_with(&format!("output {row} ")), "{kernel:?}");
    }
}

fn real_tensors(device: &CubeDevice, format: Format) {
    let mut store = SafetensorsStore::from_file(
        std::env::var("BURN_QUANT_TENSORS").expect("BURN_QUANT_TENSORS is set"),
    );
    let matrices: Vec<_> = store
        .get_all_tensors()
        .unwrap()
        .values()
        .filter(|tensor| tensor.shape().len() == 2)
        .collect();
    assert!(!matrices.is_empty(), "the file has no matrix");
    for matrix in matrices {
        let source =
            Tensor::<2>::from_data(matrix.to_data().unwrap().convert::<f32>(), &Device::flex());
        compare(device, &QTensor::quantize(source, format).unwrap(), 1, false, &FUSED);
    }
}
