//! Writes a GGUF file that llama.cpp runs, or a folder for vLLM and transformers.

use std::io::{Write, stdout};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn_quant::checkpoint::{Checkpoint, OutputFile};
use burn_quant::{Policy, Statistics};

use crate::files::ModelFiles;
use crate::folder::{self, Folder};
use crate::memory::peak_mib;
use crate::paths::refuse_same;
use crate::precision::Precision;
use crate::{USUAL_MODEL, calibrate, cli, convert, progress, use_threads};

#[derive(clap::Args)]
pub struct Quantize {
    /// A Hugging Face model id, a folder of safetensors, or a .gguf file.
    #[arg(long, default_value = USUAL_MODEL)]
    model: String,
    #[command(flatten)]
    precision: Precision,
    #[command(flatten)]
    calibration: calibrate::Settings,
    /// In place of calibrating: an importance matrix of llama.cpp's, or saved statistics.
    #[arg(long, visible_alias = "statistics", conflicts_with_all = ["calibrate", "calibration_text"])]
    imatrix: Option<PathBuf>,
    /// Also writes the statistics, from which other sizes can be made without calibrating again.
    #[arg(long)]
    save_statistics: Option<PathBuf>,
    /// Also writes an importance matrix for llama-quantize.
    #[arg(long)]
    save_imatrix: Option<PathBuf>,
    /// Also writes the text that was calibrated on.
    #[arg(long)]
    save_text: Option<PathBuf>,
    /// All cores by default.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    /// A .gguf file, or a new folder, which gets compressed-tensors' 4-bit groups.
    output: PathBuf,
}

impl Quantize {
    pub fn run(self) -> Result<()> {
        let start = Instant::now();
        let (asked, is_gguf) = (self.precision.policy()?, self.ends_in("gguf"));
        ensure!(asked.is_some() || !is_gguf, "give one of --format, --bits and --policy");
        ensure!(
            !self.ends_in("safetensors"),
            "{} does not end in .gguf, and is no folder",
            self.output.display()
        );
        let statistics = self.imatrix.as_ref().map(Statistics::open).transpose()?;
        use_threads(self.threads)?;
        let files = ModelFiles::find(&self.model)?;
        self.check_outputs(&files)?;
        let beside = std::path::absolute(&self.output)?.with_file_name("");
        let (mut policy, folder) = match asked {
            Some(policy) if is_gguf => (policy, None),
            _ => (folder::policy(&files, asked)?, Some(Folder::create(&self.output)?)),
        };
        policy.statistics = statistics;
        let output = folder.as_ref().map_or(self.output.clone(), Folder::weights);
        let files = if is_gguf && files.gguf().is_none() {
            self.converted(&files, &beside)?
        } else {
            files
        };

        if self.calibration.are_on() {
            // A policy that cannot be followed is refused before the minutes that this takes.
            files.checkpoint()?.dry_run(&output, &policy)?;
            let (statistics, text) = self.calibration.run(&files, &beside)?;
            if let Some(path) = &self.save_text {
                let mut file = OutputFile::create(path)?;
                file.append(
                    text.context("the model has no tokenizer, so it has no text")?.as_bytes(),
                )?;
                file.finish()?;
            }
            policy = policy.with_statistics(statistics);
        }
        self.save(&policy)?;

        let bar = progress::bar("encoding", 1);
        let report = files
            .checkpoint()?
            .quantize_to(&output, &policy, |step| progress::follow(&bar, step))?;
        bar.finish_and_clear();
        report.warnings.iter().for_each(|warning| cli::note(format!("warning: {warning}")));
        folder.map_or(Ok(()), |folder| folder.finish(&files))?;
        let written = Checkpoint::open(&self.output)?;
        let bytes: usize = written.tensors().iter().filter_map(|entry| entry.bytes()).sum();
        let weights: usize =
            written.tensors().iter().map(|entry| entry.shape.iter().product::<usize>()).sum();
        Ok(writeln!(
            stdout(),
            "{report}\nbytes={bytes} bits={:.3} seconds={:.1} peak_mib={:.1}",
            8.0 * bytes as f64 / weights as f64,
            start.elapsed().as_secs_f64(),
            peak_mib()
        )?)
    }

    fn ends_in(&self, ending: &str) -> bool {
        self.output.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending))
    }

    /// Finds out before the work whether its results can be kept.
    fn check_outputs(&self, files: &ModelFiles) -> Result<()> {
        let is_gguf = self.ends_in("gguf");
        ensure!(
            is_gguf || self.save_imatrix.is_none(),
            "an importance matrix is for an output that ends in .gguf"
        );
        let has_statistics = self.calibration.are_on() || self.imatrix.is_some();
        ensure!(
            has_statistics || self.save_statistics.is_none() && self.save_imatrix.is_none(),
            "there are no statistics to save without --calibrate"
        );
        ensure!(
            self.calibration.are_on() || self.save_text.is_none(),
            "there is no text to save without --calibrate"
        );
        let inputs = [&self.imatrix, &self.calibration.calibration_text];
        let mut others: Vec<_> = inputs.into_iter().flatten().collect();
        let extras = [&self.save_statistics, &self.save_imatrix, &self.save_text];
        for output in extras.into_iter().flatten().chain(is_gguf.then_some(&self.output)) {
            ensure!(
                is_gguf
                    || !std::path::absolute(output)?
                        .starts_with(std::path::absolute(&self.output)?),
                "{} is inside the output, which has to be empty",
                output.display()
            );
            others.iter().try_for_each(|other| refuse_same(other, output))?;
            files.output(output)?;
            others.push(output);
        }
        Ok(())
    }

    /// The model as a GGUF file that has lost its name, so that nothing is left of it in the end.
    fn converted(&self, files: &ModelFiles, folder: &Path) -> Result<ModelFiles> {
        let name = std::fs::canonicalize(&self.model).unwrap_or_else(|_| self.model.clone().into());
        let name = name.file_name().unwrap_or_default().to_string_lossy();
        // Only the name is taken now, so that a run that is killed while converting leaves no file.
        let path = tempfile::Builder::new().suffix(".gguf").tempfile_in(folder)?.path().to_owned();
        convert::to_gguf(files, &name, &path)?;
        let path = tempfile::TempPath::try_from_path(path)?;
        ModelFiles::find(&path.to_string_lossy())
    }

    fn save(&self, policy: &Policy) -> Result<()> {
        let Some(statistics) = &policy.statistics else { return Ok(()) };
        if let Some(path) = &self.save_statistics {
            statistics.save(path)?;
        }
        if let Some(path) = &self.save_imatrix {
            let text = self.calibration.calibration_text.as_ref().or(self.imatrix.as_ref());
            let name = text.and_then(|path| path.file_name()).map(|name| name.to_string_lossy());
            statistics.save_imatrix(path, name.as_deref().unwrap_or("the model's own text"))?;
        }
        Ok(())
    }
}
