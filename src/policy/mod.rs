//! Quantizes and loads whole modules.

mod load;
mod report;

use burn::module::Module;
use burn::store::{ApplyResult, ModuleStore};

use crate::nn::walk::edit_weights;
use crate::{Compute, Error, Format, Result};

pub use report::{LayerReport, Report};

/// Calls that act on every [`QLinear`](crate::QLinear) and [`QEmbedding`](crate::QEmbedding) in a
/// module. Every Burn module has them.
///
/// A call that fails leaves the module as it was.
pub trait QuantizeModule: Module {
    /// Packs every such layer in `format`. Norms, biases and all other parameters stay float.
    ///
    /// A layer that is in `format` already is left alone, and one in another format is decoded and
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
        let mut layers = Vec::new();
        let quantized = edit_weights(self, |path, weight| {
            let bytes_before = weight.size_in_bytes();
            weight.quantize(format)?;
            let bytes_after = weight.size_in_bytes();
            layers.push(LayerReport { path: path.to_owned(), format, bytes_before, bytes_after });
            Ok(())
        })?;
        if layers.is_empty() {
            return Err(Error::NoLayers);
        }
        *self = quantized;
        Ok(Report { layers })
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
