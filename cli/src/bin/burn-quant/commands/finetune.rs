//! Trains LoRA adapters over weights that stay packed.

use std::io::{Write, stdout};
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::activation::log_softmax;
use burn_quant::checkpoint::OutputFile;
use burn_quant::{AdapterConfig, Adapters, Format};
use burn_quant_cli::files::read_text;
use burn_quant_cli::memory::peak_mib;
use burn_quant_cli::progress;

use super::options::Options;
use super::perplexity::read_tokens;
use crate::llama::model::{Llama, total_loss};

/// The tokens of a step, with one more as the last one's target.
const WINDOW: usize = 128 + 1;
const MAX_HELD_OUT: usize = 16;

#[derive(clap::Args)]
pub struct Finetune {
    #[command(flatten)]
    options: Options,
    /// The folder to save the adapters in.
    #[arg(long, default_value = "adapter")]
    out: PathBuf,
    /// The steps to take, each on 128 tokens. By default one for each window, and at most 100.
    #[arg(long)]
    steps: Option<NonZero<usize>>,
    /// The adapters' rank. A higher one can learn more, and takes more memory.
    #[arg(long, default_value_t = 8)]
    rank: usize,
    /// Adam's learning rate at the first step. It falls evenly to zero.
    #[arg(long, default_value_t = 5e-4)]
    learning_rate: f64,
    /// The text to learn. Its last tenth, up to 2,000 tokens, is held out.
    text_file: PathBuf,
}

impl Finetune {
    pub fn run(self) -> Result<()> {
        let text = read_text(&self.text_file)?;
        check_folder(&self.out)
            .with_context(|| format!("cannot save adapters in {}", self.out.display()))?;
        let files = self.options.files()?;
        let (tokens, _) = read_tokens(&text, &self.text_file, &files, 2 * WINDOW, usize::MAX)?;
        let mut windows: Vec<_> = tokens.chunks_exact(WINDOW).collect();
        let held_out =
            windows.split_off(windows.len() - (windows.len() / 10).clamp(1, MAX_HELD_OUT));
        let held_out_loss = |model: &Llama| {
            let losses =
                held_out.iter().map(|window| Ok(mean_loss(model, window)?.into_scalar::<f64>()));
            let loss = losses.sum::<Result<f64>>()? / held_out.len() as f64;
            ensure!(loss.is_finite(), "the loss on the held-out text is {loss}");
            Ok(loss)
        };

        let model = self.options.load(&files, Format::NF4)?;
        model.config.check_fits("a window", WINDOW - 1)?;
        let before = held_out_loss(&model)?;
        let mut model = model.train();
        model.devices().iter().for_each(|device| device.seed(1));
        if self.options.adapter.is_none() {
            model.attach_adapters(&AdapterConfig::new("_proj$", self.rank))?;
        }

        fastrand::Rng::with_seed(1).shuffle(&mut windows);
        let steps = self.steps.map_or(windows.len().min(100), NonZero::get);
        let (bar, mut optimizer) =
            (progress::bar("training", steps as u64), AdamConfig::new().init());
        for (step, window) in bar.wrap_iter(windows.iter().cycle().take(steps)).enumerate() {
            let loss = mean_loss(&model, window)?;
            let value: f64 = loss.clone().into_scalar();
            ensure!(
                value.is_finite(),
                "the loss is {value} at step {step}; try a lower --learning-rate"
            );
            bar.set_message(format!("loss {value:.3}"));
            let gradients = GradientsParams::from_grads(loss.backward(), &model);
            model = optimizer.step(
                self.learning_rate * (1.0 - step as f64 / steps as f64),
                model,
                gradients,
            );
        }

        let model = model.valid();
        let after =
            held_out_loss(&model).context("training has diverged; try a lower --learning-rate")?;
        model.save_adapters(&self.out)?;
        Ok(writeln!(
            stdout(),
            "loss_before={before:.4} loss_after={after:.4} peak_mib={:.1}",
            peak_mib()
        )?)
    }
}

/// Finds out before training whether the result can be saved, and leaves nothing behind.
fn check_folder(folder: &Path) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    let there = folder.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&folder);
    ensure!(there.is_dir(), "{} is a file, and not a folder", there.display());
    let names = if there == folder {
        ["adapter_config.json", "adapter_model.safetensors"]
    } else {
        ["trial"; 2]
    };
    Ok(names.iter().try_for_each(|name| OutputFile::create(there.join(name)).map(drop))?)
}

fn mean_loss(model: &Llama, window: &[u32]) -> Result<Tensor<1>> {
    let (inputs, targets) = (&window[..window.len() - 1], &window[1..]);
    let logits = model.logits(model.hidden(inputs, &mut model.empty_cache())?)?;
    Ok(total_loss(log_softmax(logits, 1), targets) / targets.len() as f64)
}
