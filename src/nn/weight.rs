//! A layer's weight, float or packed.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor, module::linear};

use super::{stored, walk};
use crate::tensor::check_last_axis;
use crate::{Compute, Format, QTensor, Result};

/// The Burn layer whose weight this stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// `Linear`, stored `[inputs, outputs]`.
    RowLinear,
    /// `Linear` with `LinearLayout::Col`, stored `[outputs, inputs]`.
    ColLinear,
    Embedding,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // A layer holds one, and a box would only add a hop.
pub enum Values {
    /// As the Burn layer stores it.
    Float(Param<Tensor<2>>),
    /// Always a row for each output.
    Packed(ParamId, QTensor),
}

#[derive(Clone, Debug)]
pub struct Weight {
    pub(super) values: Values,
    role: Role,
    pub compute: Compute,
}

impl Weight {
    pub(super) fn new(values: Values, role: Role) -> Self {
        Self { values, role, compute: Compute::default() }.adopt()
    }

    pub fn container(&self) -> &'static str {
        match self.role {
            Role::RowLinear | Role::ColLinear => "Struct:Linear",
            Role::Embedding => "Struct:Embedding",
        }
    }

    /// The outputs and inputs. This leaves a lazy parameter uninitialized.
    pub fn dims(&self) -> [usize; 2] {
        match &self.values {
            Values::Packed(_, packed) => packed.dims(),
            Values::Float(param) => match (param.lazy_shape().dims(), self.role) {
                ([inputs, outputs], Role::RowLinear) => [outputs, inputs],
                (dims, _) => dims,
            },
        }
    }

    pub fn device(&self) -> Device {
        match &self.values {
            Values::Float(param) => param.lazy_device(),
            Values::Packed(_, packed) => packed.device(),
        }
    }

    pub fn packed(&self) -> Option<&QTensor> {
        match &self.values {
            Values::Float(_) => None,
            Values::Packed(_, packed) => Some(packed),
        }
    }

    /// The values, with a row for each output.
    pub fn to_float(&self) -> Tensor<2> {
        match &self.values {
            Values::Float(param) if self.role == Role::RowLinear => {
                param.val().dequantize().transpose()
            }
            Values::Float(param) => param.val().dequantize(),
            Values::Packed(_, packed) => packed.dequantize(),
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        match &self.values {
            Values::Float(param) => self.num_params() * param.dtype().size(),
            Values::Packed(_, packed) => packed.size_in_bytes(),
        }
    }

    /// Whether `format` speaks of this weight as `[inputs, outputs]`: a scheme in a linear layer
    /// means what it means for Burn's `Linear`.
    fn turns(&self, format: Format) -> bool {
        matches!(format, Format::Scheme(_)) && self.role != Role::Embedding
    }

    /// Turns a packed weight from a row for each output to the way that its format is meant, or back.
    fn turned(&self, packed: &QTensor) -> QTensor {
        packed
            .transpose()
            .ok()
            .filter(|_| self.turns(packed.format()))
            .unwrap_or_else(|| packed.clone())
    }

    /// The packed weight as it is saved and as its format describes it.
    pub fn stored(&self) -> Option<QTensor> {
        self.packed().map(|packed| self.turned(packed))
    }

    pub fn stored_dims(&self, format: Format) -> [usize; 2] {
        let [outputs, inputs] = self.dims();
        if self.turns(format) { [inputs, outputs] } else { [outputs, inputs] }
    }

    pub fn set_stored(&mut self, stored: &QTensor) {
        self.values = Values::Packed(self.id(), self.turned(stored));
    }

    pub fn id(&self) -> ParamId {
        let (Values::Float(Param { id, .. }) | Values::Packed(id, _)) = self.values;
        id
    }

    pub fn format(&self) -> Option<Format> {
        self.stored().map(|stored| stored.format())
    }

    pub fn quantize(&mut self, format: Format) -> Result<()> {
        if self.format() != Some(format) {
            let values =
                if self.turns(format) { self.to_float().transpose() } else { self.to_float() };
            self.set_stored(&QTensor::quantize(values, format)?);
        }
        Ok(())
    }

    /// Packs a parameter that Burn has quantized, or a checkpoint has filled with quantized data.
    fn adopt(mut self) -> Self {
        if let Values::Float(param) = &self.values
&& param.is_initialized()
&& matches!(param.dtype(), DType::QFloat(_))
&& param.adapter().is_none()
// What cannot be packed, such as a NaN scale, goes on working as Burn holds it.
&& let Ok(packed) = QTensor::from_tensor(param.val())
        {
            let by_output =
                if self.role == Role::RowLinear { self.turned(&packed) } else { packed };
            self.values = Values::Packed(param.id, by_output);
        }
        self
    }

    /// The parameter of the Burn layer: quantized if the format is a scheme, and otherwise float.
    pub fn to_param(&self) -> Param<Tensor<2>> {
        if let (Values::Float(param), Role::RowLinear | Role::Embedding) = (&self.values, self.role)
        {
            return param.clone();
        }
        let quantized = self.stored().and_then(|stored| stored.to_tensor().ok());
        let float = || {
            if self.role == Role::Embedding { self.to_float() } else { self.to_float().transpose() }
        };
        Param::initialized(self.id(), quantized.unwrap_or_else(float))
    }

    /// Turns `[.., inputs]` into `[.., outputs]`, in the input's float type.
    pub fn linear<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>> {
        if let Some(packed) = self.packed() {
            return packed.linear(input, self.compute);
        }
        let (input, weight) = (input.dequantize(), self.to_float().transpose());
        check_last_axis("input", &input.dims(), weight.dims()[0])?;
        let dtype = input.dtype();
        let common =
            if dtype == weight.dtype() || dtype == DType::F64 { dtype } else { DType::F32 };
        Ok(linear(input.cast(common), weight.cast(common), None).cast(dtype))
    }

    fn map_values(
        self,
        float: impl FnOnce(Param<Tensor<2>>) -> Param<Tensor<2>>,
        packed: impl FnOnce(QTensor) -> QTensor,
    ) -> Self {
        let values = match self.values {
            Values::Float(param) => Values::Float(float(param)),
            Values::Packed(id, tensor) => Values::Packed(id, packed(tensor)),
        };
        Self { values, ..self }
    }
}

