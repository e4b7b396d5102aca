//! Perplexity by the method of llama-perplexity.

use std::path::Path;

use anyhow::{Error, Result, ensure};
use burn::tensor::{Int, Tensor, TensorData, activation::log_softmax};

use crate::files::read_text;
use crate::model::{Cache, Llama};
use crate::{Options, progress};

const WINDOW: usize = 512;

/// The tokens scored at once, which bounds the memory for logits.
const BATCH: usize = 64;

pub fn run(options: &Options, text_file: &Path, max_windows: usize) -> Result<()> {
    let text = read_text(text_file)?;
    let files = options.files()?;
    let mut tokenizer = files.tokenizer()?;
    // llama.cpp drops a file's last newline, and reads the names of special tokens as plain text.
    let text = text.strip_suffix('\n').unwrap_or(&text);
    tokenizer.set_encode_special_tokens(true);
    let encoding = tokenizer.encode_fast(text, true).map_err(Error::msg)?;
    let tokens = encoding.get_ids();
    ensure!(
        tokens.len() >= WINDOW,
        "{} has {} tokens, and a window takes {WINDOW}",
        text_file.display(),
        tokens.len()
    );
    let start_token = (encoding.get_special_tokens_mask()[0] == 1).then_some(tokens[0]);

    let model = options.load(&files)?;
    let windows = tokens.chunks_exact(WINDOW).take(max_windows);
    let bar = progress::bar("scoring", windows.len());
    let mut losses = Vec::new();
    let perplexity = |losses: &[f64]| (losses.iter().sum::<f64>() / losses.len() as f64).exp();
    for window in bar.wrap_iter(windows) {
        let mut window = window.to_vec();
        window[0] = start_token.unwrap_or(window[0]);
        losses.push(mean_loss(&model, &window)?);
        bar.set_message(format!("{:.3}", perplexity(&losses)));
    }
    println!("perplexity={:.4}", perplexity(&losses));
    Ok(())
}

/// The mean negative log-likelihood of what follows each token of the window's second half.
fn mean_loss(model: &Llama, window: &[u32]) -> Result<f64> {
    let hidden = model.hidden(window, &mut Cache::default())?;
    let (first, mut sum) = (WINDOW / 2, 0.0);
    let targets = &window[first + 1..];
    for (index, targets) in targets.chunks(BATCH).enumerate() {
        let logits = model.logits(hidden.clone().narrow(0, first + index * BATCH, targets.len()));
        let targets = TensorData::new(targets.to_vec(), [targets.len(), 1]);
        let targets = Tensor::<2, Int>::from_data(targets, &logits.device());
        sum -= log_softmax(logits, 1).gather(1, targets).sum().into_scalar::<f64>();
    }
    Ok(sum / targets.len() as f64)
}
