//! Lists, decodes and quantizes GGUF and safetensors files.

#[path = "common/cli.rs"]
mod cli;
#[path = "common/paths.rs"]
mod paths;
#[path = "common/precision.rs"]
mod precision;
#[path = "common/progress.rs"]
mod progress;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use burn_quant::Statistics;
use burn_quant::checkpoint::{Checkpoint, Entry};

use crate::paths::refuse_same;
use crate::precision::Precision;

/// Lists, decodes and quantizes GGUF, safetensors and burnpack files. INPUT is a file, an index or a folder.
#[derive(clap::Parser)]
enum Command {
    /// Lists each tensor's name, shape, format and bits a weight.
    Inspect { input: PathBuf },
    /// Writes every tensor as f32 safetensors.
    Dequantize { input: PathBuf, output: PathBuf },
    /// Writes GGUF or, to a name that ends in .safetensors, NF4 as bitsandbytes has it or integer groups as compressed-tensors does.
    Quantize {
        input: PathBuf,
        output: PathBuf,
        #[command(flatten)]
        precision: Precision,
        /// An importance matrix of llama.cpp's, or saved statistics, under the file's own names.
        #[arg(long, visible_alias = "statistics")]
        imatrix: Option<PathBuf>,
        /// Prints the report as JSON.
        #[arg(long)]
        json: bool,
    },
}

fn run(command: Command) -> Result<()> {
    let bar = progress::bar("writing", 1);
    let follow = |step: burn_quant::checkpoint::Progress<'_>| progress::follow(&bar, step);
    let text = match command {
        Command::Inspect { input } => {
            let checkpoint = Checkpoint::open(input)?;
            if let Err(error) = checkpoint.check_kinds() {
                cli::note(format!(
                    "warning: these are the raw tensors, and not the weights: {error}"
                ));
            }
            format!("{}\n{}", table(checkpoint.tensors()), totals(checkpoint.tensors()))
        }
        Command::Dequantize { input, output } => {
            Checkpoint::open(input)?.dequantize_to(&output, follow)?;
            totals(Checkpoint::open(output)?.tensors())
        }
        Command::Quantize { input, output, precision, imatrix, json } => {
            let mut policy =
                precision.policy()?.context("give one of --format, --bits and --policy")?;
            if let Some(path) = imatrix {
                refuse_same(&path, &output)?;
                policy = policy.with_statistics(Statistics::open(path)?);
            }
            let report = Checkpoint::open(input)?.quantize_to(&output, &policy, follow)?;
            report.warnings.iter().for_each(|warning| cli::note(format!("warning: {warning}")));
            let written = Checkpoint::open(output)?;
            if report.warnings.iter().any(|warning| warning.starts_with("llama.cpp cannot")) {
                cli::note(
                    "for a file that llama.cpp runs, use `llama quantize --model FOLDER OUT.gguf`",
                );
            }
            if json { report.to_json() } else { format!("{report}\n{}", totals(written.tensors())) }
        }
    };
    bar.finish_and_clear();
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn weights(entry: &Entry) -> usize {
    entry.shape.iter().product()
}

fn table(tensors: &[Entry]) -> String {
    let row = |entry: &Entry| {
        let bits = entry
            .bytes()
            .filter(|_| weights(entry) > 0)
            .map(|bytes| 8.0 * bytes as f64 / weights(entry) as f64);
        // A name from a file could otherwise send commands to the terminal.
        [
            entry.name.escape_debug().to_string(),
            format!("{:?}", entry.shape),
            entry.stored.to_string(),
            bits.map_or("-".to_owned(), |bits| format!("{bits:.2}")),
        ]
    };
    let rows: Vec<_> = [["name", "shape", "format", "bits"].map(str::to_owned)]
        .into_iter()
        .chain(tensors.iter().map(row))
        .collect();
    let [a, b, c] = [0, 1, 2].map(|column| {
        rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max).min(100)
    });
    rows.iter()
        .map(|[name, shape, format, bits]| format!("{name:a$}  {shape:b$}  {format:c$} {bits:>6}"))
        .collect::<Vec<_>>()
        .join("\n")
}

/// Tensors of an unknown type count in `tensors` alone.
fn totals(tensors: &[Entry]) -> String {
    let known = tensors.iter().filter_map(|entry| Some((weights(entry), entry.bytes()?)));
    let (weights, bytes) = known.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    format!(
        "tensors={} weights={weights} bytes={bytes} bits={:.3}",
        tensors.len(),
        8.0 * bytes as f64 / weights.max(1) as f64
    )
}

fn main() -> ExitCode {
    cli::run(run)
}
