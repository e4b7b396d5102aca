//! Times the model as llama-bench does: on arbitrary tokens, without sampling.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::Result;
use burn::tensor::Tensor;
use burn_quant_cli::device::DeviceName;
use burn_quant_cli::memory::peak_mib;
use burn_quant_cli::progress;

use super::options::{Options, USUAL_FORMAT};
use crate::llama::model::Cache;

const PREFILL_TOKENS: usize = 256;
const DECODE_TOKENS: usize = 64;
const SAMPLES: usize = 5;

#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    options: Options,
    /// The tokens already in the cache when generation starts.
    #[arg(long, default_value_t = 0)]
    depth: usize,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let Self { options, depth } = self;
        let model = options.load(&options.files()?, USUAL_FORMAT)?;
        let tokens = |count: usize| -> Vec<u32> {
            (1..=count).map(|i| (i * 7919 % model.config.vocab_size) as u32).collect()
        };
        // A GPU records its graph during these.
        let untimed = if options.device == [DeviceName::Cpu] { 0 } else { 3 };
        let bar = progress::bar("timing", 2 * (SAMPLES as u64 + 1));

        // The median speed of reading `tokens`, all at once or one by one, after a run that warms up.
        let speed = |tokens: &[u32], at_once: bool, cache: &Cache| {
            let mut speeds = Vec::new();
            for _ in 0..=SAMPLES {
                let mut cache = cache.clone();
                let seconds = match at_once {
                    true => timed(|| wait_for(model.next_logits(tokens, &mut cache)?))?,
                    false => {
                        let mut decode = model.decoder(&mut cache);
                        let mut read = |tokens: &[u32]| {
                            tokens.iter().try_for_each(|&token| wait_for(decode(token)?))
                        };
                        read(&tokens[..untimed])?;
                        timed(|| read(tokens))?
                    }
                };
                speeds.push(tokens.len() as f64 / seconds);
                bar.inc(1);
            }
            speeds[1..].sort_by(f64::total_cmp);
            anyhow::Ok(speeds[1 + SAMPLES / 2])
        };

        let mut deep = model.empty_cache();
        let limit = model.config.max_position_embeddings;
        anyhow::ensure!(
            depth <= limit.saturating_sub(untimed + DECODE_TOKENS),
            "a depth of {depth} leaves no room in the model's context of {limit}"
        );
        model.config.check_fits("the prefill", PREFILL_TOKENS)?;
        let prefill = speed(&tokens(PREFILL_TOKENS), true, &deep)?;
        if depth > 0 {
            model.next_logits(&tokens(depth), &mut deep)?;
        }
        let decode = speed(&tokens(DECODE_TOKENS), false, &deep)?;
        bar.finish_and_clear();
        Ok(writeln!(
            stdout(),
            "prefill_tok_s={prefill:.1} decode_tok_s={decode:.1} peak_mib={:.1}",
            peak_mib()
        )?)
    }
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

/// Reads one number back, as choosing a token does.
fn wait_for(logits: Tensor<2>) -> Result<()> {
    logits.narrow(1, 0, 1).try_into_data()?;
    Ok(())
}
