//! Compares texts with a sentence encoder that is written only from Burn's own blocks.

mod load;
mod model;

use std::io::{Write, stdout};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn_quant::{Calibration, Format, Prediction, Statistics};
use burn_quant_cli::files::{ModelFiles, read_text};
use burn_quant_cli::precision::{Precision, with_eight_bit_tables};
use burn_quant_cli::{exit, memory, progress, timing};
use clap::Parser;

use crate::model::{Bert, Sizes};

/// The texts that go through the model together.
const BATCH: usize = 32;
/// Fewer when calibrating, where a batch gives one sample of each weight's gradient.
const CALIBRATION_BATCH: usize = 8;

/// Prints the cosine of each text's embedding with each other's. The default format is Q8_0.
#[derive(Parser)]
struct Command {
    /// A Hugging Face model id or a folder: a BERT that takes the mean of its tokens.
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    #[command(flatten)]
    precision: Precision,
    /// Encodes the weights for texts like those in this file, which has one on each line.
    #[arg(long)]
    calibration_text: Option<PathBuf>,
    /// All cores by default.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    /// Also writes the embeddings to this file, as JSON.
    #[arg(long, conflicts_with = "bench")]
    vectors: Option<PathBuf>,
    /// Times one pass from token ids to embeddings, such as 32x35.
    #[arg(long, value_name = "BATCHxTOKENS", value_parser = parse_shape, conflicts_with = "texts")]
    bench: Option<[usize; 2]>,
    #[arg(value_name = "TEXT", required_unless_present = "bench")]
    texts: Vec<String>,
}

fn parse_shape(text: &str) -> Result<[usize; 2]> {
    let (batch, tokens) = text.split_once(['x', 'X']).context("it should look like 32x35")?;
    Ok([batch.trim().parse::<NonZero<_>>()?.get(), tokens.trim().parse::<NonZero<_>>()?.get()])
}

/// Pads the texts to one length, and gives a row for each.
fn embeddings(model: &Bert, texts: &[Vec<u32>], device: &Device) -> Tensor<2> {
    let tokens = texts.iter().map(Vec::len).fold(0, usize::max);
    let places = || texts.iter().flat_map(|ids| (0..tokens).map(|place| ids.get(place)));
    let ids = places().map(|id| id.map_or(0, |&id| i64::from(id))).collect();
    let padding = places().map(|id| id.is_none()).collect();
    let ids = Tensor::from_data(TensorData::new(ids, [texts.len(), tokens]), device);
    let padding = Tensor::from_data(TensorData::new(padding, [texts.len(), tokens]), device);
    model.forward(ids, padding)
}

fn embed(model: &Bert, texts: &[Vec<u32>], device: &Device) -> Vec<f32> {
    embeddings(model, texts, device).into_data().iter().collect()
}

fn tokenize<'a>(
    files: &ModelFiles,
    sizes: &Sizes,
    texts: impl Iterator<Item = &'a str>,
) -> Result<Vec<Vec<u32>>> {
    let (tokenizer, mut ids) = (load::tokenizer(files, sizes)?, Vec::new());
    for (number, text) in (1..).zip(texts) {
        let encoding = tokenizer.encode(text, true).map_err(|cause| anyhow!(cause))?;
        if !encoding.get_overflowing().is_empty() {
            exit::note(format!("text {number} is cut to the model's {} tokens", encoding.len()));
        }
        ensure!(
            encoding.get_ids().iter().all(|&id| (id as usize) < sizes.vocab_size),
            "text {number} has a token beyond the model's {}",
            sizes.vocab_size
        );
        ids.push(encoding.get_ids().to_vec());
    }
    Ok(ids)
}

/// Measures what each layer does to the embeddings, in a model that is packed in eight bits.
fn calibrate(
    files: &ModelFiles,
    sizes: &Sizes,
    path: &Path,
    device: &Device,
) -> Result<Statistics> {
    let text = read_text(path)?;
    let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty());
    let mut ids = tokenize(files, sizes, lines)?;
    ensure!(!ids.is_empty(), "{} has no text", path.display());
    ids.sort_by_key(Vec::len);
    let model =
        load::model(files, sizes, Some(with_eight_bit_tables(Format::Q8_0.into())), device)?;
    let bar = progress::bar("calibrating", ids.len().div_ceil(CALIBRATION_BATCH) as u64);
    Calibration::new().collect_with_gradients(
        &model,
        bar.wrap_iter(ids.chunks(CALIBRATION_BATCH)),
        |model, ids| Ok(Prediction::values(embeddings(model, ids, device))),
    )
}

fn bench(model: &Bert, sizes: &Sizes, [batch, tokens]: [usize; 2], device: &Device) -> Result<()> {
    let id = |index: usize| (index * 7919 % sizes.vocab_size) as u32;
    let text = |row: usize| (row * tokens..(row + 1) * tokens).map(id).collect();
    let texts: Vec<_> = (0..batch).map(text).collect();
    let millis = timing::millis(|| embed(model, &texts, device));
    Ok(writeln!(stdout(), "millis={millis:.3} peak_mib={:.1}", memory::peak_mib())?)
}

impl Command {
    fn run(self) -> Result<()> {
        let policy = self.precision.policy()?;
        burn_quant_cli::use_threads(self.threads)?;
        let files = ModelFiles::find(&self.model)?;
        let sizes = load::sizes(&files)?;
        let (tokens, limit) =
            (self.bench.map_or(0, |[_, tokens]| tokens), sizes.max_position_embeddings);
        ensure!(tokens <= limit, "{tokens} tokens are more than the model's {limit} positions");

        let out = self.vectors.map(|path| files.output(&path)).transpose()?;

        let device = burn_quant::device();
        let usual =
            (!files.is_used_as_stored()?).then(|| with_eight_bit_tables(Format::Q8_0.into()));
        let mut policy = policy.or(usual);
        if let Some(path) = &self.calibration_text {
            let policy =
                policy.as_mut().context("give --format, --bits or --policy to calibrate for")?;
            policy.statistics = Some(calibrate(&files, &sizes, path, &device)?);
        }
        let model = load::model(&files, &sizes, policy, &device)?;
        if let Some(shape) = self.bench {
            return bench(&model, &sizes, shape, &device);
        }

        let ids = tokenize(&files, &sizes, self.texts.iter().map(String::as_str))?;
        let values: Vec<_> =
            ids.chunks(BATCH).flat_map(|ids| embed(&model, ids, &device)).collect();
        ensure!(values.iter().all(|value| value.is_finite()), "the model's output is not finite");
        let vectors: Vec<_> = values.chunks(sizes.hidden_size).collect();
        if let Some(mut file) = out {
            file.append(&serde_json::to_vec(&vectors)?)?;
            file.finish()?;
        }
        for (own, text) in vectors.iter().zip(&self.texts) {
            let cosine = |other: &&[f32]| own.iter().zip(*other).map(|(a, b)| a * b).sum::<f32>();
            let row: Vec<_> =
                vectors.iter().map(|other| format!("{:6.3}", cosine(other))).collect();
            writeln!(stdout(), "{}  {text:?}", row.join(" "))?;
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    exit::run(Command::run)
}
