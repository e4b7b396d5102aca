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
        Self { values, role, compute: Compute::default() }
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

    pub fn set_packed(&mut self, packed: QTensor) {
        let (Values::Float(Param { id, .. }) | Values::Packed(id, _)) = self.values;
        self.values = Values::Packed(id, packed);
    }

    pub fn quantize(&mut self, format: Format) -> Result<()> {
        if self.packed().is_none_or(|packed| packed.format() != format) {
            self.set_packed(QTensor::quantize(self.to_float(), format)?);
        }
        Ok(())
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
            Values::Packed(id, packed) => stored::visit(*id, packed, visitor),
        }
        visitor.exit_module("weight", self.container());
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let weight = walk::offer(self, mapper);
        let container = weight.container();
        mapper.enter_module("weight", container);
        let values = match weight.values {
            Values::Float(param) => Values::Float(Module::map(param, mapper)),
            Values::Packed(id, packed) => Values::Packed(id, stored::map(id, packed, mapper)),
        };
        mapper.exit_module("weight", container);
        Self { values, ..weight }
    }
}
