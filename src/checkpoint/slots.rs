//! The places in a module that a load can fill.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{Bool, Device, Int, Tensor};

use super::sink::Made;
use crate::Compute;
use crate::nn::Role;
use crate::nn::walk::{join, with_offered};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// That of a `QLinear` or `QEmbedding`, whose slot has a row for each output.
    Weight {
        role: Role,
        marked: bool,
    },
    /// That of Burn's `Linear`, which PyTorch and GGUF store transposed.
    Linear,
    Float,
    Int,
    Bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub name: String,
    /// What PyTorch calls a norm's `gamma` or `beta`.
    pub alias: Option<String>,
    pub kind: Kind,
    pub shape: Vec<usize>,
    pub device: Device,
}

/// A value for a slot, and for a weight how to multiply it.
pub type Filling = (Made, Option<Compute>);

#[derive(Default)]
struct Walker {
    path: Vec<String>,
    container: String,
    /// The last weight. The parameters below it are its own.
    weight: Option<String>,
    slots: Vec<Slot>,
    fillings: HashMap<String, Filling>,
}

pub fn slots(module: &impl Module) -> Vec<Slot> {
    let mut walker = Walker::default();
    module.clone().map(&mut walker);
    walker.slots
}

pub fn fill<M: Module>(module: &M, fillings: HashMap<String, Filling>) -> M {
    module.clone().map(&mut Walker { fillings, ..Walker::default() })
}

impl Walker {
    /// Notes a parameter, and gives its data if there is any.
    fn meet(
        &mut self,
        kind: Kind,
        shape: &[usize],
        device: &Device,
    ) -> Option<burn::tensor::TensorData> {
        let name = self.path.join(".");
        if self
            .weight
            .as_ref()
            .is_some_and(|weight| name == *weight || name.starts_with(&format!("{weight}.")))
        {
            return None;
        }
        let (own, parent) = self
            .path
            .split_last()
            .map_or(("", String::new()), |(own, parent)| (own.as_str(), parent.join(".")));
        let alias = match own {
            "gamma" => Some(join(&parent, "weight")),
            "beta" => Some(join(&parent, "bias")),
            _ => None,
        };
        let kind =
            if own == "weight" && self.container == "Struct:Linear" { Kind::Linear } else { kind };
        let filling = self.fillings.remove(&name);
        self.slots.push(Slot { name, alias, kind, shape: shape.to_vec(), device: device.clone() });
        match filling? {
            (Made::Dense(data), _) => Some(data),
            (Made::Packed(..), _) => unreachable!("only weights are packed"),
        }
    }
}

macro_rules! fill_param {
    ($method:ident, $kind:ident, $tensor:ty) => {
        fn $method<const D: usize>(&mut self, param: Param<$tensor>) -> Param<$tensor> {
            let (device, id) = (param.lazy_device(), param.id);
            let Some(data) = self.meet(Kind::$kind, &param.lazy_shape(), &device) else {
                return param;
            };
            let tensor = match data.dtype() {
                dtype if device.supports_dtype(dtype) => Tensor::from_data(data, (&device, dtype)),
                _ => Tensor::from_data(data, &device),
            };
            param.transform_for_load(tensor, id)
        }
    };
}

impl ModuleMapper for Walker {
    fn enter_module(&mut self, name: &str, container_type: &str) {
        with_offered(container_type, |weight| {
            let (name, device) = (join(&self.path.join("."), "weight"), weight.device());
            if let Some((made, compute)) = self.fillings.remove(&name) {
                weight.compute = compute.unwrap_or(weight.compute);
                match made {
                    Made::Packed(packed, _) => weight.set_packed(packed),
                    Made::Dense(data) => {
                        let dtype = Some(data.dtype())
                            .filter(|&dtype| device.supports_dtype(dtype))
                            .unwrap_or(burn::tensor::DType::F32);
                        weight.set_float(Tensor::from_data(data, (&device, dtype)));
                    }
                }
            }
            let kind = Kind::Weight { role: weight.role, marked: weight.full_precision };
            self.slots.push(Slot {
                name: name.clone(),
                alias: None,
                kind,
                shape: weight.dims().to_vec(),
                device,
            });
            self.weight = Some(name);
        });
        self.path.push(name.to_owned());
        container_type.clone_into(&mut self.container);
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }

    fill_param!(map_float, Float, Tensor<D>);
    fill_param!(map_int, Int, Tensor<D, Int>);
    fill_param!(map_bool, Bool, Tensor<D, Bool>);
}
