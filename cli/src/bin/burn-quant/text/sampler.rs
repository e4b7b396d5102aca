//! Picks the next token from the logits.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device, Distribution, Int, Tensor};
use fastrand::Rng;

const NOT_FINITE: &str = "the logits hold a NaN or an infinity";
const NONE_LEFT: &str = "every token is suppressed";

#[derive(Clone, Copy, clap::Args)]
pub struct Sampling {
    /// Divides the logits before a token is drawn. At 0 the most likely one is taken.
    #[arg(long, default_value_t = 0.0)]
    pub temperature: f32,
    /// Draws only among the most likely tokens that have this much probability together.
    #[arg(long, default_value_t = 1.0)]
    pub top_p: f32,
    /// The same seed gives the same answer on one device.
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

    /// As [`Sampler::pick`] for `[1, vocab_size]` logits. From a GPU, only the token is read.
    pub fn choose(&mut self, logits: Tensor<2>) -> Result<u32> {
        let logits = burn_quant::to_backend(logits);
        let (device, [_, count]) = (logits.device(), logits.dims());
        if device == Device::flex() {
            return self.pick(&Vec::from_iter(logits.into_data().iter()));
        }
        let mut scores = logits.cast(DType::F32).squeeze_dim::<1>(0);
        let is_finite = scores.clone().is_finite().all();
        let suppressed = Vec::from_iter(self.suppressed.range(..count as u32));
        ensure!(suppressed.len() < count, NONE_LEFT);
        for &token in suppressed {
            scores = scores.slice_fill(token as usize, f32::MIN);
        }
        let Sampling { temperature, top_p, .. } = self.settings;
        if temperature > 0.0 {
            scores = ((scores.clone() - scores.max()) / temperature).clamp_min(f32::MIN);
            if top_p < 1.0 {
                scores = nucleus(scores, top_p);
            }
            // With Gumbel noise added, the largest score is a draw by the odds.
            device.seed(self.rng.u64(..));
            let uniform =
                scores.random_like(Distribution::Default).clamp(1e-10, 1.0 - f32::EPSILON);
            scores = scores - (-uniform.log()).log();
        }
        let token: Tensor<1, Int> = scores.argmax(0).mask_fill(is_finite.bool_not(), -1);
        let token = token
            .try_into_scalar::<i64>()
            .context("the device has failed, or its server is gone")?;
        u32::try_from(token).context(NOT_FINITE)
    }

    pub fn pick(&mut self, logits: &[f32]) -> Result<u32> {
        ensure!(logits.iter().all(|logit| logit.is_finite()), NOT_FINITE);
        // Asking the set about every token would take longer than all the rest.
        let mut is_allowed = vec![true; logits.len()];
        self.suppressed
            .range(..logits.len() as u32)
            .for_each(|&token| is_allowed[token as usize] = false);
        let allowed = (0..).zip(logits).filter(|&(token, _)| is_allowed[token as usize]);
        let best = allowed.clone().reduce(|best, next| if next.1 > best.1 { next } else { best });
        let (best, most) = best.context(NONE_LEFT)?;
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

/// Keeps the best `scores` that have `top_p` of the odds. Their bound is found by halving, as Burn sorts on the host.
fn nucleus(scores: Tensor<1>, top_p: f32) -> Tensor<1> {
    let odds = scores.clone().exp();
    let (needed, mut width) = (odds.clone().sum() * top_p, 32.0);
    let mut bound = needed.full_like(-width);
    while width > 1e-4 {
        width /= 2.0;
        let higher = bound.clone() + width;
        let kept = odds.clone().mask_fill(scores.clone().lower(higher.clone()), 0.0).sum();
        bound = bound.mask_where(kept.greater_equal(needed.clone()), higher);
    }
    scores.clone().mask_fill(scores.lower(bound), f32::MIN)
}

/// The first place at which the odds so far come to `sum`.
fn reaching(odds: &[(u32, f64)], mut sum: f64) -> usize {
    let place = odds.iter().position(|&(_, own)| {
        sum -= own;
        sum <= 0.0 && own > 0.0
    });
    place.unwrap_or(odds.len() - 1)
}
