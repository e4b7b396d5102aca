//! Quantizes and loads whole modules.

use burn::module::Module;
use burn::store::{ApplyResult, ModuleStore};
use burn::tensor::Device;

use super::{Policy, Protection, Report, store};
use crate::nn::moved;
use crate::nn::walk::{Weights, edit_weights};
use crate::{Compute, Format, Result};

/// Calls that act on the layers of a module. Every Burn module has them.
///
/// The layers are each [`QLinear`](crate::QLinear) and [`QEmbedding`](crate::QEmbedding). On
/// [`device`](crate::device) they are also Burn's own `Linear`, `Embedding` and convolutions, and any
/// other parameter that is a matrix.
///
/// A call that fails leaves the module as it was.
pub trait QuantizeModule: Module {
    /// Packs every such layer in `format`. Norms, biases and all other parameters stay float.
    ///
    /// This is a [`Policy`] that protects only the layers marked for full precision, fixed transforms
    /// such as a mel filter bank, and convolutions whose filters have one channel. A layer that is in `format` already is left alone, and one in
    /// another format is decoded and encoded again.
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

    /// Saves the module with every packed layer as it is, for [`QuantizeModule::load_quantized`].
    ///
    /// Burn's `save_into` does the same for `QLinear` and `QEmbedding`, but decodes its own layers.
    ///
    /// ```
    /// use burn::prelude::*;
    /// use burn::store::BurnpackStore;
    /// use burn_quant::{Format, QLinearConfig, QuantizeModule};
    ///
    /// let mut stock = nn::LinearConfig::new(64, 32).init(&burn_quant::device());
    /// stock.quantize(Format::Q5_0)?;
    /// let mut store = BurnpackStore::from_bytes(None);
    /// stock.save_quantized(&mut store)?;
    ///
    /// let mut layer = QLinearConfig::new(64, 32).init(&Device::flex());
    /// layer.load_quantized(&mut store)?;
    /// assert_eq!(layer.format(), Some(Format::Q5_0));
    /// # Ok::<(), burn_quant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a parameter holds a NaN or an infinity, or the store fails.
    fn save_quantized(&self, store: &mut impl ModuleStore) -> Result<()>;

    /// Moves the module as Burn's `fork` does, keeping the codes of every layer that `device` can
    /// hold packed.
    ///
    /// `fork` and `to_device` do the same for `QLinear` and `QEmbedding`, but decode Burn's own
    /// layers.
    ///
    /// # Errors
    ///
    /// If a layer is to stay packed, and the device has no kernels or no buffer for it.
    fn move_quantized(&mut self, device: &Device) -> Result<()>;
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
        let (loaded, result) = store::load(self, store)?;
        *self = loaded;
        Ok(result)
    }

    fn save_quantized(&self, store: &mut impl ModuleStore) -> Result<()> {
        store::save(self, store)
    }

    fn move_quantized(&mut self, device: &Device) -> Result<()> {
        *self = moved(self, device)?;
        Ok(())
    }
}

/// Any Burn module, so that [`Policy::apply_all`] can take several of different types.
pub trait AnyModule: Weights {}

impl<M: Module> AnyModule for M {}
