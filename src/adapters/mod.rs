//! LoRA on the linear layers and convolutions of a module.

mod options;
mod peft;

use std::path::Path;

use burn::module::{Initializer, Module};

use crate::checkpoint::host_available;
use crate::nn::walk::{Weights, edit_weights};
use crate::nn::{Adapter, Weight};
use crate::policy::Pattern;
use crate::{Error, Result};

/// Which adapters to attach.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdapterConfig {
    /// A regular expression, found anywhere in a layer's path. An empty one matches every layer.
    pub pattern: String,
    /// The rank of each adapter.
    pub rank: usize,
    /// An adapter's product is multiplied by `alpha / rank`.
    pub alpha: f64,
}

impl AdapterConfig {
    /// With an `alpha` of twice the rank.
    pub fn new(pattern: impl Into<String>, rank: usize) -> Self {
        Self { pattern: pattern.into(), rank, alpha: 2.0 * rank as f64 }
    }
}

/// What a weight becomes when its adapter is merged into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Merge {
    /// A float parameter, which keeps all that was learnt.
    Float,
    /// Its own format again. Changes below half a step are lost.
    Requantize,
}

/// Low-rank adapters on the [`QLinear`](crate::QLinear) layers of any Burn module, and on
/// [`device`](crate::device) also on its `Linear` layers and convolutions.
///
/// A layer with one computes its own product plus `(xA)B`, and Burn's optimizers train `A` and `B`
/// as any parameters. A call that fails leaves the module as it was.
///
/// ```
/// use burn::prelude::*;
/// use burn_quant::{AdapterConfig, Adapters, Format, QLinearConfig, QuantizeModule};
///
/// let mut layer = QLinearConfig::new(128, 64).init(&Device::flex());
/// layer.quantize(Format::NF4)?;
/// layer.attach_adapters(&AdapterConfig::new("", 8))?;
/// assert_eq!(layer.num_params(), 128 * 64 + 64 + 8 * (128 + 64));
/// # Ok::<(), burn_quant::Error>(())
/// ```
pub trait Adapters: Module {
    /// Gives each matching layer an adapter that changes nothing yet, and freezes every parameter
    /// but those of adapters. It returns the layers' paths.
    ///
    /// # Errors
    ///
    /// If the rank is zero or too large for the memory, the pattern matches no such layer, or one
    /// has an adapter already.
    fn attach_adapters(&mut self, config: &AdapterConfig) -> Result<Vec<String>>;

    /// Writes the adapters alone to a folder, as PEFT's `adapter_model.safetensors` and
    /// `adapter_config.json`.
    ///
    /// # Errors
    ///
    /// If there are none, one is not finite, or the files cannot be written.
    fn save_adapters(&self, folder: impl AsRef<Path>) -> Result<()>;

    /// Attaches the adapters of a PEFT folder, in place of any that their layers have, and freezes
    /// as [`Adapters::attach_adapters`] does.
    ///
    /// # Errors
    ///
    /// If the files cannot be read, use more than plain LoRA, contradict each other, or hold a
    /// tensor that fits no layer.
    fn load_adapters(&mut self, folder: impl AsRef<Path>) -> Result<()>;

    /// Adds each adapter to its weight, and removes it.
    ///
    /// # Errors
    ///
    /// If a weight is to be requantized and cannot be.
    fn merge_adapters(&mut self, merge: Merge) -> Result<()>;
}

fn takes_adapter(weight: &Weight) -> bool {
    let is_convolution = !weight.window().is_empty() && !weight.is_depthwise();
    (weight.role.is_linear() || is_convolution) && weight.obstacle().is_none()
}

/// `sides` is the sum of the layers' inputs and outputs.
fn check_memory(rank: usize, sides: usize) -> Result<()> {
    let needed = (rank as u64).saturating_mul((sides * size_of::<f32>()) as u64);
    match host_available().unwrap_or(isize::MAX as u64) {
        available if needed > available => Err(Error::InvalidData(format!(
            "adapters of rank {rank} need {needed} bytes, and there is room for {available}"
        ))),
        _ => Ok(()),
    }
}

/// Freezes a module, except its adapters. `new` may give a layer one.
fn attach<M: Module>(
    module: &M,
    mut new: impl FnMut(&str, &mut Weight) -> Result<Option<Adapter>>,
) -> Result<M> {
    edit_weights(&module.clone().no_grad(), |path, weight| {
        let adapter = new(path, weight)?.or(weight.adapter.take());
        if adapter.is_some() {
            weight.check_plain()?;
        }
        weight.adapter =
            adapter.map(|adapter| adapter.map_factors(|factor| factor.set_require_grad(true)));
        Ok(())
    })
}

impl<M: Module> Adapters for M {
    fn attach_adapters(&mut self, config: &AdapterConfig) -> Result<Vec<String>> {
        let AdapterConfig { rank, alpha, .. } = *config;
        if rank == 0 || !alpha.is_finite() {
            return Err(Error::InvalidData(format!(
                "an adapter cannot have rank {rank} and alpha {alpha}"
            )));
        }
        let weights = self.weights();
        let linear = weights
            .iter()
            .filter(|(_, weight)| takes_adapter(weight))
            .map(|(path, _)| path.as_str());
        let (pattern, mut paths) = (Pattern::matching(&config.pattern, linear)?, Vec::new());
        let chosen =
            weights.iter().filter(|(path, weight)| takes_adapter(weight) && pattern.matches(path));
        check_memory(rank, chosen.map(|(_, weight)| weight.dims().iter().sum::<usize>()).sum())?;
        *self = attach(self, |path, weight| {
            if !takes_adapter(weight) || !pattern.matches(path) {
                return Ok(None);
            }
            if weight.adapter.is_some() {
                return Err(Error::InvalidData("it has an adapter already".to_owned()));
            }
            paths.push(path.to_owned());
            let ([outputs, inputs], device) = (weight.dims(), weight.device());
            let bound = (inputs.max(1) as f64).powf(-0.5);
            let a = Initializer::Uniform { min: -bound, max: bound }.init([rank, inputs], &device);
            Ok(Some(Adapter {
                factors: [a, Initializer::Zeros.init([outputs, rank], &device)],
                alpha,
            }))
        })?;
        Ok(paths)
    }

    fn save_adapters(&self, folder: impl AsRef<Path>) -> Result<()> {
        peft::save(&self.weights(), folder.as_ref())
    }

    fn load_adapters(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let mut saved = peft::Saved::open(folder.as_ref())?;
        let loaded = attach(self, |path, weight| saved.take(path, weight))?;
        saved.finish()?;
        *self = loaded;
        Ok(())
    }

    fn merge_adapters(&mut self, merge: Merge) -> Result<()> {
        *self = edit_weights(self, |_, weight| {
            if weight.adapter.is_some() {
                weight.finish_training()?;
                match weight.format().filter(|_| merge == Merge::Requantize) {
                    Some(format) => {
                        weight.set_packed(weight.role.quantize(weight.merged(), format)?)
                    }
                    None => weight.set_float(weight.merged()),
                }
                weight.adapter = None;
            }
            Ok(())
        })?;
        Ok(())
    }
}
