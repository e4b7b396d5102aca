//! Times loading a cached GGUF file into a module, and measures the memory that it takes.

use std::time::Instant;

use anyhow::Result;
use burn::tensor::{Device, Distribution, Tensor};
use burn_quant::checkpoint::{Checkpoint, Entry, Loader, Metadata, Writer};
use burn_quant::{Format, QLinearConfig, QTensor};
use burn_quant_cli::{exit, memory};

const SIDE: usize = 2048;
const DISTINCT_ROWS: usize = 64;
const SAMPLES: usize = 5;

/// Writes a file of square layers, and prints the median speed of opening, planning and loading it.
#[derive(clap::Parser)]
struct Args {
    #[arg(long, default_value = "Q4_K")]
    format: Format,
    /// The size of the file.
    #[arg(long, default_value_t = 100)]
    megabytes: usize,
    /// Hashes every tensor for a receipt.
    #[arg(long)]
    digests: bool,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn run(Args { format, megabytes, digests, .. }: Args) -> Result<()> {
    let (device, folder) = (Device::flex(), tempfile::tempdir()?);
    let path = folder.path().join("layers.gguf");
    let rows = Tensor::<2>::random([DISTINCT_ROWS, SIDE], Distribution::Normal(0.0, 0.02), &device);
    let bytes = QTensor::quantize(rows, format)?.to_bytes().repeat(SIDE / DISTINCT_ROWS);
    let count = (megabytes * 1_000_000).div_ceil(bytes.len());
    let entries =
        (0..count).map(|index| Entry::new(format!("{index}.weight"), vec![SIDE, SIDE], format));
    let mut writer = Writer::gguf(&path, &Metadata::new(), entries.collect())?;
    (0..count).try_for_each(|_| writer.write(&bytes))?;
    writer.finish()?;

    let loader = if digests { Loader::new().with_receipt() } else { Loader::new() };
    let (mut seconds, mut model_bytes) = (Vec::new(), 0);
    for _ in 0..SAMPLES {
        let mut layers = Vec::from_iter(
            (0..count).map(|_| QLinearConfig::new(SIDE, SIDE).with_bias(false).init(&device)),
        );
        let start = Instant::now();
        let checkpoint = Checkpoint::open(&path)?;
        model_bytes =
            loader.plan(&checkpoint, &layers)?.load(&checkpoint, &mut layers)?.report.bytes_after();
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    let (rate, model_mib) =
        ((count * bytes.len()) as f64 / seconds[SAMPLES / 2] / 1e9, model_bytes as f64 / 1048576.0);
    println!(
        "format={format} gb_s={rate:.2} model_mib={model_mib:.1} peak_mib={:.1}",
        memory::peak_mib()
    );
    Ok(())
}

fn main() -> std::process::ExitCode {
    exit::run(run)
}
