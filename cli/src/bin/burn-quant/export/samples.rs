//! The samples that a model is calibrated and distilled on: a given text, or the model's own.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use burn_quant::{Format, Prediction};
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

#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// Without one, the model writes.
    pub text: Option<&'a Path>,
    /// The most to take.
    pub tokens: usize,
    pub seed: u64,
}

pub struct Samples {
    /// In eight bits, which stand in for the floats.
    pub model: Llama,
    pub windows: Vec<Vec<u32>>,
    pub tokenizer: Option<Tokenizer>,
}

pub fn predict(model: &Llama, window: &[u32]) -> Result<Prediction> {
    Ok(Prediction::logits(model.logits(model.hidden(window, &mut model.empty_cache())?)?))
}

/// Rules out each token that would end a run of [`RUN`] that the text has already. A small model soon loops.
fn forbid_repeats(text: &[u32], logits: &mut [f32]) {
    for run in text.windows(RUN).filter(|run| text.ends_with(&run[..RUN - 1])) {
        logits[run[RUN - 1] as usize] = -1e30;
    }
}

impl Source<'_> {
    pub fn samples(&self, files: &ModelFiles) -> Result<Samples> {
        let has_tokenizer = match files.gguf() {
            Some(metadata) => tokenizer::strings(metadata, "tokens").is_ok(),
            None => files.optional("tokenizer.json")?.is_some(),
        };
        let tokenizer = has_tokenizer.then(|| tokenizer::load(files)).transpose()?;
        let given = self.text.map(|path| {
            let tokenizer =
                tokenizer.as_ref().context("the model has no tokenizer to read a text with")?;
            self.tokens_of(path, tokenizer)
        });
        let given = given.transpose()?;

        // The file's own order of rows is kept, since statistics go by rows too.
        let policy = with_eight_bit_tables(Format::Q8_0.into());
        let model = load::load(files, Some(policy), load::stored_pairing(files), &Device::flex())?;
        let start = match (files.gguf(), &tokenizer) {
            (Some(metadata), _) => tokenizer::added_around(metadata)[0],
            (None, Some(tokenizer)) => tokenizer::encode(tokenizer, "", true)?.first().copied(),
            (None, None) => None,
        };
        let len = WINDOW.min(model.config.max_position_embeddings).min(self.tokens);
        ensure!(
            len > usize::from(start.is_some()),
            "a calibration needs more than {len} tokens at a time"
        );
        let windows: Vec<Vec<u32>> = match given {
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
        ensure!(
            windows.iter().flatten().all(|&token| (token as usize) < model.config.vocab_size),
            "the text has a token beyond the model's {}",
            model.config.vocab_size
        );

        Ok(Samples { model, windows, tokenizer })
    }

    fn tokens_of(&self, path: &Path, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let (text, mut tokens) = (read_text(path)?, Vec::new());
        let mut rest = text.trim_start_matches('\u{feff}');
        // A piece at a time, since tokenizing takes a hundred times the text's memory.
        while !rest.is_empty() && tokens.len() < self.tokens {
            let (piece, after) = rest.split_at(rest.ceil_char_boundary(1 << 16));
            tokens.extend(tokenizer::encode(tokenizer, piece, false)?);
            rest = after;
        }
        ensure!(!tokens.is_empty(), "{} has no text", path.display());
        tokens.truncate(self.tokens);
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
        let (count, vocabulary) = (self.tokens / len, model.config.vocab_size);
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
