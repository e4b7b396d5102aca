//! Quantizes and loads whole modules.

use burn::module::Module;
use burn::store::{ApplyResult, ModuleStore};
use burn::tensor::Device;

use super::{Policy, Protection, Report, store};
use crate::nn::walk::{Weights, edit_weights};
use crate::nn::{moved, with_frozen_matrices, with_trained_scales};
use crate::{Compute, Error, Format, Result};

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

    /// Makes the same layers compute as if they were packed in `format`, and keeps their float weights for training.
    ///
    /// Gradients pass straight through the rounding to the floats, which any of Burn's optimizers trains.
    /// [`QuantizeModule::quantize`] with the same format then keeps exactly those codes, and drops the floats.
    ///
    /// ```
    /// use burn::optim::{AdamConfig, GradientsParams};
    /// use burn::prelude::*;
    /// use burn_quant::{Format, QuantizeModule};
    ///
    /// let device = burn_quant::device().autodiff();
    /// let mut model = nn::LinearConfig::new(64, 8).init(&device);
    /// model.quantize_trainable(Format::Q4_0)?;
    /// let gradients = model.forward(Tensor::<2>::ones([4, 64], &device)).square().mean().backward();
    /// let gradients = GradientsParams::from_grads(gradients, &model);
    /// model = AdamConfig::new().init().step(1e-3, model, gradients);
    /// model.quantize(Format::Q4_0)?;
    /// # Ok::<(), burn_quant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`QuantizeModule::quantize`], or if such a layer has Burn's LoRA.
    fn quantize_trainable(&mut self, format: Format) -> Result<Report>;

    /// Makes the scales of the packed layers trainable, and freezes the float matrices. Norms and biases stay as they are.
    ///
    /// The codes do not change, and no float copy of a weight is kept. It gives the paths of the layers
    /// whose scales it trains. [`QuantizeModule::finish_training`] ends that.
    ///
    /// # Errors
    ///
    /// If no layer has scales that can be trained.
    fn train_scales(&mut self) -> Result<Vec<String>>;

    /// Packs each layer whose floats or scales are being trained, exactly as it computes now.
    ///
    /// # Errors
    ///
    /// If training has left a value that is not finite, or too large for its format.
    fn finish_training(&mut self) -> Result<()>;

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

fn unprotected(format: Format) -> Policy {
    let off = Some(Protection::Off);
    Policy { vision: Protection::Off, heads: off, embeddings: off, ..Policy::new(format) }
}

impl<M: Module> QuantizeModule for M {
    fn quantize(&mut self, format: Format) -> Result<Report> {
        unprotected(format).apply(self)
    }

    fn quantize_trainable(&mut self, format: Format) -> Result<Report> {
        unprotected(format).apply_trainable(self)
    }

    fn train_scales(&mut self) -> Result<Vec<String>> {
        let (module, paths) = with_trained_scales(self)?;
        if paths.is_empty() {
            return Err(Error::InvalidData(
                "no layer has scales that can be trained; quantize the module first".to_owned(),
            ));
        }
        *self = with_frozen_matrices(&module);
        Ok(paths)
    }

    fn finish_training(&mut self) -> Result<()> {
        *self = edit_weights(self, |_, weight| weight.finish_training())?;
        Ok(())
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
