//! Applies a policy to modules in memory.

use std::collections::HashMap;

use burn::module::Module;
use burn::tensor::Device;
use burn_quant_kernels::calibration::Errors;

use super::encode::{indices, quantize};
use super::{AnyModule, Destination, Kept, Layer, Policy, Progress, Report};
use crate::nn::join;
use crate::nn::walk::Weights;
use crate::nn::{Obstacle, Role, Weight};
use crate::{Error, Format, QTensor, Result};

impl Policy {
    /// Quantizes the layers that [`QuantizeModule`](crate::QuantizeModule) acts on.
    ///
    /// # Errors
    ///
    /// If the module has no such layer, a pattern matches none, a mode is denied or fails its trial
    /// on the device, the budget is too small, a weight is not finite, or the statistics are of
    /// another model. The module is then unchanged.
    pub fn apply(&self, module: &mut impl Module) -> Result<Report> {
        self.apply_all(&mut [("", module)])
    }

    /// As [`Policy::apply`], telling `progress` of each layer before it is encoded.
    ///
    /// # Errors
    ///
    /// As [`Policy::apply`].
    pub fn apply_with(
        &self,
        module: &mut impl Module,
        mut progress: impl FnMut(Progress<'_>),
    ) -> Result<Report> {
        self.run(&mut [("", module)], false, &mut progress)
    }

    /// As [`Policy::apply`] for several modules, whose names start their layers' paths.
    ///
    /// # Errors
    ///
    /// As [`Policy::apply`]. All of the modules are then unchanged.
    pub fn apply_all(&self, modules: &mut [(&str, &mut dyn AnyModule)]) -> Result<Report> {
        self.run(modules, false, &mut |_| {})
    }

    /// As [`QuantizeModule::quantize_trainable`](crate::QuantizeModule::quantize_trainable), with the formats that
    /// [`Policy::apply`] would give. Under statistics, training starts from the calibrated weights.
    ///
    /// Applying the policy afterwards keeps the trained codes, and under a budget also each layer's format.
    ///
    /// # Errors
    ///
    /// As [`Policy::apply`], or if a layer that it would train has Burn's LoRA.
    pub fn apply_trainable(&self, module: &mut impl Module) -> Result<Report> {
        self.run(&mut [("", module)], true, &mut |_| {})
    }

    fn run(
        &self,
        modules: &mut [(&str, &mut dyn AnyModule)],
        trains: bool,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Report> {
        let mut weights = Vec::new();
        for (name, module) in &*modules {
            let own = module.weights();
            if !has_layers(&own) {
                return Err(Error::NoLayers.in_layer(name));
            }
            weights.extend(own.into_iter().map(|(path, weight)| (join(name, &path), weight)));
        }
        let (mut report, mut encoded) = (self.plan(&weights)?, HashMap::<_, QTensor>::new());
        let (mut done, total) = (0, report.bytes_after() as u64);
        for ((path, weight), layer) in weights.iter_mut().zip(&mut report.layers) {
            progress(Progress { name: path, bytes: layer.bytes_after, done, total });
            done += layer.bytes_after as u64;
            weight.compute = layer.compute.unwrap_or(weight.compute);
            let format = layer.format.filter(|_| layer.kept.is_none());
            let errors =
                self.pack(path, weight, format, trains).map_err(|error| error.in_layer(path))?;
            errors.into_iter().for_each(|errors| layer.set_errors(Some(errors)));
            // A tied head is its table's parameter again, and comes to the same codes.
            if let Some(packed) = weight.packed() {
                match encoded.get(&weight.id()).filter(|twin| twin.is_same_as(packed)) {
                    Some(twin) => weight.set_packed(twin.clone()),
                    None => drop(encoded.insert(weight.id(), packed.clone())),
                }
            }
        }
        let mut weights = weights.into_iter().map(|(_, weight)| weight);
        modules.iter_mut().for_each(|(_, module)| module.set_weights(&mut weights));
        Ok(report)
    }

    /// Ends any training, gives the weight any `format`, and gives the errors if that took new codes.
    fn pack(
        &self,
        path: &str,
        weight: &mut Weight,
        format: Option<Format>,
        trains: bool,
    ) -> Result<Option<Errors>> {
        if trains && format.is_some() {
            weight.check_plain()?;
        }
        let is_new = |format: &Format| weight.format().or(weight.trained_format()) != Some(*format);
        let statistics = format
            .and_then(|format| self.statistics_for(path, format))
            .map(|statistics| &**statistics);
        let encode = |format| quantize(weight.to_float().detach(), format, weight.role, statistics);
        let (packed, errors) = format.filter(is_new).map(encode).transpose()?.unzip();
        match (format.filter(|_| trains), packed) {
            (Some(format), Some(packed)) => {
                weight.train_floats(format, packed, statistics.is_none())
            }
            (None, Some(packed)) => weight.set_packed(packed),
            (_, None) if trains && weight.trained_format().is_some() => {}
            (Some(format), None) => {
                format.check_encodable()?;
                weight.finish_training()?;
                weight.train_floats(
                    format,
                    weight.packed().expect("it is in that format").clone(),
                    false,
                );
            }
            (None, None) => weight.finish_training()?,
        }
        Ok(errors)
    }

    /// What [`Policy::apply`] would do, without doing it.
    ///
    /// # Errors
    ///
    /// As [`Policy::apply`], except that most of the weights are not looked at.
    pub fn dry_run(&self, module: &impl Module) -> Result<Report> {
        self.plan(&module.weights())
    }

    fn plan(&self, weights: &[(String, Weight)]) -> Result<Report> {
        if !has_layers(weights) {
            return Err(Error::NoLayers);
        }
        let layer = |(path, weight): &(String, Weight)| {
            let mut finished = weight.clone();
            finished.finish_training().map_err(|error| error.in_layer(path))?;
            let layer = Layer::of(path, &finished);
            // A budget would weigh the trained values anew, and might undo the training.
            let is_trained = self.bits.is_some() && weight.tuning.is_some();
            Ok(if is_trained { Layer { fixed: Some(Kept::Trained), ..layer } } else { layer })
        };
        let layers = weights.iter().map(layer).collect::<Result<Vec<_>>>()?;
        let sample = |index: usize, rows: &[usize]| {
            let weight = &weights[index].1;
            let rows = indices(rows.iter().copied(), &weight.device());
            let rows = match weight.packed() {
                Some(packed) => packed.select_rows(rows)?,
                None => weight.to_float().select(0, rows),
            };
            Ok(rows.without_autodiff().to_device(&Device::flex()))
        };
        self.choose(&layers, Destination::Memory, [0, 0], &sample)
    }
}

fn has_layers(weights: &[(String, Weight)]) -> bool {
    weights.iter().any(|(_, weight)| weight.obstacle().is_none())
}

impl Layer {
    pub(crate) fn of(path: &str, weight: &Weight) -> Self {
        Self {
            path: path.to_owned(),
            dims: weight.dims(),
            experts: 1,
            role: weight.role,
            spared: (weight.full_precision.then_some(Kept::Marked))
                .or(weight.is_depthwise().then_some(Kept::Depthwise)),
            may_be_transform: weight.role != Role::Embedding && weight.has_floats(),
            device: weight.device(),
            fixed: weight.obstacle().map(|obstacle| match obstacle {
                Obstacle::Device => Kept::Device,
                Obstacle::Shape => Kept::NotAMatrix,
            }),
            format: weight.reported_format(),
            bytes: weight.size_in_bytes(),
        }
    }
}
