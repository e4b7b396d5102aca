//! Picks the next token from the logits.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

#[derive(Clone, Copy, clap::Args)]
pub struct Sampling {
    /// Divides the logits before a token is drawn. At 0 the most likely one is taken.
    #[arg(long, default_value_t = 0.0)]
    pub temperature: f32,
    /// Draws only among the most likely tokens that have this much probability together.
    #[arg(long, default_value_t = 1.0)]
    pub top_p: f32,
    /// The same seed gives the same answer.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

pub struct Sampler {
    settings: Sampling,
    rng: Rng,
    suppressed: BTreeSet<u32>,
}

impl Sampler {
    pub fn new(settings: Sampling, suppressed: BTreeSet<u32>) -> Result<Self> {
        let Sampling { temperature, top_p, seed } = settings;
        ensure!(
            (0.0..=f32::MAX).contains(&temperature),
            "--temperature is {temperature}, and must be 0 or more"
        );
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            "--top-p is {top_p}, and must be above 0 and at most 1"
        );
        Ok(Self { settings, rng: Rng::with_seed(seed), suppressed })
    }

    pub fn pick(&mut self, logits: &[f32]) -> Result<u32> {
        ensure!(
            logits.iter().all(|logit| logit.is_finite()),
            "the logits hold a NaN or an infinity"
        );
        let allowed = (0..).zip(logits).filter(|(token, _)| !self.suppressed.contains(token));
        let best = allowed.clone().reduce(|best, next| if next.1 > best.1 { next } else { best });
        let (best, most) = best.context("every token is suppressed")?;
        let Sampling { temperature, top_p, .. } = self.settings;
        if temperature == 0.0 {
            return Ok(best);
        }
        let odds = |logit: &f32| f64::from(((logit - most) / temperature).exp());
        let mut odds: Vec<_> = allowed.map(|(token, logit)| (token, odds(logit))).collect();
        let total = |odds: &[(u32, f64)]| odds.iter().map(|(_, odds)| odds).sum::<f64>();
        if top_p < 1.0 {
            odds.sort_by(|a, b| b.1.total_cmp(&a.1));
            let last = reaching(&odds, f64::from(top_p) * total(&odds));
            odds.truncate(last + 1);
        }
        Ok(odds[reaching(&odds, self.rng.f64() * total(&odds))].0)
    }
}

/// The first place at which the odds so far come to `sum`.
fn reaching(odds: &[(u32, f64)], mut sum: f64) -> usize {
    let place = odds.iter().position(|&(_, own)| {
        sum -= own;
        sum <= 0.0 && own > 0.0
    });
    place.unwrap_or(odds.len() - 1)
}
