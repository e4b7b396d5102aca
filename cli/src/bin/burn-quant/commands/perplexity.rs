//! Perplexity, and the distance from the float model, by the method of llama-perplexity.

use std::io::{Write, stdout};
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, ensure};
use burn::tensor::activation::log_softmax;
use burn_quant::Policy;
use burn_quant::transformer::Pairing;
use burn_quant_cli::files::{ModelFiles, read_text};
use burn_quant_cli::progress;

use super::options::{Options, USUAL_FORMAT};
use crate::llama::load;
use crate::llama::model::{Llama, total_loss};
use crate::text::tokenizer;

const WINDOW: usize = 512;
/// The tokens scored at once, which bounds the memory for logits.
const BATCH: usize = 64;

#[derive(clap::Args)]
pub struct Perplexity {
    #[command(flatten)]
    options: Options,
    /// The most windows to score. All by default.
    #[arg(long)]
    chunks: Option<NonZero<usize>>,
    /// The float model to compare with. By default it is the model's own weights, decoded.
    #[arg(long)]
    reference: Option<String>,
    /// Leaves out the comparison, which holds the float model in memory.
    #[arg(long, conflicts_with = "reference")]
    no_reference: bool,
    /// A text of at least 512 tokens.
    text_file: PathBuf,
}

/// A text's tokens, at least as far as they are `wanted`, and the token that the model wants every
/// window to start with.
pub fn read_tokens(
    text: &str,
    path: &Path,
    files: &ModelFiles,
    least: usize,
    wanted: usize,
) -> Result<(Vec<u32>, Option<u32>)> {
    let mut tokenizer = tokenizer::load(files)?;
    // llama.cpp drops a file's last newline, and reads the names of special tokens as plain text.
    tokenizer.set_encode_special_tokens(true);
    let text = text.strip_suffix('\n').unwrap_or(text);
    // Encoding takes some 150 times a text's size. The last tokens of a part may not be the whole's.
    let enough = wanted.saturating_add(WINDOW);
    let mut len = enough.saturating_mul(6);
    let encoding = loop {
        let encoding = tokenizer
            .encode_fast(&text[..text.floor_char_boundary(len)], true)
            .map_err(Error::msg)?;
        if len >= text.len() || encoding.len() >= enough {
            break encoding;
        }
        len *= 2;
    };
    let tokens = encoding.get_ids();
    ensure!(
        tokens.len() >= least,
        "{} has {} tokens, and at least {least} are needed",
        path.display(),
        tokens.len()
    );
    Ok((tokens.to_vec(), (encoding.get_special_tokens_mask()[0] == 1).then_some(tokens[0])))
}

/// Sums over the tokens scored.
#[derive(Default)]
struct Scores {
    tokens: f64,
    loss: f64,
    divergence: f64,
    agreements: f64,
}

impl Perplexity {
    pub fn run(self) -> Result<()> {
        let text = read_text(&self.text_file)?;
        let files = self.options.files()?;
        let chunks = self.chunks.map_or(usize::MAX, NonZero::get);
        let (tokens, start_token) =
            read_tokens(&text, &self.text_file, &files, WINDOW, chunks.saturating_mul(WINDOW))?;
        let model = self.options.load(&files, USUAL_FORMAT)?;
        model.config.check_fits("a window", WINDOW)?;
        let float = |files: &ModelFiles| {
            load::load(
                files,
                Some(Policy::default()),
                Pairing::Halves,
                &self.options.open_device()?,
            )
        };
        let reference = match &self.reference {
            Some(name) => Some(float(&ModelFiles::find(name)?)?),
            None => (!self.no_reference).then(|| float(&files)).transpose()?,
        };
        ensure!(
            reference.iter().all(|other| other.config.vocab_size == model.config.vocab_size),
            "the reference has another vocabulary"
        );

        let windows = tokens.chunks_exact(WINDOW).take(chunks);
        let (bar, mut scores) = (progress::bar("scoring", windows.len() as u64), Scores::default());
        for window in bar.wrap_iter(windows) {
            let mut window = window.to_vec();
            window[0] = start_token.unwrap_or(window[0]);
            scores.add(&model, reference.as_ref(), &window)?;
            ensure!(
                (scores.loss + scores.divergence).is_finite(),
                "the logits hold a NaN or an infinity"
            );
            bar.set_message(format!("{:.3}", scores.perplexity()));
        }
        let comparison = reference.map(|_| {
            format!(
                " kl={:.4} top_agreement={:.4}",
                scores.divergence / scores.tokens,
                scores.agreements / scores.tokens
            )
        });
        Ok(writeln!(
            stdout(),
            "perplexity={:.4}{}",
            scores.perplexity(),
            comparison.unwrap_or_default()
        )?)
    }
}

impl Scores {
    fn perplexity(&self) -> f64 {
        (self.loss / self.tokens).exp()
    }

    /// Scores what follows each token of the window's second half.
    fn add(&mut self, model: &Llama, reference: Option<&Llama>, window: &[u32]) -> Result<()> {
        let models: Vec<_> = [model]
            .into_iter()
            .chain(reference)
            .map(|model| Ok((model, model.hidden(window, &mut model.empty_cache())?)))
            .collect::<Result<_>>()?;
        let first = WINDOW / 2;
        for (start, targets) in (first..).step_by(BATCH).zip(window[first + 1..].chunks(BATCH)) {
            let mut logs = models.iter().map(|(model, hidden)| {
                anyhow::Ok(log_softmax(
                    model.logits(hidden.clone().narrow(0, start, targets.len()))?,
                    1,
                ))
            });
            let own = logs.next().expect("the model is the first")?;
            self.tokens += targets.len() as f64;
            self.loss += total_loss(own.clone(), targets).into_scalar::<f64>();
            if let Some(float) = logs.next().transpose()? {
                self.agreements += own
                    .clone()
                    .argmax(1)
                    .equal(float.clone().argmax(1))
                    .float()
                    .sum()
                    .into_scalar::<f64>();
                self.divergence +=
                    (float.clone().exp() * (float - own)).sum_dim(1).sum().into_scalar::<f64>();
            }
        }
        Ok(())
    }
}
