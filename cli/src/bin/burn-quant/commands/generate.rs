//! Streams the model's answer.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use burn::tensor::Tensor;
use burn_quant_cli::exit;

use super::options::{Options, USUAL_FORMAT};
use crate::llama::config::Config;
use crate::text::answer::Answer;
use crate::text::penalty::Penalty;
use crate::text::sampler::{Sampler, Sampling};
use crate::text::stops::Stops;
use crate::text::{chat, tokenizer};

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
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    question: chat::Question,
}

impl Generate {
    pub fn run(self) -> Result<()> {
        let files = self.options.files()?;
        let (config, tokenizer) = (Config::read(&files)?, tokenizer::load(&files)?);
        let (prompt, stops) =
            (chat::ask(&files, &tokenizer, &self.question)?.tokens, Stops::read(&files)?);
        config.check_fits("the prompt", prompt.len())?;
        let mut sampler = Sampler::new(self.sampling, stops.suppressed.clone())?;
        let mut penalty = Penalty::read(&files)?;
        prompt.iter().for_each(|&token| penalty.note(token));
        let mut logits_file = self.logits.map(|path| files.output(&path)).transpose()?;
        let model = self.options.load(&files, USUAL_FORMAT)?;

        let mut cache = model.empty_cache();
        let mut choose = |logits: Tensor<2>| {
            if let Some(file) = &mut logits_file {
                file.append(bytemuck::cast_slice(&Vec::from_iter(logits.to_data().iter::<f32>())))?;
            }
            sampler.choose(penalty.apply(logits)).inspect(|&token| penalty.note(token))
        };
        let mut token = choose(model.next_logits(&prompt, &mut cache)?)?;
        let mut decode = model.decoder(&mut cache);
        let most = self.tokens.min(config.max_position_embeddings - prompt.len());
        let (mut answer, mut out, start) =
            (Answer::new(&tokenizer), io::stdout().lock(), Instant::now());
        let mut count = 0;
        while count < most && !stops.end(&answer.text, token) {
            write!(out, "{}", answer.push(token)?)?;
            out.flush()?;
            token = choose(decode(token)?)?;
            count += 1;
        }
        writeln!(out, "{}", answer.finish()?)?;
        exit::note(format!(
            "[{count} tokens, {:.1} a second]",
            count as f64 / start.elapsed().as_secs_f64()
        ));
        Ok(logits_file.map_or(Ok(()), |file| file.finish())?)
    }
}
