//! Finds the smallest budget whose measured error stays under a bound.

use burn::module::Module;
use burn::tensor::Tensor;

use super::compare::Judge;
use super::{Mode, Policy, Report, Rule};
use crate::{Error, Result};

/// It is more than any format takes.
const AMPLE_BITS: f64 = 1e6;
/// The search ends when its bounds are this near, in bits a weight.
const NEAR_ENOUGH: f64 = 0.05;

struct Attempt<M> {
    module: M,
    report: Report,
    error: f64,
}

impl Policy {
    /// Picks each layer's format for the smallest model whose output stays within `error` of this one's.
    ///
    /// The error is that of [`compare`](crate::compare), measured on `batches`, so 1e-4 means that outputs move by a
    /// hundredth of their size. If eight bits are too few, the most harmful layers stay float. Rules, protections and
    /// statistics act as they do under a budget. The module is quantized about ten times, and the samples also run once for each layer.
    ///
    /// ```
    /// use burn::prelude::*;
    /// use burn::tensor::Distribution;
    ///
    /// let device = burn_quant::device();
    /// let mut model = [256, 10].map(|outputs| nn::LinearConfig::new(256, outputs).init(&device));
    /// let samples = [Tensor::<2>::random([64, 256], Distribution::Default, &device)];
    /// let report = burn_quant::Policy::default().apply_within(&mut model, 2e-3, samples, |model, batch| {
    ///     model[1].forward(model[0].forward(batch).tanh())
    /// })?;
    /// assert!(report.bits_per_weight() < 8.0 && report.error.is_some_and(|error| error <= 2e-3));
    /// # Ok::<(), burn_quant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`Policy::apply`] and [`compare`](crate::compare), or if the policy has a mode or a budget, or its rules alone pass the bound.
    pub fn apply_within<M: Module, B: Clone, const D: usize>(
        &self,
        module: &mut M,
        error: f64,
        batches: impl IntoIterator<Item = B>,
        run: impl FnMut(&M, B) -> Tensor<D>,
    ) -> Result<Report> {
        if self.bits.is_some() || self.mode != Mode::None {
            return Err(Error::Policy(
                "an error takes the place of a mode or bits, and this policy has one".to_owned(),
            ));
        }
        if !(error.is_finite() && error > 0.0) {
            return Err(Error::Policy(format!("an error of {error} is not a positive number")));
        }
        let best = self.smallest_within(module, error, &mut Judge::new(module, batches, run)?)?;
        *module = best.module;
        Ok(Report { error: Some(best.error), ..best.report })
    }

    fn attempt<M: Module>(
        &self,
        module: &M,
        bits: f64,
        judge: &mut Judge<'_, M>,
    ) -> Result<Attempt<M>> {
        let mut module = module.clone();
        let report = Self { bits: Some(bits), ..self.clone() }.apply(&mut module)?;
        Ok(Attempt { error: judge.error(&module), module, report })
    }

    fn smallest_within<M: Module>(
        &self,
        module: &M,
        bound: f64,
        judge: &mut Judge<'_, M>,
    ) -> Result<Attempt<M>> {
        let (mut best, mut policy) = (self.attempt(module, AMPLE_BITS, judge)?, self.clone());
        let mut harms = judge.compare(&best.module)?.layers;
        for layer in &best.report.layers {
            let harm = harms.iter().find(|harm| harm.path == layer.path && harm.error.is_finite());
            let own = layer.output_error.or(layer.error).filter(|&own| own > 0.0);
            policy
                .effects
                .extend(harm.zip(own).map(|(harm, own)| (layer.path.clone(), harm.error / own)));
        }
        while best.error > bound {
            if harms.is_empty() {
                return Err(Error::Policy(format!(
                    "the rules alone give an error of {:.2e}, which is over {bound:e}",
                    best.error
                )));
            }
            // Errors about add up, so those that would still fit stay packed.
            let sums = harms.iter().rev().scan(0.0, |sum, harm| {
                *sum += harm.error;
                Some(*sum)
            });
            let spared = (harms.len() - sums.take_while(|&sum| sum <= bound).count()).max(1);
            let rule = |path: &str| Rule {
                pattern: format!("^{}$", regex::escape(path)),
                mode: Mode::None,
            };
            policy.rules.extend(harms.drain(..spared).map(|harm| rule(&harm.path)));
            best = policy.attempt(module, AMPLE_BITS, judge)?;
        }
        let mut too_few = 0.0;
        while best.report.bits_per_weight() - too_few > NEAR_ENOUGH {
            let bits = f64::midpoint(too_few, best.report.bits_per_weight());
            match policy.attempt(module, bits, judge) {
                Ok(next) if next.error <= bound => best = next,
                // The same policy has worked with more bits, so it is the budget that is too small.
                Ok(_) | Err(Error::Policy(_)) => too_few = bits,
                Err(error) => return Err(error),
            }
        }
        Ok(best)
    }
}
