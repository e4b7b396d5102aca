//! Gathers the statistics of a model's layers, on a given text or on the model's own.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, bail, ensure};
use burn::tensor::Device;
use burn_quant::checkpoint::Transform;
use burn_quant::{Calibration, Statistics};
use burn_quant_cli::files::ModelFiles;
use burn_quant_cli::{exit, progress};

use super::samples::{Samples, Source, predict};
use crate::llama::load;

/// A thousand times the default, which would take days.
pub const MOST_WRITTEN: usize = 1 << 24;

#[derive(clap::Args)]
pub struct Settings {
    /// Measures what each layer's errors do to the model's output, on text that the model writes itself.
    #[arg(long)]
    pub calibrate: bool,
    /// Calibrates on this text instead.
    #[arg(long)]
    pub calibration_text: Option<PathBuf>,
    /// The most tokens to calibrate on.
    #[arg(long, default_value_t = 16_384)]
    calibration_tokens: usize,
    /// The MiB of statistics to keep in memory. The rest wait in a file beside the output.
    #[arg(long, default_value_t = 512)]
    memory: usize,
    /// For the model's own text and for the gradients.
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

/// What the files call each of the model's layers.
pub fn stored_names(files: &ModelFiles) -> Result<HashMap<String, String>> {
    let (_, plan) = load::plan(files, None, load::stored_pairing(files), &Device::flex())?;
    let (layer, mut names) =
        (|name: &str| name.trim_end_matches(".weight").to_owned(), HashMap::new());
    for source in plan.sources() {
        for output in &source.outputs {
            let name = match output.transforms[..] {
                [] => layer(&source.entry.name),
                [Transform::Select(expert)] => format!("{}.{expert}", layer(&source.entry.name)),
                _ => bail!(
                    "{:?} is several layers in one, which cannot be calibrated",
                    source.entry.name
                ),
            };
            names.insert(layer(&output.name), name);
        }
    }
    // A file whose head is tied has only the table.
    for (head, table) in plan.ties() {
        names.insert(layer(head), names[&layer(table)].clone());
    }
    Ok(names)
}

impl Settings {
    pub fn are_on(&self) -> bool {
        self.calibrate || self.calibration_text.is_some()
    }

    pub fn source(&self) -> Source<'_> {
        Source {
            text: self.calibration_text.as_deref(),
            tokens: self.calibration_tokens,
            seed: self.seed,
        }
    }

    /// A text ends by itself, and the model's own would not.
    pub fn check(&self) -> Result<()> {
        ensure!(self.calibration_tokens > 0, "--calibration-tokens must be 1 or more");
        ensure!(
            self.calibration_text.is_some() || self.calibration_tokens <= MOST_WRITTEN,
            "--calibration-tokens is {}, and the model writes at most {MOST_WRITTEN}",
            self.calibration_tokens
        );
        Ok(())
    }

    /// The statistics under the names that the files have, and the text that they are of.
    pub fn run(&self, files: &ModelFiles, folder: &Path) -> Result<(Statistics, Option<String>)> {
        let names = stored_names(files)?;
        let Samples { model, windows, tokenizer } = self.source().samples(files)?;
        let tokens = windows.concat();
        exit::note(format!("calibrating on {} tokens", tokens.len()));
        let mut calibration = Calibration::new();
        (calibration.memory, calibration.seed) = (self.memory.saturating_mul(1 << 20), self.seed);
        calibration.folder = Some(folder.to_owned());
        let bar = progress::bar("calibrating", windows.len() as u64);
        let statistics = calibration.collect_with_gradients(
            &model,
            bar.wrap_iter(windows.iter()),
            |model, window| predict(model, window),
        )?;
        let statistics = statistics.renamed(|path| names[path].clone())?;
        let text = tokenizer.map(|tokenizer| tokenizer.decode(&tokens, true).map_err(Error::msg));
        Ok((statistics, text.transpose()?))
    }
}
