//! Runs a watched copy of a module on the user's inputs.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{Tensor, TensorData};

use super::record::{Record, floats};
use super::store::Room;
use super::{LayerStatistics, Moments, Statistics};
use crate::device::Watcher;
use crate::format::block::MAX_BLOCK;
use crate::nn::walk::{Weights, edit_weights};
use crate::nn::{Role, Weight};
use crate::{Compute, Error, Format, Result};

/// The most outputs whose errors make up for each other. Threads share a layer in such groups.
const OUTPUT_SPAN: usize = 768;
/// A layer with more outputs is a head, most of whose rows any text leaves cold.
const MOST_OUTPUTS: usize = 32_000;
/// The bytes that encoding a layer takes for each product: the matrix, its factor, and a copy.
const BYTES_PER_PRODUCT: usize = 12;
const FINGERPRINT: usize = 256;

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
        let mut watch = Watch::new(self, module.valid())?;
        let watched = watch.watched();
        for batch in batches {
            run(&watched, batch)?;
            watch.for_each(|record, room| record.add_inputs(record.watcher.take(), room))?;
        }
        Ok(watch.finish()?)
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
        use crate::device::Sight;

        let mut watch = Watch::new(self, module.valid())?;
        watch.module = watch.module.freeze().train();
        let mut rng = fastrand::Rng::with_seed(self.seed);
        for batch in batches {
            let prediction = run(&watch.watched(), batch)?;
            let mut seen = Vec::new();
            // A NaN spreads, so it is looked for first where it starts.
            watch.for_each(|record, _| {
                seen.push(record.watcher.take());
                for sight in seen.last().into_iter().flatten() {
                    if let Sight::Product { inputs, .. } = sight {
                        record.count(&floats(inputs.clone()));
                    }
                }
                record.statistics.check_finite()
            })?;
            let Some(sum) = prediction.random_sum(&mut rng)? else { continue };
            let (mut gradients, mut seen) = (sum.backward(), seen.into_iter());
            watch.for_each(|record, room| {
                // The products of the way back are no inputs.
                record.watcher.take();
                record.add_gradients(seen.next().unwrap_or_default(), &mut gradients, room)
            })?;
        }
        Ok(watch.finish()?)
    }

    /// The spans of a weight's outputs and inputs.
    fn spans(&self, weight: &Weight) -> [usize; 2] {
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

struct Watch<M> {
    module: M,
    records: Vec<Record>,
    /// The record of each layer.
    by_path: HashMap<String, usize>,
    room: Room,
}

fn is_watchable(weight: &Weight) -> bool {
    weight.obstacle().is_none() && !weight.dims().contains(&0)
}

fn fingerprint(weight: &Weight) -> Result<Vec<f32>> {
    let first = || Tensor::from_data(TensorData::from([0i32]), &weight.device());
    let mut row = floats(match weight.packed() {
        Some(packed) => packed.select_rows(first())?,
        None => weight.to_float().narrow(0, 0, 1),
    });
    row.truncate(FINGERPRINT);
    Ok(row)
}

impl<M: Module> Watch<M> {
    fn new(settings: &Calibration, module: M) -> Result<Self> {
        // The device can only tell a weight from other tensors if it is packed.
        let module = edit_weights(&module, |_, weight| {
            if weight.is_stock() && is_watchable(weight) && weight.packed().is_none() {
                weight.set_packed(weight.role.quantize(weight.to_float(), Format::Q8_0)?);
                weight.compute = Compute::Exact;
            }
            Ok(())
        })?;
        let (mut records, mut by_path) = (Vec::<Record>::new(), HashMap::new());
        let mut weights = module.weights();
        weights.retain(|(_, weight)| is_watchable(weight));
        if weights.is_empty() {
            return Err(Error::NoLayers);
        }
        let mut tables = Vec::new();
        for (path, weight) in &weights {
            let (dims, fingerprint) = (weight.dims(), fingerprint(weight)?);
            // A head is tied to a table if it has the table's values.
            let is_table = weight.role == Role::Embedding;
            let twin = (0..records.len()).find(|&index| {
                let (other, (table, id)) = (&records[index], tables[index]);
                let is_telling = fingerprint.iter().any(|&value| value != fingerprint[0]);
                (is_table || table)
                    && (other.dims, &other.statistics.fingerprint) == (dims, &fingerprint)
                    && (is_telling || id == weight.id())
            });
            let index = twin.unwrap_or(records.len());
            if twin.is_none() {
                let statistics = LayerStatistics {
                    inputs: Moments::of_diagonal(Vec::new()),
                    fingerprint,
                    ..LayerStatistics::of_squares(vec![0.0; dims[1]], 0)
                };
                let (paths, watcher, spans) =
                    (Vec::new(), Watcher::default(), settings.spans(weight));
                records.push(Record { paths, watcher, dims, spans, statistics });
                tables.push((is_table, weight.id()));
            }
            records[index].paths.push(path.clone());
            if is_table {
                records[index].spans[0] = 1;
            }
            by_path.insert(path.clone(), index);
        }
        let room = Room::new(settings.memory / 2, settings.folder.clone());
        Ok(Self { module, records, by_path, room })
    }

    /// A copy whose weights tell their watchers.
    fn watched(&self) -> M {
        let watched = edit_weights(&self.module, |path, weight| {
            weight.watcher =
                self.by_path.get(path).map(|&index| self.records[index].watcher.clone());
            Ok(())
        });
        watched.expect("the edit cannot fail")
    }

    fn for_each(
        &mut self,
        mut add: impl FnMut(&mut Record, &mut Room) -> Result<()>,
    ) -> Result<()> {
        self.records.iter_mut().try_for_each(|record| {
            add(record, &mut self.room).map_err(|error| error.in_layer(&record.paths[0]))
        })
    }

    fn finish(self) -> Result<Statistics> {
        let layers = self.records.into_iter().filter_map(Record::finish);
        let layers: Vec<_> = layers.map(|(paths, layer)| (paths, Arc::new(layer))).collect();
        if layers.is_empty() {
            return Err(Error::Statistics(
                "no layer ran; give some batches, and run the module that the closure is given"
                    .into(),
            ));
        }
        Statistics::new(layers)
    }
}
