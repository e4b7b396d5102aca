//! What a calibration keeps, and where.

use std::path::PathBuf;

use burn_quant_kernels::format::block::MAX_BLOCK;

use crate::nn::{Role, Weight};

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
