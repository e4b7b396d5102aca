//! Times a product through `QLinear`, by the method of `peers/ggml_matmul.c`.

mod bandwidth;
mod experts;
mod gpu;

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use burn::backend::{Backend, Flex, TensorPrimitive};
use burn::tensor::{DType, Device, Distribution, Tensor, TensorData, quantization::QuantScheme};
use burn_quant::{Compute, Format, Packed, QLinear, QTensor};
use burn_quant_cli::device::DeviceName;
use burn_quant_cli::exit;
use clap::Parser;

const SAMPLES: usize = 7;
const DISTINCT_ROWS: usize = 256;
const MAX_COPIES: usize = 1000;
/// Beyond this, a product on the CPU does not wait for memory.
const MANY_ROWS: usize = 32;

/// The weight bytes that a sample cycles through, so that few-row products read memory.
const COLD_BYTES: usize = 400_000_000;

/// Prints the median time of a product of ROWS x K activations with an N x K weight.
#[derive(Parser)]
struct Args {
    /// A named format, or one of Burn's schemes such as Q4S:block=32.
    #[arg(long, default_value = "Q4_0")]
    format: String,
    #[arg(long, default_value_t = 4096, value_parser = positive)]
    k: usize,
    #[arg(long, default_value_t = 4096, value_parser = positive)]
    n: usize,
    #[arg(long, default_value_t = 1, value_parser = positive)]
    rows: usize,
    /// On the CPU, makes the weight a mixture of so many experts of N x K.
    #[arg(long, value_parser = positive, conflicts_with_all = ["device", "encode", "bandwidth"])]
    experts: Option<usize>,
    /// The experts that each row meets.
    #[arg(long, default_value_t = 8, value_parser = positive)]
    chosen: usize,
    /// All cores by default.
    #[arg(long, value_parser = positive)]
    threads: Option<usize>,
    /// Keeps the activations in float.
    #[arg(long)]
    exact: bool,
    #[arg(long, default_value_t = DeviceName::Cpu)]
    device: DeviceName,
    /// On a GPU, takes f32 activations even if it has f16.
    #[arg(long)]
    f32: bool,
    /// On a GPU, times the product that carries a gradient back through the layer.
    #[arg(long)]
    backward: bool,
    /// On a GPU, leaves out Burn's products.
    #[arg(long)]
    alone: bool,
    /// On the CPU, also gives the share of the read bandwidth that the product reaches.
    #[arg(long)]
    bandwidth: bool,
    /// Times encoding the weight in place of multiplying by it.
    #[arg(long)]
    encode: bool,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    fn compute(&self) -> Compute {
        if self.exact { Compute::Exact } else { Compute::Int8 }
    }
}

fn positive(text: &str) -> Result<usize, std::num::ParseIntError> {
    text.parse().map(std::num::NonZero::get)
}

fn main() -> std::process::ExitCode {
    exit::run(run)
}

fn run(args: Args) -> Result<()> {
    let Args { k, n, rows, .. } = args;
    rayon::ThreadPoolBuilder::new().num_threads(args.threads.unwrap_or(0)).build_global()?;
    let device = burn_quant_cli::open_device!(args.device)?;
    device.seed(1);

    let input = Tensor::<2>::random([rows, k], Distribution::Normal(0.0, 1.0), &device);
    let figures = match args.format.parse()? {
        format if let Some(experts) = args.experts => {
            format!("micros={:.1}", experts::micros(&args, experts, format, &input)?)
        }
        format if args.encode => {
            let weight = Tensor::<2>::random([n, k], Distribution::Normal(0.0, 0.02), &device);
            QTensor::quantize(weight.clone(), format)?;
            format!(
                "micros={:.1}",
                median_micros(&[weight], |weight| QTensor::quantize(weight.clone(), format))
            )
        }
        format if args.device != DeviceName::Cpu => gpu::figures(&args, format, &device)?,
        Format::Scheme(scheme) => scheme_figures(&args, scheme, &input)?,
        format => {
            let layers = layers(&args, format, &device)?;
            let micros = time_layers(&layers, &input);
            match args.bandwidth {
                true => {
                    let bytes = format.bits_per_weight() / 8.0 * (k * n) as f64;
                    let share = bandwidth::share(|| bytes / time_layers(&layers, &input))?;
                    format!("micros={micros:.1} bandwidth_share={share:.2}")
                }
                false => format!("micros={micros:.1}"),
            }
        }
    };
    println!("format={} k={k} n={n} rows={rows} {figures}", args.format);
    Ok(())
}

