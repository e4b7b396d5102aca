//! What a weight shows Burn's mappers and visitors.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};

use super::offer::offer;
use super::weight::{Values, Weight};
use super::{burn_mappers, stored};
use crate::QTensor;

impl Weight {
    fn map_values(
        self,
        float: impl Fn(Param<Tensor<2>>) -> Param<Tensor<2>>,
        packed: impl Fn(QTensor) -> QTensor,
    ) -> Self {
        let values = match self.values {
            Values::Float(param) => Values::Float(float(param)),
            Values::Packed(id, tensor) => Values::Packed(id, packed(tensor)),
        };
        let tuning = self.tuning.map(|tuning| tuning.map_parts(&float, packed));
        Self {
            values,
            tuning,
            adapter: self.adapter.map(|adapter| adapter.map_factors(float)),
            ..self
        }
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
        self.tuning.iter().for_each(|tuning| tuning.visit_below(visitor));
        visitor.exit_module("weight", self.container());
        if let Some(adapter) = &self.adapter {
            adapter.visit(visitor);
            adapter.visit_alpha(visitor);
        }
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let weight = offer(self, "weight", mapper);
        let container = weight.container();
        mapper.enter_module("weight", container);
        let (mut weight, has_alpha) = match weight.values {
            _ if weight.awaited.is_some() => stored::map(weight, mapper),
            Values::Float(param) => {
                (Self { values: Values::Float(Module::map(param, mapper)), ..weight }.adopt(), true)
            }
            Values::Packed(..) if burn_mappers::is_applying::<M>() => {
                let adapter = burn_mappers::adapter_for(&weight, mapper).or(weight.adapter.clone());
                mapper.exit_module("weight", container);
                return Self { adapter, ..weight };
            }
            Values::Packed(..) => stored::map(weight, mapper),
        };
        #[cfg(feature = "autodiff")]
        if weight.packed().is_some() {
            weight.is_unfrozen = burn_mappers::unfreezes(&weight, mapper);
        }
        weight.tuning = weight.tuning.map(|tuning| tuning.map_below(mapper));
        mapper.exit_module("weight", container);
        let adapter = weight.adapter.map(|adapter| adapter.map(mapper));
        Self {
            adapter: adapter.map(|one| if has_alpha { one.map_alpha(mapper) } else { one }),
            ..weight
        }
    }
}
