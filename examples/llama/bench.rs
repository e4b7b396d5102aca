//! Times the model as llama-bench does: on arbitrary tokens, without sampling.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::Result;

use crate::memory::peak_mib;
use crate::model::Cache;
use crate::{Options, USUAL_FORMAT, progress};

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
        let bar = progress::bar("timing", 2 * (SAMPLES as u64 + 1));

        // The median speed of reading `tokens`, `at_once` at a time, after a run that warms up.
        let speed = |tokens: &[u32], at_once: usize, cache: &Cache| {
            let mut speeds = Vec::new();
            for _ in 0..=SAMPLES {
                let (mut cache, start) = (cache.clone(), Instant::now());
                for tokens in tokens.chunks(at_once) {
                    model.next_logits(tokens, &mut cache)?.into_data();
                }
                speeds.push(tokens.len() as f64 / start.elapsed().as_secs_f64());
                bar.inc(1);
            }
            speeds[1..].sort_by(f64::total_cmp);
            anyhow::Ok(speeds[1 + SAMPLES / 2])
        };

        let mut deep = model.empty_cache();
        let limit = model.config.max_position_embeddings;
        anyhow::ensure!(
            depth <= limit.saturating_sub(DECODE_TOKENS),
            "a depth of {depth} leaves no room in the model's context of {limit}"
        );
        model.config.check_fits("the prefill", PREFILL_TOKENS)?;
        let prefill = speed(&tokens(PREFILL_TOKENS), PREFILL_TOKENS, &deep)?;
        if depth > 0 {
            model.next_logits(&tokens(depth), &mut deep)?;
        }
        let decode = speed(&tokens(DECODE_TOKENS), 1, &deep)?;
        bar.finish_and_clear();
        Ok(writeln!(
            stdout(),
            "prefill_tok_s={prefill:.1} decode_tok_s={decode:.1} peak_mib={:.1}",
            peak_mib()
        )?)
    }
}
