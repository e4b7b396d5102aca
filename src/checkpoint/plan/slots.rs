//! The places in a module that a load can fill.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{Bool, DType, Device, Int, Tensor, TensorData};

use super::target::{Made, Target};
use crate::Compute;
use crate::nn::{Role, Weight, clone_apart, map_with_stock};
use crate::nn::{join, layer_path, with_offered};
use crate::policy::Layer;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlotKind {
    /// That of a linear layer or an embedding that can be packed. Its slot has a row for each output.
    Weight(Role),
    /// That of a `Linear` that cannot be packed, which PyTorch and GGUF store transposed.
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
    pub kind: SlotKind,
    pub shape: Vec<usize>,
    pub device: Device,
    /// The layer that it is the weight of, without its present format and size.
    pub layer: Option<Layer>,
    /// Whether that layer is only a parameter.
    pub is_bare: bool,
}

/// A value for a slot.
pub struct Filling {
    pub made: Made,
    pub target: Target,
    pub compute: Option<Compute>,
}

#[derive(Default)]
struct Walker {
    path: Vec<String>,
    /// The last weight of one of this crate's layers. The parameters below it are its own.
    weight: Option<String>,
    /// The slot of a stock weight, whose parameter comes next.
    stock: Option<Slot>,
    slots: Vec<Slot>,
    fillings: HashMap<String, Filling>,
}

pub fn slots(module: &impl Module) -> Vec<Slot> {
    let mut walker = Walker::default();
    map_with_stock(module.clone(), &mut walker);
    walker.slots
}

pub fn fill<M: Module>(module: &M, fillings: HashMap<String, Filling>) -> M {
    map_with_stock(clone_apart(module), &mut Walker { fillings, ..Walker::default() })
}

impl Walker {
    fn meet_weight(&mut self, path: &str, weight: &mut Weight) {
        let (name, device, role) = (weight.name(path), weight.device(), weight.role);
        let kind = match role {
            Role::Filters(_) | Role::Rows | Role::Columns => SlotKind::Float,
            _ if weight.obstacle().is_none() => SlotKind::Weight(role),
            Role::RowLinear => SlotKind::Linear,
            _ => SlotKind::Float,
        };
        let layer = Some(Layer {
            format: None,
            bytes: 0,
            may_be_transform: weight.is_bare(),
            ..Layer::of(path, weight)
        });
        let (shape, is_bare) = (weight.dims().to_vec(), weight.is_bare());
        let slot = Slot { name: name.clone(), alias: None, kind, shape, device, layer, is_bare };

        if let Some(filling) = self.fillings.remove(&name) {
            weight.compute = filling.compute.unwrap_or(weight.compute);
            match (filling.made, filling.target) {
                (Made::Packed(packed, _), Target::Packed(_, role)) => {
                    weight.set_role(role);
                    weight.set_packed(packed);
                }
                (Made::Dense(data), _) if !weight.is_stock() => {
                    let dtype =
                        Some(data.dtype()).filter(|&dtype| slot.device.supports_dtype(dtype));
                    weight.set_float(Tensor::from_data(
                        data,
                        (&slot.device, dtype.unwrap_or(DType::F32)),
                    ));
                }
                // The parameter itself takes it, with whatever it does on a load.
                (made, _) => drop(self.fillings.insert(name.clone(), Filling { made, ..filling })),
            }
        }
        if weight.is_stock() {
            self.stock = Some(slot);
        } else {
            self.slots.push(slot);
            self.weight = Some(name);
        }
    }

    /// Notes a parameter. Gives its data if there is any, and whether that is its transpose.
    fn meet(
        &mut self,
        kind: SlotKind,
        shape: &[usize],
        device: &Device,
    ) -> Option<(TensorData, bool)> {
        let name = self.path.join(".");
        let is_below = |weight: &String| name == *weight || name.starts_with(&format!("{weight}."));
        if self.weight.as_ref().is_some_and(is_below) {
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
        let (shape, device) = (shape.to_vec(), device.clone());
        let slot = match self.stock.take() {
            None => Slot { name, alias, kind, shape, device, layer: None, is_bare: false },
            Some(slot) => match (slot.kind, slot.layer.as_ref().map(|layer| layer.role)) {
                (SlotKind::Weight(_), _) | (_, Some(Role::ColLinear)) => slot,
                _ => Slot { alias, shape, ..slot },
            },
        };
        let (filling, transposed) =
            (self.fillings.remove(&slot.name), slot.kind == SlotKind::Weight(Role::RowLinear));
        self.slots.push(slot);
        match filling?.made {
            Made::Dense(data) => Some((data, transposed)),
            Made::Packed(..) => unreachable!("only weights are packed"),
        }
    }
}

macro_rules! fill_param {
    ($method:ident, $kind:ident, $tensor:ty) => {
        fn $method<const D: usize>(&mut self, param: Param<$tensor>) -> Param<$tensor> {
            let (device, id) = (param.lazy_device(), param.id);
            let Some((data, transposed)) = self.meet(SlotKind::$kind, &param.lazy_shape(), &device)
            else {
                return param;
            };
            let tensor: $tensor = match data.dtype() {
                dtype if device.supports_dtype(dtype) => Tensor::from_data(data, (&device, dtype)),
                _ => Tensor::from_data(data, &device),
            };
            param.transform_for_load(if transposed { tensor.transpose() } else { tensor }, id)
        }
    };
}

impl ModuleMapper for Walker {
    fn enter_module(&mut self, name: &str, container_type: &str) {
        with_offered(container_type, |weight| {
            self.meet_weight(&layer_path(&self.path, name), weight)
        });
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }

    fill_param!(map_float, Float, Tensor<D>);
    fill_param!(map_int, Int, Tensor<D, Int>);
    fill_param!(map_bool, Bool, Tensor<D, Bool>);
}
