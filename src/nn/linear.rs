use burn::config::Config;
use burn::module::{Content, Initializer, Param, ParamId};
use burn::nn::{Linear, LinearLayout};
use burn::tensor::{Device, Tensor};
use burn_quant_kernels::cpu::{AnyIsa, Multiplier};
use burn_quant_kernels::format::Product;

use super::attached::Attached;
use super::weight::{Values, Weight};
use super::{Role, layer_module, mappers};
use crate::error::or_panic;
use crate::tensor::check_last_axis;
use crate::{Compute, Format, QTensor};

/// The settings of a [`QLinear`], which are those of Burn's `LinearConfig`.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct QLinearConfig {
    /// The number of inputs.
    pub d_input: usize,
    /// The number of outputs.
    pub d_output: usize,
    /// Whether to add a bias.
    #[config(default = true)]
    pub bias: bool,
    /// How the float parameters start.
    #[config(
        default = "Initializer::KaimingUniform { gain: 1.0 / 3f64.sqrt(), fan_out_only: false }"
    )]
    pub initializer: Initializer,
    /// How float checkpoints store the weight.
    #[config(default = "LinearLayout::Row")]
    pub layout: LinearLayout,
}

impl QLinearConfig {
    /// A float layer, whose parameters take no memory until they are used or loaded.
    pub fn init(&self, device: &Device) -> QLinear {
        let (inputs, outputs) = (self.d_input, self.d_output);
        let (shape, role) = match self.layout {
            LinearLayout::Row => ([inputs, outputs], Role::RowLinear),
            LinearLayout::Col => ([outputs, inputs], Role::ColLinear),
        };
        let weight = self.initializer.init_with(shape, Some(inputs), Some(outputs), device);
        let bias = || self.initializer.init_with([outputs], Some(inputs), Some(outputs), device);
        QLinear { weight: Weight::new(Values::Float(weight), role), bias: self.bias.then(bias) }
    }
}

/// A linear layer that stands in for Burn's `Linear`, and can hold its weight packed.
///
/// It starts as float, where it trains, saves and loads as `Linear` does.
/// [`QuantizeModule::quantize`](crate::QuantizeModule::quantize) packs it.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_quant::{Format, QLinearConfig, QuantizeModule};
///
/// let device = Device::flex();
/// let mut layer = QLinearConfig::new(256, 64).init(&device);
/// layer.quantize(Format::Q4_K)?;
/// assert_eq!(layer.forward(Tensor::<2>::ones([3, 256], &device)).dims(), [3, 64]);
/// # Ok::<(), burn_quant::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct QLinear {
    pub(crate) weight: Weight,
    /// Added to the product. It always stays float.
    pub bias: Option<Param<Tensor<1>>>,
}

layer_module!(QLinear { weight, bias });

impl QLinear {
    /// A layer around a weight of shape `[d_output, d_input]`, whose memory it shares.
    ///
    /// # Errors
    ///
    /// If the bias does not have one value for each output.
    pub fn from_packed(weight: QTensor, bias: Option<Tensor<1>>) -> crate::Result<Self> {
        if let Some(bias) = &bias {
            check_last_axis("bias", &bias.dims(), weight.dims()[0])?;
        }
        let weight = Weight::new(Values::Packed(ParamId::new(), weight), Role::RowLinear);
        Ok(Self { weight, bias: bias.map(Param::from_tensor) })
    }

    /// Turns `[.., d_input]` into `[.., d_output]`, in the input's float type.
    ///
    /// # Panics
    ///
    /// Where [`QLinear::try_forward`] returns an error.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        or_panic(self.try_forward(input), "QLinear::forward")
    }

    /// As [`QLinear::forward`].
    ///
    /// # Errors
    ///
    /// If the input's last axis is not `d_input`.
    pub fn try_forward<const D: usize>(&self, input: Tensor<D>) -> crate::Result<Tensor<D>> {
        let product = self.weight.linear(input.clone())?;
        Ok(self.finish(&input, product))
    }

    /// Adds the adapter's product and the bias to the weight's product.
    pub(crate) fn finish<const D: usize>(
        &self,
        input: &Tensor<D>,
        mut output: Tensor<D>,
    ) -> Tensor<D> {
        let dtype = output.dtype();
        if let Some(adapter) = &self.weight.adapter {
            output = output + adapter.forward(input.clone());
        }
        match &self.bias {
            Some(bias) => output + bias.val().dequantize().cast(dtype).unsqueeze(),
            None => output,
        }
    }

    /// The packed weight and its mode, unless it is empty, watched or in training.
    pub(crate) fn plain_weight(&self) -> Option<(&QTensor, Compute)> {
        let is_plain = self.weight.tuning.is_none() && self.weight.watcher.is_none();
        let packed =
            self.weight.packed().filter(|packed| is_plain && !packed.dims().contains(&0))?;
        Some((packed, self.weight.compute))
    }

    /// The CPU's integer kernel for a product of `rows` rows, if there is one and such a weight is on `device`.
    pub(crate) fn multiplier(&self, device: &Device, rows: usize) -> Option<Multiplier<'_>> {
        let (packed, compute) = self.plain_weight()?;
        packed.on_host(device)?.multiplier(AnyIsa::selected(), Product::forward(compute), rows)
    }

    pub(crate) fn is_a_bare_product(&self) -> bool {
        self.bias.is_none() && self.weight.adapter.is_none()
    }

    /// The weight as floats of shape `[d_input, d_output]`, as `Linear` holds it, without any adapter.
    pub fn float_weight(&self) -> Tensor<2> {
        self.weight.to_float().transpose()
    }

    /// The weight, of shape `[d_output, d_input]`, once it is packed.
    pub fn packed(&self) -> Option<&QTensor> {
        self.weight.in_use()
    }

    /// The format of the weight, once it is packed. A scheme describes it as `[d_input, d_output]`,
    /// as it does for `Linear`.
    pub fn format(&self) -> Option<Format> {
        self.weight.format().or(self.weight.trained_format())
    }

    /// Sets how the packed weight is multiplied. The default is [`Compute::Int8`].
    #[must_use]
    pub fn with_compute(mut self, compute: Compute) -> Self {
        self.weight.compute = compute;
        self
    }

    /// Marks the layer as one that a [`Policy`](crate::Policy) leaves float, unless a rule names it.
    #[must_use]
    pub fn with_full_precision(mut self) -> Self {
        self.weight.full_precision = true;
        self
    }

    fn describe(&self, content: Content) -> Content {
        let [d_output, d_input] = self.weight.dims();
        content
            .add("d_input", &d_input)
            .add("d_output", &d_output)
            .add("bias", &self.bias.is_some())
    }
}

/// A weight that Burn has quantized, or that [`device`](crate::device) holds packed, is packed as it is.
impl From<Linear> for QLinear {
    fn from(Linear { weight: param, bias }: Linear) -> Self {
        let (param, attached) = Attached::take(param);
        let noted = mappers::noted_compute(&param);
        let mut weight = match mappers::stores_transposed(&param) {
            true => Weight::new(Values::Float(mappers::as_stored(param)), Role::ColLinear),
            false => Weight::new(Values::Float(param), Role::RowLinear),
        };
        weight.compute = noted.unwrap_or(weight.compute);
        weight.attach(attached);
        Self { weight, bias }
    }
}

/// A weight in a scheme stays quantized, code for code. One in another format stays packed on
/// [`device`](crate::device) and is decoded elsewhere. One with an adapter is merged with it.
impl From<QLinear> for Linear {
    fn from(layer: QLinear) -> Self {
        Self { weight: layer.weight.to_param(), bias: layer.bias }
    }
}
