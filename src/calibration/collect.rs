//! Runs a watched copy of a module on the user's inputs.

use std::path::PathBuf;

use burn::module::Module;

use super::Statistics;
use super::recording::Recording;
use crate::format::block::MAX_BLOCK;
use crate::nn::{Role, Weight};
use crate::{Error, Result};

/// The most outputs whose errors make up for each other. Threads share a layer in such groups.
const OUTPUT_SPAN: usize = 768;
/// A layer with more outputs is a head, most of whose rows any text leaves cold.
const MOST_OUTPUTS: usize = 32_000;
/// The bytes that encoding a layer takes for each product: the matrix, its factor, and a copy.
const BYTES_PER_PRODUCT: usize = 12;

/// Runs a model on sample inputs, to learn which errors in its weights matter.
///
/// It watches the layers that [`QuantizeModule`](crate::QuantizeModule) acts on. They may be packed
/// already: a model in `Q8_0` gives statistics for its float weights.
///
/// ```
/// use burn::prelude::*;
/// use burn::tensor::Distribution;
/// use burn_quant::{Calibration, Error, Format, Policy};
///
/// let device = burn_quant::device();
/// let mut model = nn::LinearConfig::new(64, 32).init(&device);
/// let batches = (0..8).map(|_| Tensor::<2>::random([16, 64], Distribution::Default, &device));
/// let statistics = Calibration::new().collect(&model, batches, |model, batch| {
///     model.forward(batch);
///     Ok::<_, Error>(())
/// })?;
/// let report = Policy::new(Format::Q4_0).with_statistics(statistics).apply(&mut model)?;
/// assert!(report.layers[0].output_error < report.layers[0].error);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Calibration {
    /// Whether to keep the matrices that error feedback needs, as by default. Without them only the
    /// searches and the budget gain, and the statistics are tiny.
    pub feedback: bool,
    /// The bytes that the matrices may take in memory, 512 MiB by default. Half holds those of
    /// the first layers, and the rest wait in a file. The other half is for encoding one layer, so
    /// feedback splits the inputs of a layer that is too wide for it.
    pub memory: usize,
    /// Where that file goes. By default it is the system's temporary folder.
    pub folder: Option<PathBuf>,
    /// For the random gradients.
    pub seed: u64,
}

impl Default for Calibration {
    fn default() -> Self {
        Self { feedback: true, memory: 512 << 20, folder: None, seed: 0 }
    }
}

impl Calibration {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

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
        let mut recording = Recording::new(self, module.valid())?;
        let watched = recording.watched();
        for batch in batches {
            run(&watched, batch)?;
            recording.for_each(|record, room| record.add_inputs(room))?;
        }
        Ok(recording.finish()?)
    }

    /// As [`Calibration::collect`], and also measures how each layer's outputs move the model's. That
    /// makes both the rounding and a budget much better, for about three times the work.
    ///
    /// The copy is frozen and under autodiff, so dropout is off and no running mean changes. A batch
    /// takes the memory of a training step.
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
        let mut recording = Recording::new(self, module.valid())?;
        recording.module = recording.module.freeze().train();
        let mut rng = fastrand::Rng::with_seed(self.seed);
        for batch in batches {
            let prediction = run(&recording.watched(), batch)?;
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

    /// The spans of a weight's outputs and inputs.
    pub(super) fn spans(&self, weight: &Weight) -> [usize; 2] {
        if !self.feedback {
            return [1, 1];
        }
        // Of equal size, as far as whole blocks allow.
        let even = |len: usize, most: usize, block: usize| match len <= most {
            true => len,
            false => len
                .div_ceil(len.div_ceil((most / block).max(1) * block))
                .next_multiple_of(block)
                .min(len),
        };
        let [outputs, inputs] = weight.dims();
        let affordable = |len: usize| self.memory / 2 / BYTES_PER_PRODUCT / len;
        let output_span = match weight.role {
            Role::Embedding => 1,
            _ if outputs >= MOST_OUTPUTS => 1,
            _ => even(outputs, OUTPUT_SPAN.min(affordable(outputs)), 64),
        };
        [output_span, even(inputs, affordable(inputs), MAX_BLOCK)]
    }
}
