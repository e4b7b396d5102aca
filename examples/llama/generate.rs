//! Streams the most likely continuation.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Error, Result};
use burn::tensor::Tensor;

use crate::model::Cache;
use crate::{Options, chat};

pub fn run(options: &Options, prompt: &str, max_tokens: usize) -> Result<()> {
    let files = options.files()?;
    let model = options.load(&files)?;
    let tokenizer = files.tokenizer()?;
    // A template writes its own special tokens.
    let encoding = match chat::ask(&files, prompt)? {
        Some(text) => tokenizer.encode(text, false),
        None => tokenizer.encode(prompt, true),
    };
    let prompt = encoding.map_err(Error::msg)?.get_ids().to_vec();

    let mut cache = Cache::default();
    let mut token = most_likely(model.next_logits(&prompt, &mut cache)?);
    let room = model.config.max_position_embeddings - prompt.len();
    let (mut text, mut out, start) =
        (tokenizer.decode_stream(true), io::stdout().lock(), Instant::now());
    let mut count = 0;
    while count < max_tokens.min(room) && !model.config.ends_text(token) {
        if let Some(piece) = text.step(token).map_err(Error::msg)? {
            match write!(out, "{piece}").and_then(|()| out.flush()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                written => written?,
            }
        }
        token = most_likely(model.next_logits(&[token], &mut cache)?);
        count += 1;
    }
    writeln!(out)?;
    eprintln!("[{count} tokens, {:.1} a second]", count as f64 / start.elapsed().as_secs_f64());
    Ok(())
}

pub fn most_likely(logits: Tensor<2>) -> u32 {
    logits.argmax(1).into_scalar()
}
