//! Each GPU kernel, forced in turn, against the CPU.
//!
//! `BURN_QUANT_TENSORS` can name a GGUF or safetensors file, whose matrices are then compared too.

use std::sync::OnceLock;

use backend_tests::Trial;
use burn::prelude::*;

use burn_cubecl::CubeDevice;
use burn_quant::checkpoint::Checkpoint;
use burn_quant::testing::{Kernel, multiply};
use burn_quant::{Compute, Format, QTensor};
use fastrand::Rng;

/// The error allowed, as a share of Σ|w||x|.
const TOLERANCE: f32 = 1e-5;

/// Burn's product may round the weights to the ten bits of TF32. The activations fit in those.
const PANEL_TOLERANCE: f32 = 1.0 / 1024.0;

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
    (Kernel::Stream { planes: false }, Compute::Int8),
    (Kernel::Stream { planes: true }, Compute::Exact),
    (Kernel::Stream { planes: false }, Compute::Exact),
    (Kernel::Staged, Compute::Exact),
];

/// Only GGUF's block formats with an encoder have kernels of their own for Int8.
fn fused(format: Format) -> &'static [(Kernel, Compute)] {
    let rounds =
        Format::GGUF.contains(&format) && format.can_encode() && format.bits_per_weight() < 16.0;
    &FUSED[if rounds { 0 } else { 2 }..]
}

