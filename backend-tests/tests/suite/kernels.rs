//! Each GPU kernel, forced in turn, against the CPU.
//!
//! `BURN_QUANT_TENSORS` can name a GGUF or safetensors file, whose matrices are then compared too.
//! Fixtures are found from the package's folder, where tests start, so that this runs on another machine.

use std::sync::OnceLock;

use burn::prelude::*;
use burn_quant_suite::Trial;

use burn_cubecl::CubeDevice;
use burn_quant::checkpoint::Checkpoint;
use burn_quant::testing::{Forced, Kernel, OnGpu, is_trusted};
use burn_quant::{Compute, Format, QTensor};
use fastrand::Rng;

/// The error allowed, as a share of Σ|w||x|.
const TOLERANCE: f32 = 1e-5;

/// Burn's product may round the weights to the ten bits of TF32. The activations fit in those.
const PANEL_TOLERANCE: f32 = 1.0 / 1024.0;

/// FP8 units keep about thirteen bits of a step's sum.
const FP8_UNIT_TOLERANCE: f32 = 1.0 / 4096.0;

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

/// A kernel, or how to pick one for a weight.
#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant)]
enum Way {
    Float(Kernel),
    Tiled(Forced),
}

const STREAM: Way = Way::Float(Kernel::Stream { planes: true });
const PLAIN_STREAM: Way = Way::Float(Kernel::Stream { planes: false });
const STAGED: Way = Way::Float(Kernel::Staged);
const DOTS: Way = Way::Tiled(Forced::Dots { plain: false });
const PLAIN_DOTS: Way = Way::Tiled(Forced::Dots { plain: true });
/// With the smallest patch, one between, and the largest.
const NARROW: Way = Way::Tiled(Forced::Matrix { processors: 1 << 20, plain: false });
const DEEP: Way = Way::Tiled(Forced::Matrix { processors: 4, plain: false });
const WIDE: Way = Way::Tiled(Forced::Matrix { processors: 1, plain: true });

fn is_fp8(format: Format) -> bool {
    format.to_string().starts_with("FP8")
}

/// Whether a weight in `format` must have tiled kernels, if its rows are whole blocks of 128.
pub fn is_tiled(format: Format) -> bool {
    let is_block = format.can_encode() && format.bits_per_weight() < 16.0;
    Format::GGUF.contains(&format) && is_block
        || TILED.iter().any(|name| name.parse::<Format>().unwrap() == format)
}

const TILED: [&str; 13] = [
    "Q4S:block=32",
    "Q8F:scale=f16",
    "Q2S:block=2x64:scale=bf16",
    "E2M1:block=32:scale=ue4m3:global=f32",
    "NF4",
    "NF4:double",
    "FP8",
    "INT4:group=64:zero:ordered",
    "INT3:group=32:scale=bf16:bias",
    "INT5:group=96",
    "INT8:group=row:scale=f32",
    "INT8:zero",
    "FP8:group=128:scale=f32",
];

