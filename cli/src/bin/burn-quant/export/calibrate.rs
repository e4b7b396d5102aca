//! Gathers the statistics of a model's layers, on a given text or on the model's own.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use burn::tensor::Device;
use burn_quant::checkpoint::Transform;
use burn_quant::{Calibration, Format, Prediction, Statistics};
use burn_quant_cli::files::{ModelFiles, read_text};
use burn_quant_cli::precision::with_eight_bit_tables;
use burn_quant_cli::{exit, progress};
use tokenizers::Tokenizer;

use crate::llama::load;
use crate::llama::model::Llama;
use crate::text::sampler::{Sampler, Sampling};
use crate::text::stops::Stops;
use crate::text::tokenizer;

/// The tokens of one pass. Its gradient takes about 2 MB for each in SmolLM2-135M.
const WINDOW: usize = 128;
/// The texts that the model writes side by side.
const BATCH: usize = 32;
/// The shortest run of tokens that a text may not have twice.
const RUN: usize = 4;
/// A thousand times the default, which would take days.
const MOST_WRITTEN: usize = 1 << 24;

#[derive(clap::Args)]
pub struct Settings {
    /// Measures what each layer's errors do to the model's output, on text that the model writes itself.
    #[arg(long)]
    calibrate: bool,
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
fn stored_names(files: &ModelFiles) -> Result<HashMap<String, String>> {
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

/// Rules out each token that would end a run of [`RUN`] that the text has already. A small model soon loops.
fn forbid_repeats(text: &[u32], logits: &mut [f32]) {
    for run in text.windows(RUN).filter(|run| text.ends_with(&run[..RUN - 1])) {
        logits[run[RUN - 1] as usize] = -1e30;
    }
}

impl Settings {
    pub fn are_on(&self) -> bool {
        self.calibrate || self.calibration_text.is_some()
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
        let has_tokenizer = match files.gguf() {
            Some(metadata) => tokenizer::strings(metadata, "tokens").is_ok(),
            None => files.optional("tokenizer.json")?.is_some(),
        };
        let tokenizer = has_tokenizer.then(|| tokenizer::load(files)).transpose()?;
        let given = self.calibration_text.as_ref().map(|path| {
            let tokenizer =
                tokenizer.as_ref().context("the model has no tokenizer to read a text with")?;
            self.tokens_of(path, tokenizer)
        });
        let (given, names) = (given.transpose()?, stored_names(files)?);

        // The file's own order of rows is kept, since statistics go by rows too.
        let policy = with_eight_bit_tables(Format::Q8_0.into());
        let model = load::load(files, Some(policy), load::stored_pairing(files), &Device::flex())?;
        let start = match (files.gguf(), &tokenizer) {
            (Some(metadata), _) => tokenizer::added_around(metadata)[0],
            (None, Some(tokenizer)) => tokenizer::encode(tokenizer, "", true)?.first().copied(),
            (None, None) => None,
        };
        let len = WINDOW.min(model.config.max_position_embeddings).min(self.calibration_tokens);
        ensure!(
            len > usize::from(start.is_some()),
            "a calibration needs more than {len} tokens at a time"
        );
        let windows = match given {
            Some(tokens) => {
                let parts = tokens.chunks(len - usize::from(start.is_some()));
                parts.map(|part| start.iter().chain(part).copied().collect()).collect()
            }
            None => {
                let ends =
                    has_tokenizer.then(|| Stops::read(files)).transpose()?.unwrap_or_default();
                self.own_text(&model, start, ends, len)?
            }
        };
        let tokens = windows.concat();
        ensure!(
            tokens.iter().all(|&token| (token as usize) < model.config.vocab_size),
            "the text has a token beyond the model's {}",
            model.config.vocab_size
        );

        exit::note(format!("calibrating on {} tokens", tokens.len()));
        let mut calibration = Calibration::new();
        (calibration.memory, calibration.seed) = (self.memory.saturating_mul(1 << 20), self.seed);
        calibration.folder = Some(folder.to_owned());
        let bar = progress::bar("calibrating", windows.len() as u64);
        let statistics = calibration.collect_with_gradients(
            &model,
            bar.wrap_iter(windows.iter()),
            |model, window| {
                anyhow::Ok(Prediction::logits(
                    model.logits(model.hidden(window, &mut model.empty_cache())?)?,
                ))
            },
        )?;
        let statistics = statistics.renamed(|path| names[path].clone())?;
        let text = tokenizer.map(|tokenizer| tokenizer.decode(&tokens, true).map_err(Error::msg));
        Ok((statistics, text.transpose()?))
    }

    fn tokens_of(&self, path: &Path, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let (text, mut tokens) = (read_text(path)?, Vec::new());
        let mut rest = text.trim_start_matches('\u{feff}');
        // A piece at a time, since tokenizing takes a hundred times the text's memory.
        while !rest.is_empty() && tokens.len() < self.calibration_tokens {
            let (piece, after) = rest.split_at(rest.ceil_char_boundary(1 << 16));
            tokens.extend(tokenizer::encode(tokenizer, piece, false)?);
            rest = after;
        }
        ensure!(!tokens.is_empty(), "{} has no text", path.display());
        tokens.truncate(self.calibration_tokens);
        Ok(tokens)
    }

    /// Windows of `len` tokens. Each starts from a random one, so that they are about many things.
    fn own_text(
        &self,
        model: &Llama,
        start: Option<u32>,
        stops: Stops,
        len: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let sampling = Sampling { temperature: 1.0, top_p: 1.0, seed: self.seed };
        let mut sampler = Sampler::new(sampling, &stops.suppressed | &stops.tokens)?;
        let (count, vocabulary) = (self.calibration_tokens / len, model.config.vocab_size);
        let mut rng = fastrand::Rng::with_seed(self.seed);
        // Vocabularies start with their most common tokens.
        let opening =
            |_| Vec::from_iter(start.into_iter().chain([rng.u32(..vocabulary.div_ceil(8) as u32)]));
        let mut windows: Vec<_> = (0..count).map(opening).collect();

        exit::note(format!("the model is writing {} tokens", count * len));
        let bar = progress::bar("writing", (count * len) as u64);
        for batch in windows.chunks_mut(BATCH) {
            let mut cache = model.empty_cache();
            for place in 0..len - 1 {
                let tokens: Vec<_> = batch.iter().map(|window| window[place]).collect();
                let hidden = model.hidden_of_batch(&tokens, batch.len(), &mut cache)?;
                let mut logits: Vec<f32> = model.logits(hidden)?.into_data().iter().collect();
                for (window, logits) in batch.iter_mut().zip(logits.chunks_mut(vocabulary)) {
                    if window.len() == place + 1 {
                        forbid_repeats(window, logits);
                        window.push(sampler.pick(logits)?);
                    }
                }
                bar.inc(batch.len() as u64);
            }
        }
        Ok(windows)
    }
}
