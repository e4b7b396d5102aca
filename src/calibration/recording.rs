//! A module with a record for each of its weights.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{DType, Tensor, TensorData};
use burn_quant_kernels::calibration::{LayerStatistics, Moments, Room};

use super::record::Record;
use super::{Calibration, Statistics};
use crate::device::Watcher;
use crate::nn::walk::{Weights, edit_weights};
use crate::nn::{Role, Weight};
use crate::tensor::floats;
use crate::{Compute, Error, Format, Result};

const FINGERPRINT: usize = 256;

pub struct Recording<M> {
    module: M,
    records: Vec<Record>,
    /// The record of each layer.
    by_path: HashMap<String, usize>,
    room: Room,
}

fn is_watchable(weight: &Weight) -> bool {
    weight.obstacle().is_none() && !weight.dims().contains(&0)
}

/// A loaded head has a parameter of its own, so only its values show that it is the table.
fn are_tied(a: &Weight, b: &Weight) -> bool {
    (a.role == Role::Embedding || b.role == Role::Embedding)
        && (a.dims(), a.device()) == (b.dims(), b.device())
        && match (a.packed(), b.packed()) {
            (Some(a), Some(b)) => a.is_same_as(b),
            (None, None) => {
                let [a, b] = [a, b].map(|weight| weight.to_float().cast(DType::F32));
                a.equal(b).all().into_scalar()
            }
            _ => false,
        }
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

impl<M: Module> Recording<M> {
    pub fn new(settings: &Calibration, module: M) -> Result<Self> {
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
        // The first weight of each record.
        let mut firsts: Vec<&Weight> = Vec::new();
        for (path, weight) in &weights {
            let index =
                firsts.iter().position(|first| are_tied(first, weight)).unwrap_or(firsts.len());
            if index == firsts.len() {
                let (dims, spans) = (weight.dims(), settings.spans(weight));
                let statistics = LayerStatistics {
                    inputs: Moments::of_diagonal(Vec::new()),
                    fingerprint: fingerprint(weight)?,
                    ..LayerStatistics::of_squares(vec![0.0; dims[1]], 0)
                };
                records.push(Record {
                    paths: Vec::new(),
                    watcher: Watcher::default(),
                    dims,
                    spans,
                    statistics,
                });
                firsts.push(weight);
            }
            records[index].paths.push(path.clone());
            if weight.role == Role::Embedding {
                records[index].spans[0] = 1;
            }
            by_path.insert(path.clone(), index);
        }
        let room = Room::new(settings.memory / 2, settings.folder.clone());
        Ok(Self { module, records, by_path, room })
    }

    /// A copy whose weights tell their watchers, each after an `edit`.
    pub fn watched(&self, edit: impl Fn(&mut Weight)) -> M {
        let watched = edit_weights(&self.module, |path, weight| {
            weight.watcher =
                self.by_path.get(path).map(|&index| self.records[index].watcher.clone());
            if weight.watcher.is_some() {
                edit(weight);
            }
            Ok(())
        });
        watched.expect("the edit cannot fail")
    }

    pub fn for_each(
        &mut self,
        mut add: impl FnMut(&mut Record, &mut Room) -> Result<()>,
    ) -> Result<()> {
        self.records.iter_mut().try_for_each(|record| {
            add(record, &mut self.room).map_err(|error| error.in_layer(&record.paths[0]))
        })
    }

    pub fn finish(self) -> Result<Statistics> {
        let layers = self.records.into_iter().map(Record::finish);
        let layers: Vec<_> = layers.map(|(paths, layer)| (paths, Arc::new(layer))).collect();
        if !layers.iter().any(|(_, layer)| layer.has_run()) {
            return Err(Error::Statistics(
                "no layer ran; give some batches, and run the module that the closure is given"
                    .into(),
            ));
        }
        Statistics::new(layers)
    }
}