pub fn formats() -> impl Iterator<Item = Format> {
    let others = [
        "Q8F:block=16x1:scale=f16",
        "E2M1:block=16:scale=ue4m3:global=f32",
        "E4M3:block=3x5:scale=bf16",
        "FP4:block=22:double:zero",
        "INT3:group=20:scale=bf16:bias",
        "rotated8",
        "trellis2",
        "trellis4:graded",
    ];
    let others = TILED.into_iter().chain(others).map(|name| name.parse().unwrap());
    let named = Format::GGUF.iter().copied().filter(|&format| format != Format::IQ4_XS);
    [Format::IQ4_XS].into_iter().chain(named).chain(others)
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
    let fixture = Checkpoint::open("fixtures/every-type.gguf");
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
        if format == Format::Q2_0 {
            block.chunks_mut(bytes.len() / 60).for_each(|one| rng.fill(&mut one[2..]));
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

/// Activations that rounding to bytes leaves as they are, so both sides multiply the same.
fn eight_bit_rows(rows: usize, len: usize, format: Format) -> Tensor<2> {
    let (mut rng, mut values) = (Rng::with_seed(1), vec![0.0; rows * len]);
    let peak: i8 = if is_fp8(format) { 14 } else { 127 };
    // An order makes other steps, so there all have one scale, and most values are a peak.
    let is_ordered = format.to_string().ends_with(":ordered");
    for step in values.chunks_mut(len).flat_map(|row| row.chunks_mut(32)) {
        let scale = 2f32.powi(if is_ordered { -6 } else { rng.i32(-8..-4) });
        step.fill_with(|| match rng.i8(-peak..=peak) {
            level if is_ordered && rng.u8(..4) > 0 => scale * f32::from(peak * level.signum()),
            level => scale * f32::from(level),
        });
        step[rng.usize(..step.len())] = -f32::from(peak) * scale;
    }
    Tensor::from_data(TensorData::new(values, [rows, len]), &Device::flex())
}

/// The CPU's product, and each output's Σ|w||x|.
struct Expected {
    input: TensorData,
    values: Vec<f32>,
    sizes: Vec<f32>,
    /// Under Int8 the CPU rounds NF4's levels, as the tiled kernels do.
    with_rounded_levels: Option<Vec<f32>>,
}

impl Expected {
    fn new(weight: &QTensor, rows: usize, sums_rows: bool) -> Self {
        let decoded = if sums_rows { weight.dequantize().transpose() } else { weight.dequantize() };
        let input = eight_bit_rows(rows, decoded.dims()[1], weight.format());
        let with_rounded_levels = (weight.format().to_string().starts_with("NF4") && !sums_rows)
            .then(|| weight.linear(input.clone(), Compute::Int8).unwrap())
            .map(|product| product.into_data().try_into_vec().unwrap());
        let product = |weight, input| {
            let weight = QTensor::quantize(weight, Format::F32).unwrap();
            weight.linear(input, Compute::Exact).unwrap().into_data().try_into_vec().unwrap()
        };
        let sizes = product(decoded.clone().abs(), input.clone().abs());
        Self {
            values: product(decoded, input.clone()),
            sizes,
            with_rounded_levels,
            input: input.into_data(),
        }
    }

    /// What is wrong with a kernel's product, if it takes the weight.
    fn check(&self, on_gpu: &OnGpu, way: Way, format: Format) -> Option<Result<(), String>> {
        let (kernel, values) = match way {
            Way::Float(kernel) => (kernel, None),
            Way::Tiled(forced) => {
                (on_gpu.tiled(forced, self.input.shape()[0])?, self.with_rounded_levels.as_ref())
            }
        };
        let tolerance = match kernel {
            Kernel::Panels { .. } => PANEL_TOLERANCE,
            Kernel::Tiled(tiled) if is_fp8(format) && tiled.abilities.mma => FP8_UNIT_TOLERANCE,
            _ => TOLERANCE,
        };
        let actual = on_gpu.multiply(kernel, self.input.clone());
        Some(self.check_within(tolerance, values.unwrap_or(&self.values), actual))
    }

    fn check_within(
        &self,
        tolerance: f32,
        values: &[f32],
        actual: TensorData,
    ) -> Result<(), String> {
        assert!(
            2 * values.iter().filter(|&&value| value == 0.0).count() < values.len(),
            "mostly zeros"
        );
        assert_eq!(actual.num_elements(), values.len());
        for (index, actual) in actual.iter::<f32>().enumerate() {
            let error = (actual - values[index]).abs();
            if error.is_nan() || error > tolerance * self.sizes[index] {
                return Err(format!("output {index} is {actual}, not {}", values[index]));
            }
        }
        Ok(())
    }
}

fn on_gpu(device: &CubeDevice, weight: &QTensor, sums_rows: bool) -> OnGpu {
    let compute = if is_fp8(weight.format()) { Compute::Fp8 } else { Compute::Int8 };
    OnGpu::new(device, weight, compute, sums_rows)
}

/// Gives the number of kernels that took the weight.
fn compare(
    device: &CubeDevice,
    weight: &QTensor,
    rows: usize,
    sums_rows: bool,
    ways: &[Way],
) -> usize {
    let (expected, on_gpu) =
        (Expected::new(weight, rows, sums_rows), on_gpu(device, weight, sums_rows));
    let ran = ways.iter().filter(|&&way| match expected.check(&on_gpu, way, weight.format()) {
        Some(Err(fault)) => {
            panic!("{weight:?}, {rows} rows, {way:?}, sums_rows={sums_rows}: {fault}")
        }
        outcome => outcome.is_some(),
    });
    ran.count()
}

pub fn trials(device: &CubeDevice) -> Vec<Trial> {
    type Case = fn(&CubeDevice, Format);
    let cases: [(_, Case); 9] = [
        ("layer_sizes", layer_sizes),
        ("ragged", ragged),
        ("matrix_units", matrix_units),
        ("outliers", outliers),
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
    let once = |name: &str, case: fn(&CubeDevice)| {
        let device = device.clone();
        Trial::test(format!("gpu::layers::{name}"), move || {
            case(&device);
            Ok(())
        })
    };
    let all = cases.into_iter().flat_map(|case| formats().map(move |format| (case, format)));
    let applies = |&((name, _), format): &_| match name {
        // A rotation has a kernel of its own, so none takes such a format whole.
        _ if Format::is_rotated(format) => false,
        "matrix_units" => is_tiled(format),
        "outliers" => is_tiled(format) && !is_fp8(format),
        _ => true,
    };
    all.filter(applies)
        .map(trial)
        .chain([once("first_checks", first_checks), once("long_sides", long_sides)])
        .collect()
}

fn layer_sizes(device: &CubeDevice, format: Format) {
    static SOURCES: OnceLock<[Tensor<2>; 9]> = OnceLock::new();
    for source in SOURCES.get_or_init(|| LAYER_SHAPES.map(|(k, n)| uneven([n, k], 2))) {
        let ran = compare(device, &packed(source, format), 1, false, &[STREAM, STAGED, DOTS]);
        assert_eq!(ran == 3, is_tiled(format) && !is_fp8(format));
    }
}

fn ragged(device: &CubeDevice, format: Format) {
    for (k, n, rows) in [(48, 4, 50), (48, 96, 1), (1040, 33, 1), (1040, 96, 50), (33, 70, 7)] {
        let weight = packed(&uneven([n, k], 3), format);
        for sums_rows in [false, true] {
            compare(device, &weight, rows, sums_rows, &[PLAIN_STREAM, STAGED, PLAIN_DOTS]);
        }
    }
}

/// Every patch, with edges in all three directions.
fn matrix_units(device: &CubeDevice, format: Format) {
    // Blocks that cross rows have no tiled kernel.
    let k = if matches!(format, Format::Absmax(_)) { 1216 } else { 1200 };
    let weight = packed(&uneven([70, k], 3), format);
    for (rows, way) in [(3, NARROW), (7, WIDE), (13, WIDE), (37, NARROW), (131, DEEP), (131, WIDE)]
    {
        assert_eq!(compare(device, &weight, rows, false, &[way]), 1);
    }
    let whole = packed(&uneven([144, 128], 3), format);
    assert_eq!(compare(device, &whole.slice_rows(48..100).unwrap(), 5, false, &[NARROW]), 1);
    if matches!(format, Format::Scheme(_)) {
        let turned = packed(&uneven([160, 80], 3), turned(format));
        assert_eq!(compare(device, &turned, 5, true, &[NARROW, DOTS]), 2);
    }
}

/// Channels that a norm's gain has made large, on weights that it has made small. Some rows have none.
fn outliers(device: &CubeDevice, format: Format) {
    let (k, n) = (1216, 70);
    for (every, size) in [(300, 1e3), (3, 1e5), (50, 1e22)] {
        let gains = Vec::from_iter((0..k).map(|col| if col % every == 1 { size } else { 1f32 }));
        let gains = Tensor::<2>::from_data(TensorData::new(gains, [1, k]), &Device::flex());
        let weight = packed(&(uneven([n, k], 3) / gains.clone()), format);
        let on_gpu = on_gpu(device, &weight, false);
        for (rows, way) in [(3, DOTS), (3, NARROW), (37, WIDE)] {
            let input =
                Tensor::cat(vec![uneven([rows - 1, k], 4) * gains.clone(), uneven([1, k], 5)], 0);
            let Way::Tiled(forced) = way else { unreachable!() };
            let actual = on_gpu.multiply(on_gpu.tiled(forced, rows).unwrap(), input.to_data());
            let exact = weight.linear(input, Compute::Exact).unwrap().into_data();
            let [actual, exact] = [actual, exact].map(|data| Vec::from_iter(data.iter::<f64>()));
            for (actual, exact) in actual.chunks(n).zip(exact.chunks(n)) {
                let error: f64 = actual.iter().zip(exact).map(|(a, b)| (a - b).powi(2)).sum();
                let error = error / exact.iter().map(|value| value * value).sum::<f64>();
                assert!(error < 1e-3, "{way:?}, {rows} rows, every {every}th at {size}: {error}");
            }
        }
    }
}

/// A scheme with its block's axes swapped.
fn turned(format: Format) -> Format {
    let Format::Scheme(scheme) = format else { return format };
    let Some(level) = scheme.block_scale() else { return format };
    let block = level.size.to_dim_vec(2);
    scheme.per_block([block[1], block[0]], level.dtype).into()
}

/// A kernel is used only where it has matched the portable one.
fn first_checks(device: &CubeDevice) {
    let weight = on_gpu(device, &packed(&uneven([40, 256], 3), Format::Q4_0), false);
    let passes = |forced| weight.passes_first_check(weight.tiled(forced, 1).unwrap());
    // Without matrix units, that kernel fails to compile, which spoils no later one.
    assert_eq!(passes(Forced::NativeMatrix), weight.has_matrix_units());
    assert!(passes(Forced::Dots { plain: false }));

    let calls = std::cell::Cell::new(0);
    let trusts = |key: &str, portable: [f32; 2], fast: [f32; 2]| {
        let fast = || {
            calls.set(calls.get() + 1);
            Ok(TensorData::from(fast))
        };
        is_trusted(&device.client(), key, format_args!("{key}"), 1e-4, || Ok(portable.into()), fast)
    };
    assert!(!trusts("wrong", [1.0, 2.0], [1.001, 2.0]) && !trusts("wrong", [1.0, 2.0], [1.0, 2.0]));
    assert!(!trusts("not a number", [1.0, 2.0], [f32::NAN, 2.0]));
    assert!(!trusts("right", [0.0, 0.0], [0.0, 0.0]), "zeros prove nothing");
    assert!(trusts("right", [1.0, 2.0], [1.0, 2.0]) && trusts("right", [1.0, 2.0], [1.0, 2.0]));
    assert_eq!(calls.get(), 4);
}

/// Most devices take 65,535 cubes along an axis, so these products are launched in parts.
fn long_sides(device: &CubeDevice) {
    for (n, rows, way) in [(16 * 65_535 + 20, 1, DOTS), (3, 4 * 65_535 + 5, STREAM)] {
        let few = packed(&uneven([n.min(1021), 32], 3), Format::Q4_0).to_bytes();
        let bytes = &few.repeat(n.div_ceil(1021))[..18 * n];
        let weight = QTensor::from_bytes(bytes, [n, 32], Format::Q4_0, &Device::flex()).unwrap();
        assert_eq!(compare(device, &weight, rows, false, &[way]), 1);
    }
}

/// A slice that shares a larger buffer.
fn row_slices(device: &CubeDevice, format: Format) {
    let slice = packed(&uneven([100, 320], 3), format).slice_rows(48..85).unwrap();
    compare(device, &slice, 1, false, &[STREAM, STAGED, DOTS]);
    compare(device, &slice, 20, false, &[Way::Float(Kernel::Panels { bytes: 24 << 10 })]);
}

/// The cases to repeat at other plane sizes.
fn planes(device: &CubeDevice, format: Format) {
    for (k, n) in [(3584, 1024), (1040, 33)] {
        compare(device, &packed(&uneven([n, k], 4), format), 2, false, &[STREAM, DOTS]);
    }
}

fn panels(device: &CubeDevice, format: Format) {
    let weight = packed(&uneven([100, 300], 5), format);
    for (bytes, sums_rows) in [(1 << 20, false), (48 << 10, false), (48 << 10, true)] {
        let expected = Expected::new(&weight, 50, sums_rows);
        let actual = on_gpu(device, &weight, sums_rows)
            .multiply(Kernel::Panels { bytes }, expected.input.clone());
        let check = |actual| expected.check_within(PANEL_TOLERANCE, &expected.values, actual);
        assert_eq!(check(actual.clone()), Ok(()), "{bytes} bytes");

        // The control: one output of the median size goes missing.
        let mut spoilt: Vec<f32> = actual.iter().collect();
        let mut order = Vec::from_iter(0..spoilt.len());
        order.sort_by(|&a, &b| spoilt[a].abs().total_cmp(&spoilt[b].abs()));
        spoilt[order[order.len() / 2]] = 0.0;
        assert!(check(TensorData::new(spoilt, [order.len()])).is_err());
    }
}

fn corrupted_block(device: &CubeDevice, format: Format) {
    const ROWS: usize = 128;
    let (source, row) = (uneven([ROWS, 3584], 6), 70);
    let weight = packed(&source, format);
    let corrupted = if matches!(format, Format::Absmax(_)) {
        // Encoding again would move what blocks share under double quantization. The codes come first.
        let (mut bytes, per_byte) = (weight.to_bytes(), if format == Format::FP8 { 1 } else { 2 });
        bytes[(row * 3584 + 1792) / per_byte..][..16].iter_mut().for_each(|byte| *byte ^= 0x80);
        QTensor::from_bytes(&bytes, weight.dims(), format, &Device::flex()).unwrap()
    } else if format.can_encode() {
        // At two bits, a whole step may be zeros. FP8 units may be off by as much as one step adds.
        let is_long = format.bits_per_weight() < 2.5 || is_fp8(format);
        let part = s![row, 1792..if is_long { 2048 } else { 1824 }];
        packed(&source.clone().slice_assign(part, -source.slice(part)), format)
    } else {
        let mut bytes = weight.to_bytes();
        let block = bytes.len() / ROWS / 14;
        // Whatever the format, these bytes are codes.
        let flipped = if format == Format::F8_E4M3 { 0x80 } else { 0x55 };
        bytes[(row * 14 + 7) * block..][2..10].iter_mut().for_each(|byte| *byte ^= flipped);
        QTensor::from_bytes(&bytes, weight.dims(), format, &Device::flex()).unwrap()
    };
    let (expected, corrupted) =
        (Expected::new(&weight, 1, false), on_gpu(device, &corrupted, false));
    for way in [STREAM, STAGED, DOTS, NARROW] {
        if let Some(fault) = expected.check(&corrupted, way, format) {
            assert!(fault.unwrap_err().starts_with(&format!("output {row} ")), "{way:?}");
        }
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
        compare(device, &weight, 1, false, &[STREAM, STAGED, DOTS]);
    }
}
