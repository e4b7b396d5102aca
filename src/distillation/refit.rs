//! Lets a layer make up for what the quantized layers before it have lost.

use core::fmt;

use burn::tensor::{Device, Tensor, TensorData};
use burn_quant_kernels::calibration::{Guide, Regression};

use crate::nn::Role;
use crate::policy::quantize_guided;
use crate::tensor::{check_last_axis, floats};
use crate::{Error, Format, QTensor, Result, Statistics};

/// Fits a linear layer to the inputs that it gets in a quantized model, so that it makes up for the layers before it.
///
/// Go through a model in order, and give each layer its new weight before you run it for the next. It needs no
/// gradient, and some thirty samples for each of a layer's inputs.
///
/// ```
/// use burn::prelude::*;
/// use burn::tensor::Distribution;
/// use burn_quant::{Calibration, Error, Format, QLinear, QLinearConfig, QuantizeModule, Refit};
///
/// let device = Device::flex();
/// let sample = || Tensor::<2>::random([256, 32], Distribution::Normal(0.0, 1.0), &device);
/// let float = [(32, 64), (64, 8)].map(|(a, b)| QLinearConfig::new(a, b).with_bias(false).init(&device));
/// let statistics = Calibration::new().collect(&float, [sample()], |model, x| {
///     model[1].try_forward(model[0].forward(x)).map(drop)
/// })?;
/// let mut model = float.clone();
/// model.quantize(Format::TRELLIS3)?;
///
/// let mut refit = Refit::new(64, 8)?;
/// for x in (0..16).map(|_| sample()) {
///     let (wanted, given) = (float[1].forward(float[0].forward(x.clone())), model[0].forward(x));
///     refit.add(given.clone(), wanted - float[1].forward(given))?;
/// }
/// let weight = float[1].float_weight().transpose() + refit.correction(&device)?;
/// model[1] = QLinear::from_packed(refit.quantize(weight, Format::TRELLIS3, &statistics, "1")?, None)?;
/// # Ok::<(), Error>(())
/// ```
pub struct Refit(Regression);

impl Refit {
    /// For a layer with so many inputs and outputs.
    ///
    /// # Errors
    ///
    /// If either is zero.
    pub fn new(inputs: usize, outputs: usize) -> Result<Self> {
        if inputs == 0 || outputs == 0 {
            return Err(Error::invalid_shape(vec![outputs, inputs], "has nothing to fit"));
        }
        Regression::new(inputs, outputs).map(Self)
    }

    /// Adds a batch: the layer's inputs in the quantized model, and what its float weight's outputs for those fall short by.
    ///
    /// The second batch is held out, and so are a few later ones.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, or a value is not finite.
    pub fn add(&mut self, inputs: Tensor<2>, misses: Tensor<2>) -> Result<()> {
        let [outputs, len] = self.0.dims();
        check_last_axis("input", &inputs.dims(), len)?;
        if misses.dims() != [inputs.dims()[0], outputs] {
            return Err(Error::invalid_shape(
                misses.dims().to_vec(),
                "is not that of the layer's outputs",
            ));
        }
        self.0.add(&floats(inputs), &floats(misses))
    }

    /// What to add to the weight, with a row for each output. It is zero unless it helps on the batches that were held out.
    ///
    /// # Errors
    ///
    /// If the sums cannot be read.
    pub fn correction(&self, device: &Device) -> Result<Tensor<2>> {
        Ok(Tensor::from_data(TensorData::new(self.0.solve()?, self.0.dims()), device))
    }

    /// Packs a weight under the statistics of the layer at `path`, and under the inputs that were added.
    ///
    /// # Errors
    ///
    /// As [`QTensor::quantize`], or if the statistics are of a layer of another shape.
    pub fn quantize(
        &self,
        weight: Tensor<2>,
        format: Format,
        statistics: &Statistics,
        path: &str,
    ) -> Result<QTensor> {
        let (role, dims) = (Role::Rows, weight.dims());
        check_last_axis("weight", &dims, self.0.dims()[1])?;
        let Some(own) = statistics.get(path).filter(|_| Guide::helps(format)) else {
            return role.quantize(weight, format);
        };
        let (weight, scale) = crate::nn::without_tensor_scale(weight, format);
        let packed = own
            .check_dims(dims)
            .and_then(|()| Guide::with_regression(own, &self.0))
            .and_then(|guide| quantize_guided(weight, format, role, &guide));
        packed.map_err(|error| error.in_layer(path))?.0.with_scale(scale)
    }
}

impl fmt::Debug for Refit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refit").field("dims", &self.0.dims()).finish_non_exhaustive()
    }
}
