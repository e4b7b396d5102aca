//! Quantizes and loads whole modules.

use burn::module::Module;
use burn::store::{ApplyResult, ModuleStore};

use super::{Policy, Protection, Report, load};
use crate::nn::walk::{Weights, edit_weights};
use crate::{Compute, Format, Result};

/// Calls that act on every [`QLinear`](crate::QLinear) and [`QEmbedding`](crate::QEmbedding) in a
/// module. Every Burn module has them.
///
/// A call that fails leaves the module as it was.
pub trait QuantizeModule: Module {
    /// Packs every such layer in `format`. Norms, biases and all other parameters stay float.
    ///
    /// This is a [`Policy`] that protects only the layers marked for full precision. A layer that is
    /// in `format` already is left alone, and one in another format is decoded and
    /// encoded again.
    ///
    /// # Errors
    ///
    /// If a weight is NaN, infinite or too large for the format, or the module has no such layer.
    fn quantize(&mut self, format: Format) -> Result<Report>;

    /// Sets how every such layer multiplies once it is packed.
    fn set_compute(&mut self, compute: Compute);

    /// Loads a checkpoint that was saved after quantizing, packing each layer as it was saved.
    ///
    /// The module can be fresh from its config: the float weights are never made.
    ///
    /// ```
    /// use burn::store::{BurnpackStore, ModuleSnapshot};
    /// use burn::tensor::Device;
    /// use burn_quant::{Format, QLinearConfig, QuantizeModule};
    ///
    /// let config = QLinearConfig::new(64, 32);
    /// let mut layer = config.init(&Device::flex());
    /// layer.quantize(Format::IQ4_NL)?;
    /// let mut store = BurnpackStore::from_bytes(None);
    /// layer.save_into(&mut store)?;
    ///
    /// let mut loaded = config.init(&Device::flex());
    /// loaded.load_quantized(&mut store)?;
    /// assert_eq!(loaded.format(), Some(Format::IQ4_NL));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the store fails, or a packed weight is damaged, incomplete or of another shape.
    fn load_quantized(&mut self, store: &mut impl ModuleStore) -> Result<ApplyResult>;
}

impl<M: Module> QuantizeModule for M {
    fn quantize(&mut self, format: Format) -> Result<Report> {
        let off = Some(Protection::Off);
        Policy { vision: Protection::Off, heads: off, embeddings: off, ..Policy::new(format) }
            .apply(self)
    }

    fn set_compute(&mut self, compute: Compute) {
        let edited = edit_weights(self, |_, weight| {
            weight.compute = compute;
            Ok(())
        });
        *self = edited.expect("the edit cannot fail");
    }

    fn load_quantized(&mut self, store: &mut impl ModuleStore) -> Result<ApplyResult> {
        let (loaded, result) = load::load(self, store)?;
        *self = loaded;
        Ok(result)
    }
}

/// Any Burn module, so that [`Policy::apply_all`] can take several of different types.
pub trait AnyModule: Weights {}

impl<M: Module> AnyModule for M {}
