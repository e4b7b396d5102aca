//! A layer's weight, float or packed.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor, module::linear};

use super::{Adapter, stored, walk};
use crate::format::Layout;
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

impl Role {
    /// Whether `format` speaks of the weight as `[inputs, outputs]`: a scheme in a linear layer
    /// means what it means for Burn's `Linear`.
    pub fn turns(self, format: Format) -> bool {
        matches!(format, Format::Scheme(_)) && self != Self::Embedding
    }

    /// Packs values that have a row for each output, and gives them so.
    pub fn quantize(self, values: Tensor<2>, format: Format) -> Result<QTensor> {
        match self.turns(format) {
            true => QTensor::quantize(values.transpose(), format)?.transpose(),
            false => QTensor::quantize(values, format),
        }
    }

    /// The layout that [`Role::quantize`] gives, up to the order of its axes.
    pub fn layout(self, format: Format, [outputs, inputs]: [usize; 2]) -> Result<Layout> {
        Layout::new(format, &if self.turns(format) { [inputs, outputs] } else { [outputs, inputs] })
    }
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
    pub role: Role,
    pub compute: Compute,
    /// Whether the model asks policies to leave it float.
    pub full_precision: bool,
    pub adapter: Option<Adapter>,
}

impl Weight {
    pub(super) fn new(values: Values, role: Role) -> Self {
        Self { values, role, compute: Compute::default(), full_precision: false, adapter: None }
            .adopt()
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
            Values::Float(param) => {
                // Asking a lazy parameter for its type would make its values.
                let dtype = if param.is_initialized() {
                    param.dtype()
                } else {
                    self.device().settings().float_dtype.into()
                };
                self.dims().iter().product::<usize>() * dtype.size()
            }
            Values::Packed(_, packed) => packed.size_in_bytes(),
        }
    }

    /// Turns a packed weight from a row for each output to the way that its format is meant, or back.
    fn turned(&self, packed: &QTensor) -> QTensor {
        packed
            .transpose()
            .ok()
            .filter(|_| self.role.turns(packed.format()))
            .unwrap_or_else(|| packed.clone())
    }

    /// The packed weight as it is saved and as its format describes it.
    pub fn stored(&self) -> Option<QTensor> {
        self.packed().map(|packed| self.turned(packed))
    }

    pub fn stored_dims(&self, format: Format) -> [usize; 2] {
        let [outputs, inputs] = self.dims();
        if self.role.turns(format) { [inputs, outputs] } else { [outputs, inputs] }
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

    /// Takes values with a row for each output.
    pub fn set_packed(&mut self, packed: QTensor) {
        self.values = Values::Packed(self.id(), packed);
    }

    /// Takes values with a row for each output.
    pub fn set_float(&mut self, values: Tensor<2>) {
        let values = if self.role == Role::RowLinear { values.transpose() } else { values };
        self.values = Values::Float(match self.values.clone() {
            Values::Float(param) => param.transform_for_load(values, self.id()),
            Values::Packed(id, _) => Param::initialized(id, values),
        });
    }

    /// Takes the memory of a weight of the same shape.
    pub fn share(&mut self, other: &Self) {
        self.compute = other.compute;
        match other.packed() {
            Some(packed) => self.set_packed(packed.clone()),
            None => self.set_float(other.to_float().detach()),
        }
    }

    /// The values with the adapter's added.
    pub fn merged(&self) -> Tensor<2> {
        let values = self.to_float().detach();
        self.adapter.iter().fold(values, |values, adapter| {
            let dtype = values.dtype();
            values + adapter.delta().cast(dtype)
        })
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
        if self.adapter.is_some() {
            return Param::initialized(self.id(), self.merged().transpose());
        }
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
        float: impl Fn(Param<Tensor<2>>) -> Param<Tensor<2>>,
        packed: impl FnOnce(QTensor) -> QTensor,
    ) -> Self {
        let values = match self.values {
            Values::Float(param) => Values::Float(float(param)),
            Values::Packed(id, tensor) => Values::Packed(id, packed(tensor)),
        };
        Self { values, adapter: self.adapter.map(|adapter| adapter.map_factors(float)), ..self }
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
        let [outputs, inputs] = self.dims();
        outputs * inputs
            + self.adapter.as_ref().map_or(0, |adapter| adapter.rank() * (outputs + inputs))
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.enter_module("weight", self.container());
        match &self.values {
            Values::Float(param) => param.visit(visitor),
            Values::Packed(..) => stored::visit(self, visitor),
        }
        visitor.exit_module("weight", self.container());
        if let Some(adapter) = &self.adapter {
            adapter.visit(visitor);
        }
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
        Self { adapter: weight.adapter.map(|adapter| adapter.map(mapper)), ..weight }
    }
}
