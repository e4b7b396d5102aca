//! Runs a watched copy of a module on the user's inputs.

use burn::module::Module;

use super::recording::Recording;
use super::{Calibration, Statistics};
use crate::nn::walk::edit_weights;
use crate::{Error, Result};

/// The module as it would be deployed.
fn settled<M: Module>(module: &M) -> Result<M> {
    edit_weights(&module.valid(), |_, weight| weight.finish_training())
}

impl Calibration {
    /// Calls `run` with a copy of the module and each batch, and sums what the layers get as inputs.
    ///
    /// # Errors
    ///
    /// If `run` fails, no layer runs, a layer's inputs are not finite, or the file cannot be written.
    pub fn collect<M: Module, B, E: From<Error>>(
        &self,
        module: &M,
        batches: impl IntoIterator<Item = B>,
        mut run: impl FnMut(&M, B) -> Result<(), E>,
    ) -> Result<Statistics, E> {
        let mut recording = Recording::new(self, settled(module)?)?;
        let watched = recording.watched(|_| {});
        for batch in batches {
            run(&watched, batch)?;
            recording.for_each(|record, room| record.add_inputs(room))?;
        }
        Ok(recording.finish()?)
    }

    /// As [`Calibration::collect`], and also measures how each layer's outputs move the model's. That
    /// makes both the rounding and a budget much better, for about three times the work.
    ///
    /// The copy's layers are under autodiff and the rest is not, so dropout is off and no running mean changes. A batch
    /// takes the memory of a training step. Batches with gradient checkpointing need a module that has it too.
    ///
    /// ```
    /// use burn::prelude::*;
    /// use burn::tensor::Distribution;
    /// use burn_quant::{Calibration, Error, Policy, Prediction};
    ///
    /// let device = burn_quant::device();
    /// let mut model = [64, 10].map(|outputs| nn::LinearConfig::new(64, outputs).init(&device));
    /// let batches = (0..8).map(|_| Tensor::<2>::random([16, 64], Distribution::Default, &device));
    /// let statistics = Calibration::new().collect_with_gradients(&model, batches, |model, batch| {
    ///     Ok::<_, Error>(Prediction::logits(model[1].forward(model[0].forward(batch).tanh())))
    /// })?;
    /// let report = Policy::with_budget(6.0).with_statistics(statistics).apply(&mut model)?;
    /// assert!(report.bits_per_weight() <= 6.0);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`Calibration::collect`], or if the prediction or a gradient is not finite.
    #[cfg(feature = "autodiff")]
    pub fn collect_with_gradients<M: Module, B, E: From<Error>>(
        &self,
        module: &M,
        batches: impl IntoIterator<Item = B>,
        mut run: impl FnMut(&M, B) -> Result<super::Prediction, E>,
    ) -> Result<Statistics, E> {
        let mut recording = Recording::new(self, settled(module)?)?;
        let strategy = crate::nn::checkpointing_of(module);
        let mut rng = fastrand::Rng::with_seed(self.seed);
        for batch in batches {
            let prediction =
                run(&recording.watched(|weight| weight.freeze_under_autodiff(strategy)), batch)?;
            let mut seen = Vec::new();
            // A NaN spreads, so it is looked for first where it starts.
            recording
                .for_each(|record, _| record.count_inputs().map(|sights| seen.push(sights)))?;
            let Some(sum) = prediction.random_sum(&mut rng)? else { continue };
            let (mut gradients, mut seen) = (sum.backward(), seen.into_iter());
            recording.for_each(|record, room| {
                // The products of the way back are no inputs.
                record.watcher.take();
                record.add_gradients(seen.next().unwrap_or_default(), &mut gradients, room)
            })?;
        }
        Ok(recording.finish()?)
    }
}
