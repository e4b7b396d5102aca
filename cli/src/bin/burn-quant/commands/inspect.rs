//! Lists a model's tensors.

use std::io::{Write, stdout};

use anyhow::Result;
use burn_quant::checkpoint::Entry;
use burn_quant_cli::exit;
use burn_quant_cli::files::ModelFiles;

#[derive(clap::Args)]
pub struct Inspect {
    /// A Hugging Face model id, a folder, or a GGUF, safetensors or burnpack file.
    model: String,
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        let checkpoint = ModelFiles::find_any(&self.model)?.open_weights()?;
        if let Err(error) = checkpoint.check_kinds() {
            exit::note(format!("warning: these are the raw tensors, and not the weights: {error}"));
        }
        let tensors = checkpoint.tensors();
        Ok(writeln!(stdout(), "{}\n{}", table(tensors), totals(tensors))?)
    }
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
pub fn totals(tensors: &[Entry]) -> String {
    let known = tensors.iter().filter_map(|entry| Some((weights(entry), entry.bytes()?)));
    let (weights, bytes) = known.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    format!(
        "tensors={} weights={weights} bytes={bytes} bits={:.3}",
        tensors.len(),
        8.0 * bytes as f64 / weights.max(1) as f64
    )
}