impl Module for Weight {
    fn collect_devices(&self, mut devices: Vec<Device>) -> Vec<Device> {
        match &self.values {
            Values::Float(param) => return param.collect_devices(devices),
            Values::Packed(..) if devices.contains(&self.device()) => {}
            Values::Packed(..) => devices.push(self.device()),
        }
        devices
    }

    fn fork(self, device: &Device) -> Self {
        self.map_values(|param| param.fork(device), |packed| packed.to_device(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.map_values(|param| param.to_device(device), |packed| packed.to_device(device))
    }

    fn train(self) -> Self {
        self.map_values(Module::train, |packed| packed.map_words(Tensor::from_inner))
    }

    fn valid(&self) -> Self {
        self.clone()
            .map_values(|param| param.valid(), |packed| packed.map_words(Tensor::without_autodiff))
    }

    fn materialize(self) -> Self {
        self.map_values(Module::materialize, |packed| packed)
    }

    fn num_params(&self) -> usize {
        self.dims().iter().product()
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.enter_module("weight", self.container());
        match &self.values {
            Values::Float(param) => param.visit(visitor),
            Values::Packed(..) => stored::visit(self, visitor),
        }
        visitor.exit_module("weight", self.container());
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let weight = walk::offer(self, mapper);
        let container = weight.container();
        mapper.enter_module("weight", container);
        let weight = match weight.values {
            Values::Float(param) => {
                Self { values: Values::Float(Module::map(param, mapper)), ..weight }.adopt()
            }
            Values::Packed(..) => stored::map(weight, mapper),
        };
        mapper.exit_module("weight", container);
        weight
    }
}