pub fn formats() -> impl Iterator<Item = Format> {
    let schemes = [
        "Q4S:block=32",
        "Q8F:block=16x1:scale=f16",
        "E2M1:block=16:scale=ue4m3:global=f32",
        "E4M3:block=3x5:scale=bf16",
        "NF4",
        "FP4:block=22:double:zero",
        "FP8",
        "INT4:group=64:zero:ordered",
        "INT3:group=20:scale=bf16:bias",
        "INT8:group=row:scale=f32",
        "FP8:group=128:scale=f32",
    ];
    let named = Format::GGUF.iter().copied().filter(|&format| format != Format::IQ4_XS);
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

/// `source` in `format`. Where there is no encoder, ggml's blocks are drawn to fill its shape.
pub fn packed(source: &Tensor<2>, format: Format) -> QTensor {
    if format.to_string().ends_with(":ordered") {
        // The encoder leaves the inputs in their own order, which the bytes end in.
        let mut bytes = QTensor::quantize(source.clone(), format).unwrap().to_bytes();
        let start = bytes.len() - 4 * source.dims()[1];
        Rng::with_seed(7).shuffle(bytes[start..].as_chunks_mut::<4>().0);
        return QTensor::from_bytes(&bytes, source.dims(), format, &source.device()).unwrap();
    }
    if format.can_encode() {
        return QTensor::quantize(source.clone(), format).unwrap();
    }
    let fixture =
        Checkpoint::open(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/every-type.gguf"));
    let bytes = fixture.unwrap().read_bytes(&format.to_string().to_lowercase()).unwrap();
    // Its first three rows have three runs of 256 values each, none of them zero.
    let (blocks, [rows, cols]) =
        (Vec::from_iter(bytes.chunks(bytes.len() / 15).take(9)), source.dims());
    let mut rng = Rng::with_seed(7);
    let mut draw = |_| {
        let mut block = blocks[rng.usize(..9)].to_vec();
        // Ternary blocks of that file are mostly zeros, so only their scales are kept.
        if matches!(format, Format::TQ1_0 | Format::TQ2_0) {
            rng.fill(block.split_last_chunk_mut::<2>().unwrap().0);
        }
        block
    };
    let block = match format {
        Format::Q1_0 => 128,
        Format::Q2_0 => 64,
        Format::F8_E4M3 => 1,
        _ => 256,
    };
    let row_bytes = cols.div_ceil(block) * (bytes.len() / 15 * block / 256);
    let row = |_| (0..cols.div_ceil(256)).flat_map(&mut draw).take(row_bytes).collect::<Vec<_>>();
    let drawn: Vec<_> = (0..rows).map(row).collect();
    QTensor::from_bytes(&drawn.concat(), [rows, cols], format, &Device::flex()).unwrap()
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
        self.check_within(TOLERANCE, actual)
    }

    fn check_within(&self, tolerance: f32, actual: TensorData) -> Result<(), String> {
        assert!(
            2 * self.values.iter().filter(|&&value| value == 0.0).count() < self.values.len(),
            "mostly zeros"
        );
        assert_eq!(actual.num_elements(), self.values.len());
        for (index, actual) in actual.iter::<f32>().enumerate() {
            let error = (actual - self.values[index]).abs();
            if error.is_nan() || error > tolerance * self.sizes[index] {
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
    let cases: [(_, Case); 7] = [
        ("layer_sizes", layer_sizes),
        ("ragged", ragged),
        ("planes", planes),
        ("row_slices", row_slices),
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
        compare(device, &packed(source, format), 1, false, fused(format));
    }
}

fn ragged(device: &CubeDevice, format: Format) {
    for (k, n, rows) in [(48, 4, 50), (48, 96, 1), (1040, 33, 1), (1040, 96, 50), (33, 70, 7)] {
        let weight = packed(&uneven([n, k], 3), format);
        compare(device, &weight, rows, false, &fused(format)[1..]);
        compare(device, &weight, rows, true, &FUSED[3..]);
    }
}

/// A slice that shares a larger buffer.
fn row_slices(device: &CubeDevice, format: Format) {
    let slice = packed(&uneven([100, 320], 3), format).slice_rows(48..85).unwrap();
    compare(device, &slice, 1, false, &fused(format)[1..]);
    let expected = Expected::new(&slice, 20, false);
    let kernel = Kernel::Panels { bytes: 24 << 10 };
    let actual = multiply(device, kernel, Compute::Int8, false, &slice, expected.input.clone());
    assert_eq!(expected.check_within(PANEL_TOLERANCE, actual), Ok(()));
}

/// The cases to repeat at other plane sizes.
fn planes(device: &CubeDevice, format: Format) {
    for (k, n) in [(3584, 1024), (1040, 33)] {
        compare(device, &packed(&uneven([n, k], 4), format), 2, false, &[FUSED[0], FUSED[2]]);
    }
}

fn panels(device: &CubeDevice, format: Format) {
    let weight = packed(&uneven([100, 300], 5), format);
    for (bytes, sums_rows) in [(1 << 20, false), (48 << 10, false), (48 << 10, true)] {
        let expected = Expected::new(&weight, 50, sums_rows);
        let actual = multiply(
            device,
            Kernel::Panels { bytes },
            Compute::Int8,
            sums_rows,
            &weight,
            expected.input.clone(),
        );
        assert_eq!(expected.check_within(PANEL_TOLERANCE, actual.clone()), Ok(()), "{bytes} bytes");

        // The control: one output of the median size goes missing.
        let mut spoilt: Vec<f32> = actual.iter().collect();
        let mut order = Vec::from_iter(0..spoilt.len());
        order.sort_by(|&a, &b| spoilt[a].abs().total_cmp(&spoilt[b].abs()));
        spoilt[order[order.len() / 2]] = 0.0;
        assert!(
            expected.check_within(PANEL_TOLERANCE, TensorData::new(spoilt, [order.len()])).is_err()
        );
    }
}

fn corrupted_block(device: &CubeDevice, format: Format) {
    let (source, row) = (uneven([1024, 3584], 6), 700);
    let weight = packed(&source, format);
    let corrupted = if matches!(format, Format::Absmax(_)) {
        // Encoding again would move what blocks share under double quantization. The codes come first.
        let (mut bytes, per_byte) = (weight.to_bytes(), if format == Format::FP8 { 1 } else { 2 });
        bytes[(row * 3584 + 1792) / per_byte..][..16].iter_mut().for_each(|byte| *byte ^= 0x80);
        QTensor::from_bytes(&bytes, weight.dims(), format, &Device::flex()).unwrap()
    } else if format.can_encode() {
        let part = s![row, 1792..1824];
        packed(&source.clone().slice_assign(part, -source.slice(part)), format)
    } else {
        let mut bytes = weight.to_bytes();
        let block = bytes.len() / 1024 / 14;
        // Whatever the format, these bytes are codes.
        let flipped = if format == Format::F8_E4M3 { 0x80 } else { 0x55 };
        bytes[(row * 14 + 7) * block..][2..10].iter_mut().for_each(|byte| *byte ^= flipped);
        QTensor::from_bytes(&bytes, weight.dims(), format, &Device::flex()).unwrap()
    };
    let expected = Expected::new(&weight, 1, false);
    for &(kernel, compute) in fused(format) {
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

/// A matrix is taken as it is if it is in `format`, and encoded in it otherwise.
fn real_tensors(device: &CubeDevice, format: Format) {
    let file =
        Checkpoint::open(std::env::var("BURN_QUANT_TENSORS").expect("BURN_QUANT_TENSORS is set"))
            .unwrap();
    let matrices: Vec<_> = file.tensors().iter().filter(|entry| entry.shape.len() == 2).collect();
    assert!(!matrices.is_empty(), "the file has no matrix");
    for entry in matrices {
        let weight = file.read_packed(&entry.name, &Device::flex()).unwrap();
        let weight =
            if weight.format() == format { weight } else { packed(&weight.dequantize(), format) };
        compare(device, &weight, 1, false, fused(format));
    }
}
