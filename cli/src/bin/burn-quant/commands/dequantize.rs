//! Decodes a model's tensors.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use burn_quant::checkpoint::Checkpoint;
use burn_quant_cli::files::ModelFiles;
use burn_quant_cli::progress;

use super::inspect::totals;

#[derive(clap::Args)]
pub struct Dequantize {
    /// A Hugging Face model id, a folder, or a GGUF, safetensors or burnpack file.
    model: String,
    /// The .safetensors file to write.
    out: PathBuf,
}

impl Dequantize {
    pub fn run(self) -> Result<()> {
        let checkpoint = ModelFiles::find_any(&self.model)?.open_weights()?;
        let bar = progress::bar("decoding", 1);
        checkpoint.dequantize_to(&self.out, |step| progress::follow(&bar, step))?;
        bar.finish_and_clear();
        Ok(writeln!(stdout(), "{}", totals(Checkpoint::open(self.out)?.tensors()))?)
    }
}
