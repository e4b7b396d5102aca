//! Times a product through `QLinear`, by the method of `peers/ggml_matmul.c`.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use burn::tensor::{Device, Distribution, Tensor};
use burn_quant::{Compute, Format, QLinear, QTensor};
use clap::Parser;

const SAMPLES: usize = 7;
const DISTINCT_ROWS: usize = 256;
const MAX_COPIES: usize = 1000;

/// The weight bytes that a sample cycles through, so that few-row products read memory.
const COLD_BYTES: usize = 400_000_000;

/// Prints the median time of a product of ROWS x K activations with an N x K weight.
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "Q4_0")]
    format: String,
    #[arg(long, default_value_t = 4096, value_parser = positive)]
    k: usize,
    #[arg(long, default_value_t = 4096, value_parser = positive)]
    n: usize,
    #[arg(long, default_value_t = 1, value_parser = positive)]
    rows: usize,
    /// All cores by default.
    #[arg(long, value_parser = positive)]
    threads: Option<usize>,
    /// Keeps the activations in float.
    #[arg(long)]
    exact: bool,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn positive(text: &str) -> Result<usize, std::num::ParseIntError> {
    text.parse().map(std::num::NonZero::get)
}

fn main() -> Result<()> {
    let args = Args::try_parse().unwrap_or_else(|error| {
        let _ = error.print();
        std::process::exit(error.use_stderr().into())
    });
    let Args { k, n, rows, .. } = args;
    rayon::ThreadPoolBuilder::new().num_threads(args.threads.unwrap_or(0)).build_global()?;
    let device = Device::flex();
    device.seed(1);

    let layers = layers(&args, args.format.parse()?, &device)?;
    let input = Tensor::<2>::random([rows, k], Distribution::Normal(0.0, 1.0), &device);
    let micros = median_micros(&layers, |layer| drop(black_box(layer.forward(input.clone()))));
    println!("format={} k={k} n={n} rows={rows} micros={micros:.1}", args.format);
    Ok(())
}

/// Copies of one layer, each in memory of its own.
fn layers(args: &Args, format: Format, device: &Device) -> Result<Vec<QLinear>> {
    let distinct = args.n.min(DISTINCT_ROWS);
    let values = Tensor::<2>::random([distinct, args.k], Distribution::Normal(0.0, 0.02), device);
    let rows = QTensor::quantize(values, format)?.to_bytes();
    let bytes: Vec<u8> =
        rows.iter().copied().cycle().take(rows.len() / distinct * args.n).collect();

    let compute = if args.exact { Compute::Exact } else { Compute::Int8 };
    let copy = |_| {
        let weight = QTensor::from_bytes(&bytes, [args.n, args.k], format, device)?;
        Ok(QLinear::from_packed(weight, None)?.with_compute(compute))
    };
    (0..copies(args.rows, bytes.len())).map(copy).collect()
}

fn copies(rows: usize, bytes: usize) -> usize {
    if rows > 32 { 2 } else { MAX_COPIES.min(COLD_BYTES / bytes + 1) }
}

fn median_micros<W>(weights: &[W], product: impl Fn(&W)) -> f64 {
    let sample = || {
        let start = Instant::now();
        weights.iter().for_each(&product);
        start.elapsed().as_secs_f64() * 1e6 / weights.len() as f64
    };
    sample();
    let mut micros = [(); SAMPLES].map(|()| sample());
    micros.sort_by(f64::total_cmp);
    micros[SAMPLES / 2]
}
