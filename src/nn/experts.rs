use burn::config::Config;
use burn::module::{
    Content, DisplaySettings, Initializer, Module, ModuleDisplay, ModuleDisplayDefault,
    ModuleMapper, ModuleVisitor,
};
use burn::tensor::{Device, Int, Tensor};

use super::routing::Routing;
use super::{QLinear, QLinearConfig};
use crate::error::or_panic;
use crate::{Compute, Error, QTensor};

/// The settings of a [`QExperts`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct QExpertsConfig {
    /// The number of experts, which is one or more.
    pub experts: usize,
    /// The number of each one's inputs.
    pub d_input: usize,
    /// The number of each one's outputs.
    pub d_output: usize,
    /// Whether each adds a bias.
    #[config(default = false)]
    pub bias: bool,
    /// How the float parameters start.
    #[config(
        default = "Initializer::KaimingUniform { gain: 1.0 / 3f64.sqrt(), fan_out_only: false }"
    )]
    pub initializer: Initializer,
}

impl QExpertsConfig {
    /// A float layer, whose parameters take no memory until they are used or loaded.
    ///
    /// # Panics
    ///
    /// If there is no expert.
    #[track_caller]
    pub fn init(&self, device: &Device) -> QExperts {
        let one = QLinearConfig::new(self.d_input, self.d_output)
            .with_bias(self.bias)
            .with_initializer(self.initializer.clone());
        or_panic(QExperts::new((0..self.experts).map(|_| one.init(device))), "QExpertsConfig::init")
    }
}

/// The linear layers of a mixture of experts, of which each token meets those that a router chose.
///
/// As a module it is a list of [`QLinear`]: below its own path, expert 7 is the layer `7`. Policies,
/// calibration, adapters and saving go by those paths, and each expert may have a format of its own.
///
/// ```
/// use burn::prelude::*;
/// use burn_quant::{Format, QExpertsConfig, QuantizeModule};
///
/// let device = Device::flex();
/// let mut layer = QExpertsConfig::new(8, 256, 64).init(&device);
/// layer.quantize(Format::Q4_K)?;
///
/// let (tokens, chosen) = (Tensor::<2>::ones([3, 256], &device), [[0, 5], [5, 7], [2, 0]]);
/// assert_eq!(layer.forward(tokens, Tensor::from_data(chosen, &device)).dims(), [3, 2, 64]);
/// # Ok::<(), burn_quant::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct QExperts {
    /// One or more, all of one shape.
    experts: Vec<QLinear>,
}

impl QExperts {
    /// A layer of these experts, whose memory it shares.
    ///
    /// # Errors
    ///
    /// If there are none, or they differ in shape.
    pub fn new(experts: impl IntoIterator<Item = QLinear>) -> crate::Result<Self> {
        let experts = Vec::from_iter(experts);
        let mut dims = experts.iter().map(|expert| expert.weight.dims());
        let first =
            dims.next().ok_or_else(|| Error::InvalidData("there is no expert".to_owned()))?;
        match dims.find(|&dims| dims != first) {
            Some(dims) => {
                let problem = "of an expert is not that of the first";
                Err(Error::invalid_shape(dims.to_vec(), problem))
            }
            None => Ok(Self { experts }),
        }
    }

    /// A layer around a weight of shape `[experts, d_output, d_input]`, and a bias of `[experts, d_output]`.
    ///
    /// Each expert is a [slice](QTensor::slice_rows) of the weight.
    ///
    /// # Errors
    ///
    /// If there is no expert, or the bias has another shape.
    pub fn from_packed(weight: QTensor<3>, bias: Option<Tensor<2>>) -> crate::Result<Self> {
        let [experts, outputs, _] = weight.dims();
        if let Some(dims) =
            bias.as_ref().map(Tensor::dims).filter(|&dims| dims != [experts, outputs])
        {
            let problem = "of the bias does not have each expert's outputs";
            return Err(Error::invalid_shape(dims.to_vec(), problem));
        }
        let expert = |index| {
            let bias = bias.clone().map(|all| all.narrow(0, index, 1).squeeze_dim(0).detach());
            QLinear::from_packed(weight.matrix(index)?, bias)
        };
        Self::new((0..experts).map(expert).collect::<crate::Result<Vec<_>>>()?)
    }

    /// Each expert, as a layer.
    pub fn experts(&self) -> &[QLinear] {
        &self.experts
    }

    /// The experts, the outputs and the inputs.
    pub fn dims(&self) -> [usize; 3] {
        let [outputs, inputs] = self.experts[0].weight.dims();
        [self.experts.len(), outputs, inputs]
    }

    /// Multiplies each token by its experts, and gives `[tokens, choices, d_output]`.
    ///
    /// `chosen` is `[tokens, choices]`. The input is `[tokens, d_input]` if a token's experts share it, and
    /// otherwise `[tokens, choices, d_input]`. No other expert is read. On a GPU, `chosen` is read back first.
    ///
    /// # Panics
    ///
    /// Where [`QExperts::try_forward`] returns an error.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>, chosen: Tensor<2, Int>) -> Tensor<3> {
        or_panic(self.try_forward(input, chosen), "QExperts::forward")
    }

    /// As [`QExperts::forward`].
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, or `chosen` names an expert that there is not.
    pub fn try_forward<const D: usize>(
        &self,
        input: Tensor<D>,
        chosen: Tensor<2, Int>,
    ) -> crate::Result<Tensor<3>> {
        let routing = Routing::new(self.dims(), &input, &chosen)?;
        match routing.fused(&self.experts, None) {
            Some(products) => Ok(routing.with_biases(&self.experts, products)),
            None => routing.one_by_one(|expert, rows| self.experts[expert].try_forward(rows)),
        }
    }

    /// As [`QLinear::with_compute`], for every expert.
    #[must_use]
    pub fn with_compute(self, compute: Compute) -> Self {
        Self { experts: self.experts.into_iter().map(|one| one.with_compute(compute)).collect() }
    }
}

/// A derived `Module` would put a field's name in every path.
impl Module for QExperts {
    fn collect_devices(&self, devices: Vec<Device>) -> Vec<Device> {
        self.experts.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self { experts: self.experts.fork(device) }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { experts: self.experts.to_device(device) }
    }

    fn train(self) -> Self {
        Self { experts: self.experts.train() }
    }

    fn valid(&self) -> Self {
        Self { experts: self.experts.valid() }
    }

    fn materialize(self) -> Self {
        Self { experts: self.experts.materialize() }
    }

    fn num_params(&self) -> usize {
        Module::num_params(&self.experts)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.experts.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        Self { experts: self.experts.map(mapper) }
    }
}

impl ModuleDisplayDefault for QExperts {
    fn content(&self, content: Content) -> Option<Content> {
        let content = content.set_top_level_type("QExperts").add("experts", &self.experts.len());
        content.add("first", &self.experts[0]).optional()
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for QExperts {
    fn custom_settings(&self) -> Option<DisplaySettings> {
        DisplaySettings::new().with_new_line_after_attribute(false).optional()
    }
}

impl core::fmt::Display for QExperts {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str(&ModuleDisplay::format(self, Default::default()))
    }
}
