//! Writes a quantized copy of a model: GGUF, safetensors, or a folder for vLLM, transformers or Burn.

use std::io::{Write, stdout};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use burn_quant::checkpoint::{Checkpoint, OutputFile};
use burn_quant::{Format, Policy, Runtime, Statistics};
use burn_quant_cli::files::ModelFiles;
use burn_quant_cli::memory::peak_mib;
use burn_quant_cli::precision::{Precision, with_eight_bit_tables};
use burn_quant_cli::{exit, progress, use_threads};

use super::inspect::totals;
use crate::export::folder::{self, Folder};
use crate::export::paths::refuse_same;
use crate::export::{calibrate, convert, distill};
use crate::llama::config::{Config, Obstacle};

#[derive(clap::Args)]
pub struct Quantize {
    /// A Hugging Face model id, a folder, or a GGUF, safetensors or burnpack file.
    model: String,
    /// What to write. The ending says which kind.
    ///
    /// A .gguf file is for llama.cpp and burn-quant, and by default holds Q4_K. A .safetensors file
    /// holds NF4 or FP4 as bitsandbytes does, or integer groups as compressed-tensors does. Any other
    /// name is a new folder for vLLM and transformers, which by default has four bits.
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// With `burn`, OUT is a folder that only burn-quant reads. It may hold any format, and by default trellis4.
    #[arg(long, value_enum)]
    runtime: Option<RuntimeName>,
    #[command(flatten)]
    precision: Precision,
    #[command(flatten)]
    calibration: calibrate::Settings,
    #[command(flatten)]
    distillation: distill::Settings,
    /// Takes the place of a calibration: an importance matrix of llama.cpp's, or saved statistics.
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
    /// Prints the report on each layer as JSON, and nothing else.
    #[arg(long)]
    json: bool,
    /// The threads to use. The default is one for each core.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RuntimeName {
    Burn,
}

impl Quantize {
    pub fn run(mut self) -> Result<()> {
        let start = Instant::now();
        let (for_burn, distills) = (self.runtime.is_some(), self.distillation.distill);
        self.calibration.calibrate |= distills && self.imatrix.is_none();
        ensure!(
            !distills || for_burn || self.ends_in("gguf"),
            "--distill is for an output that ends in .gguf, or for --runtime burn"
        );
        ensure!(
            !(for_burn && self.is_a_file()),
            "--runtime burn writes a folder, and {} is the name of a file",
            self.output.display()
        );
        let usual = if for_burn {
            Some(Format::TRELLIS4)
        } else {
            self.ends_in("gguf").then_some(Format::Q4_K)
        };
        let mut asked =
            self.precision.policy()?.or(usual.map(|format| with_eight_bit_tables(format.into())));
        asked.iter_mut().filter(|_| for_burn).for_each(|policy| policy.runtime = Runtime::Burn);
        ensure!(asked.is_some() || !self.is_a_file(), "give one of --format, --bits and --policy");
        let statistics = self.imatrix.as_ref().map(Statistics::open).transpose()?;
        self.calibration.check()?;
        self.distillation.check()?;
        use_threads(self.threads)?;
        let files = ModelFiles::find_any(&self.model)?;
        let obstacle = Config::obstacle(&files)?;
        if let Some(Obstacle { why, .. }) =
            obstacle.as_ref().filter(|_| self.calibration.are_on() || distills)
        {
            bail!("a calibration runs the model, and burn-quant cannot run this one: {why}");
        }
        self.check_outputs(&files)?;
        let beside = std::path::absolute(&self.output)?.with_file_name("");
        let (mut policy, folder) = match asked {
            Some(policy) if self.is_a_file() => (policy, None),
            _ => {
                let policy = folder::policy(&files, asked, obstacle.is_none())?;
                (policy, Some(Folder::create(&self.output)?))
            }
        };
        policy.statistics = statistics;
        let output = folder.as_ref().map_or(self.output.clone(), Folder::weights);
        let files = match obstacle {
            _ if !self.ends_in("gguf") || files.gguf().is_some() => files,
            None => self.converted(&files, &beside)?,
            Some(Obstacle { why, is_of_the_family: true }) => {
                bail!("the model cannot be converted for llama.cpp: {why}")
            }
            Some(Obstacle { why, .. }) => {
                exit::note(format!("warning: the tensors keep their own names, since {why}"));
                files
            }
        };

        if folder.is_some() && !for_burn {
            folder::check_fused(&files.checkpoint()?.dry_run(&output, &policy)?)?;
        }
        if self.calibration.are_on() {
            // A policy that cannot be followed is refused before the minutes that this takes.
            files.checkpoint()?.dry_run(&output, &policy)?;
            policy = policy.with_statistics(self.calibrate(&files, &beside)?);
        }
        self.save(&policy)?;

        let bar = progress::bar("encoding", 1);
        // A file takes its name only once it has been distilled.
        let draft =
            (distills && folder.is_none()).then(|| unused_gguf_path(&beside)).transpose()?;
        let report = files.checkpoint()?.quantize_to(
            draft.as_deref().unwrap_or(&output),
            &policy,
            |step| progress::follow(&bar, step),
        )?;
        bar.finish_and_clear();
        report.warnings.iter().for_each(|warning| exit::note(format!("warning: {warning}")));
        let filled = folder.as_ref().map(|folder| folder.fill(&files)).transpose()?;
        let mut losses = String::new();
        if let Some(path) = draft.as_deref().or(filled.as_deref()).filter(|_| distills) {
            let written = ModelFiles::find(&path.to_string_lossy())?;
            // It stays open without its name, so that a run that is killed leaves nothing.
            drop(draft);
            let statistics = policy.statistics.as_ref().expect("it has calibrated, or read them");
            let result = self.distillation.run(
                (&files, statistics),
                self.calibration.source(),
                &written,
                &output,
            )?;
            losses = format!(
                " loss_before={:.5} loss_after={:.5}",
                result.loss_before, result.loss_after
            );
        }
        folder.map_or(Ok(()), Folder::finish)?;
        if self.json {
            return Ok(writeln!(stdout(), "{}", report.to_json())?);
        }
        Ok(writeln!(
            stdout(),
            "{report}\n{}{losses} seconds={:.1} peak_mib={:.1}",
            totals(Checkpoint::open(&self.output)?.tensors()),
            start.elapsed().as_secs_f64(),
            peak_mib()
        )?)
    }

    fn ends_in(&self, ending: &str) -> bool {
        self.output.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending))
    }

    fn is_a_file(&self) -> bool {
        self.ends_in("gguf") || self.ends_in("safetensors")
    }

    fn calibrate(&self, files: &ModelFiles, folder: &Path) -> Result<Statistics> {
        let (statistics, text) = self.calibration.run(files, folder)?;
        if let Some(path) = &self.save_text {
            let text = text.context("the model has no tokenizer, so it has no text")?;
            let mut file = OutputFile::create(path)?;
            file.append(text.as_bytes())?;
            file.finish()?;
        }
        Ok(statistics)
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
        for output in extras.into_iter().flatten().chain(self.is_a_file().then_some(&self.output)) {
            ensure!(
                self.is_a_file()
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
        let path = unused_gguf_path(folder)?;
        convert::to_gguf(files, &name, &path)?;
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

/// Only the name is taken, so that a run that is killed while writing leaves no file.
fn unused_gguf_path(folder: &Path) -> Result<tempfile::TempPath> {
    let path = tempfile::Builder::new().suffix(".gguf").tempfile_in(folder)?.path().to_owned();
    Ok(tempfile::TempPath::try_from_path(path)?)
}
