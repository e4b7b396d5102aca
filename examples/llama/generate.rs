//! Streams the most likely continuation.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result};

use crate::{Options, USUAL_FORMAT, chat, tokenizer};

#[derive(clap::Args)]
pub struct Generate {
    #[command(flatten)]
    options: Options,
    /// The most tokens to generate.
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// Writes every step's logits to a file as f32, to compare devices by.
    #[arg(long)]
    logits: Option<PathBuf>,
    prompt: String,
}

impl Generate {
    pub fn run(self) -> Result<()> {
        let files = self.options.files()?;
        let model = self.options.load(&files, USUAL_FORMAT)?;
        let tokenizer = tokenizer::load(&files)?;
        // A template writes its own special tokens.
        let encoding = match chat::ask(&files, &self.prompt)? {
            Some(text) => tokenizer.encode(text, false),
            None => tokenizer.encode(self.prompt, true),
        };
        let prompt = encoding.map_err(Error::msg)?.get_ids().to_vec();

        let (mut cache, mut all_logits) = (model.empty_cache(), Vec::new());
        let mut most_likely_after = |tokens: &[u32]| {
            let logits = model.next_logits(tokens, &mut cache)?;
            if self.logits.is_some() {
                all_logits.extend(logits.to_data().iter::<f32>().flat_map(f32::to_le_bytes));
            }
            anyhow::Ok(logits.argmax(1).into_scalar::<u32>())
        };
        let mut token = most_likely_after(&prompt)?;
        let room = model.config.max_position_embeddings.saturating_sub(prompt.len());
        let (mut text, mut out, start) =
            (tokenizer.decode_stream(true), io::stdout().lock(), Instant::now());
        let mut count = 0;
        while count < self.tokens.min(room) && !model.config.ends_text(token) {
            if let Some(piece) = text.step(token).map_err(Error::msg)? {
                match write!(out, "{piece}").and_then(|()| out.flush()) {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                    written => written?,
                }
            }
            token = most_likely_after(&[token])?;
            count += 1;
        }
        writeln!(out)?;
        eprintln!("[{count} tokens, {:.1} a second]", count as f64 / start.elapsed().as_secs_f64());
        self.logits.map_or(Ok(()), |path| {
            std::fs::write(&path, all_logits)
                .with_context(|| format!("cannot write {}", path.display()))
        })
    }
}
