//! Writes down speech, with a Whisper that is written only from Burn's own layers.

mod model;
mod sound;
mod spectrum;

use std::collections::BTreeMap;
use std::io::{Write, stdout};
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn_quant::Format;
use burn_quant::checkpoint::Loader;
use burn_quant_cli::files::{ModelFiles, read_json};
use burn_quant_cli::precision::{Precision, with_eight_bit_tables};
use burn_quant_cli::{exit, timing};
use clap::Parser;
use tokenizers::Tokenizer;

use crate::model::{Decoder, Sizes, Whisper};

const RENAMES: [(&str, &str); 5] = [
    (r"^model\.", ""),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("out_proj", "output"),
];

/// Prints what is said in a sound file, a line for about each half minute. The default format is rotated8.
#[derive(Parser)]
struct Command {
    /// A Hugging Face model id or a folder.
    #[arg(long, default_value = "openai/whisper-tiny")]
    model: String,
    #[command(flatten)]
    precision: Precision,
    /// A code such as en. By default the model finds it out.
    #[arg(long)]
    language: Option<String>,
    /// All cores by default.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    /// Times the encoder on the `input` in this file, and compares the result with its `output`.
    #[arg(long, conflicts_with = "sound")]
    bench: Option<PathBuf>,
    /// A WAV, FLAC or MP3 file.
    #[arg(required_unless_present = "bench")]
    sound: Option<PathBuf>,
}

/// The keys of `generation_config.json`. A model for English alone has no languages and no tasks.
#[derive(serde::Deserialize)]
struct Tokens {
    decoder_start_token_id: u32,
    eos_token_id: u32,
    no_timestamps_token_id: u32,
    #[serde(default)]
    lang_to_id: BTreeMap<String, u32>,
    #[serde(default)]
    task_to_id: BTreeMap<String, u32>,
    suppress_tokens: Vec<u32>,
    begin_suppress_tokens: Vec<u32>,
}

fn sizes(files: &ModelFiles) -> Result<Sizes> {
    let config = files.optional_json("config.json")?;
    let is_known = config["model_type"] == "whisper"
        && config["activation_function"] == "gelu"
        && config["scale_embedding"] != true;
    ensure!(is_known, "config.json is not that of a Whisper as OpenAI made them");
    let sizes: Sizes = read_json(&files.required("config.json")?)?;
    for heads in [sizes.encoder_attention_heads, sizes.decoder_attention_heads] {
        ensure!(
            heads > 0 && sizes.d_model.is_multiple_of(heads),
            "config.json has {heads} heads, which do not divide its d_model"
        );
    }
    Ok(sizes)
}

fn likeliest(logits: Tensor<2>, among: impl Iterator<Item = u32>) -> Result<u32> {
    let logits: Vec<f32> = logits.into_data().iter().collect();
    ensure!(logits.iter().all(|logit| logit.is_finite()), "the model's output is not finite");
    let scored = among.filter_map(|token| Some((token, logits.get(token as usize)?)));
    Ok(scored.max_by(|a, b| a.1.total_cmp(b.1)).context("no token is allowed")?.0)
}

/// The tokens of one piece of sound. Its language is found if none is known yet.
fn decode(
    decoder: &Decoder,
    sound: &Tensor<3>,
    (tokens, most): (&Tokens, usize),
    language: &mut Option<u32>,
) -> Result<Vec<u32>> {
    let mut cache = decoder.start(sound);
    let mut logits = decoder.step(tokens.decoder_start_token_id, &mut cache);
    if language.is_none() && !tokens.lang_to_id.is_empty() {
        *language = Some(likeliest(logits.clone(), tokens.lang_to_id.values().copied())?);
    }
    for &token in language
        .iter()
        .chain(tokens.task_to_id.get("transcribe"))
        .chain([&tokens.no_timestamps_token_id])
    {
        logits = decoder.step(token, &mut cache);
    }
    let mut allowed = Vec::from_iter(
        (0..=tokens.eos_token_id).filter(|token| !tokens.suppress_tokens.contains(token)),
    );
    allowed.sort_by_key(|token| tokens.begin_suppress_tokens.contains(token));
    let first = allowed.partition_point(|token| !tokens.begin_suppress_tokens.contains(token));
    let mut text = Vec::new();
    loop {
        let among = if text.is_empty() { &allowed[..first] } else { &allowed };
        let token = likeliest(logits, among.iter().copied())?;
        if token == tokens.eos_token_id {
            return Ok(text);
        }
        text.push(token);
        if cache.len == most {
            exit::note(format!("a line is cut at the model's {most} tokens"));
            return Ok(text);
        }
        logits = decoder.step(token, &mut cache);
    }
}

/// Takes at most `most` samples, and ends at the quietest place in their last tenth so as to cut no word.
fn next_piece<'a>(samples: &mut &'a [f32], most: usize) -> Option<&'a [f32]> {
    let loudness = |&end: &usize| {
        samples[end - most / 200..end].iter().map(|sample| sample * sample).sum::<f32>().to_bits()
    };
    let end = match samples.len() > most {
        true => (most - most / 10..=most).step_by(spectrum::HOP).min_by_key(loudness)?,
        false => samples.len(),
    };
    samples.split_off(..end).filter(|piece| !piece.is_empty())
}

impl Command {
    fn run(self) -> Result<()> {
        let policy = self.precision.policy()?;
        burn_quant_cli::use_threads(self.threads)?;
        let samples = self.sound.as_deref().map(sound::read).transpose()?.unwrap_or_default();
        let (files, device) = (ModelFiles::find(&self.model)?, burn_quant::device());
        let sizes = sizes(&files)?;
        let usual =
            (!files.is_used_as_stored()?).then(|| with_eight_bit_tables(Format::Rotated8.into()));
        let loader =
            RENAMES.into_iter().fold(Loader::new(), |loader, (from, to)| loader.rename(from, to));
        let model = files.load(loader, policy.or(usual), Whisper::new(&sizes, &device))?;
        if let Some(path) = &self.bench {
            return timing::print_figures(path, &device, |spectrum| {
                model.encoder.forward(spectrum)
            });
        }

        let tokens: Tokens = read_json(&files.required("generation_config.json")?)?;
        let tokenizer = Tokenizer::from_file(files.required("tokenizer.json")?)
            .map_err(|cause| anyhow!("cannot read tokenizer.json: {cause}"))?;
        let token_of = |code: &String| {
            tokens
                .lang_to_id
                .get(&format!("<|{code}|>"))
                .copied()
                .with_context(|| format!("the model has no language {code}"))
        };
        let mut language = self.language.as_ref().map(token_of).transpose()?;
        let (frames, mut rest) = (2 * sizes.max_source_positions, &samples[..]);
        while let Some(piece) = next_piece(&mut rest, frames * spectrum::HOP) {
            let sound = model.encoder.forward(Tensor::from_data(
                spectrum::of(piece, sizes.num_mel_bins, frames),
                &device,
            ));
            let text = decode(
                &model.decoder,
                &sound,
                (&tokens, sizes.max_target_positions),
                &mut language,
            )?;
            writeln!(
                stdout(),
                "{}",
                tokenizer.decode(&text, true).map_err(|cause| anyhow!(cause))?.trim()
            )?;
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    exit::run(Command::run)
}