fn time_layers(layers: &[QLinear], input: &Tensor<2>) -> f64 {
    median_micros(layers, |layer| layer.forward(input.clone()))
}

/// A `[k, n]` weight in one of Burn's schemes: through `QLinear`, through `Packed<Flex>`, and on
/// stock Flex in f32 and quantized.
fn scheme_figures(args: &Args, scheme: QuantScheme, input: &Tensor<2>) -> Result<String> {
    let device = input.device();
    let values = Tensor::<2>::random([args.k, args.n], Distribution::Normal(0.0, 0.02), &device);
    let quantized = QTensor::quantize(values.clone(), scheme.into())?.to_data()?;
    let count = copies(args, quantized.as_bytes().len());

    let micros = time_layers(&layers(args, scheme.into(), &device)?, input);
    let (input, values) = (input.to_data(), values.into_data());
    let packed = time_backend::<Packed<Flex>>(&input, &quantized, count);
    let float = time_backend::<Flex>(&input, &values, copies(args, values.as_bytes().len()));
    // It decodes the whole weight on every call, so one copy is as cold as many.
    let stock = time_backend::<Flex>(&input, &quantized, 1);
    Ok(format!(
        "micros={micros:.1} packed_micros={packed:.1} flex_f32_micros={float:.1} flex_quantized_micros={stock:.1}"
    ))
}

fn time_backend<B: Backend>(input: &TensorData, weight: &TensorData, copies: usize) -> f64 {
    let load = |data: &TensorData| match data.dtype() {
        DType::QFloat(_) => {
            TensorPrimitive::<B>::QFloat(B::q_from_data(data.clone(), &Default::default()))
        }
        _ => TensorPrimitive::Float(B::float_from_data(data.clone(), &Default::default())),
    };
    let (input, weights) = (load(input), (0..copies).map(|_| load(weight)).collect::<Vec<_>>());
    median_micros(&weights, |weight| B::q_matmul(input.clone(), weight.clone()))
}

/// A random weight, as a file has it.
fn weight_bytes(format: Format, [rows, cols]: [usize; 2], device: &Device) -> Result<Vec<u8>> {
    let encoded = |rows| {
        let values = Tensor::<2>::random([rows, cols], Distribution::Normal(0.0, 0.02), device);
        QTensor::quantize(values, format).map(|packed| packed.to_bytes())
    };
    if format.row_block().is_none() {
        return Ok(encoded(rows)?);
    }
    if !format.can_encode() {
        // Without this bit, the high byte of any f16 scale makes it finite.
        let (mut rng, len) = (fastrand::Rng::with_seed(1), format.bits_per_weight() * cols as f64);
        return Ok((0..rows * (len / 8.0).round() as usize).map(|_| rng.u8(..) & 0xbf).collect());
    }
    let distinct = rows.min(DISTINCT_ROWS);
    let mut bytes = encoded(distinct)?;
    let is_ordered = format.to_string().ends_with(":ordered");
    let mut order = bytes.split_off(bytes.len() - if is_ordered { 4 * cols } else { 0 });
    fastrand::Rng::with_seed(1).shuffle(order.as_chunks_mut::<4>().0);
    Ok(bytes.iter().copied().cycle().take(bytes.len() / distinct * rows).chain(order).collect())
}

/// Copies of one layer, each in memory of its own.
fn layers(args: &Args, format: Format, device: &Device) -> Result<Vec<QLinear>> {
    // A scheme describes the weight as Burn's `Linear` holds it.
    let is_scheme = matches!(format, Format::Scheme(_));
    let dims = if is_scheme { [args.k, args.n] } else { [args.n, args.k] };
    let bytes = weight_bytes(format, dims, device)?;
    let copy = |_| {
        let weight = QTensor::from_bytes(&bytes, dims, format, device)?;
        let weight = if is_scheme { weight.transpose()? } else { weight };
        Ok(QLinear::from_packed(weight, None)?.with_compute(args.compute()))
    };
    (0..copies(args, bytes.len())).map(copy).collect()
}

fn copies(args: &Args, bytes: usize) -> usize {
    if args.rows > MANY_ROWS && args.device == DeviceName::Cpu {
        2
    } else {
        MAX_COPIES.min(COLD_BYTES / bytes + 1)
    }
}

fn median_micros<W, O>(weights: &[W], product: impl Fn(&W) -> O) -> f64 {
    let sample = || {
        let start = Instant::now();
        weights.iter().for_each(|weight| drop(black_box(product(weight))));
        start.elapsed().as_secs_f64() * 1e6 / weights.len() as f64
    };
    sample();
    median((0..SAMPLES).map(|_| sample()).collect())
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
