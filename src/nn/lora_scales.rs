//! The scales of Burn's own adapters, which Burn neither saves nor shows to a visitor.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};

use super::adapter::LORA_SCALE;
use super::bytes::{CONTAINER, lazy_bytes};

/// Numbers by the names of parameters.
pub type ByName = HashMap<String, f64>;

/// Walks a module, and keeps the name of where it is.
struct Walk<'a, T>(Vec<String>, &'a mut T);

macro_rules! follows {
    () => {
        fn enter_module(&mut self, name: &str, _: &str) {
            self.0.push(name.to_owned());
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.pop();
        }
    };
}

/// The parameter that has the adapter, if `name` is one of an adapter's factors.
fn owner(name: &str) -> Option<&str> {
    name.strip_suffix(".lora.a").or_else(|| name.strip_suffix(".lora.b"))
}

/// Lists each parameter with an adapter, and reads those that it has listed before.
impl ModuleVisitor for Walk<'_, ByName> {
    follows!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let name = self.0.join(".");
        if let Some(scale) = self.1.get_mut(&name) {
            *scale = param.val().into_scalar();
        } else if let Some(owner) = owner(&name) {
            self.1.insert(owner.to_owned(), f64::NAN);
        }
    }
}

/// Makes each listed parameter a zero, and its factors ones.
impl ModuleMapper for Walk<'_, ByName> {
    follows!();

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let name = self.0.join(".");
        if !self.1.contains_key(owner(&name).unwrap_or(&name)) {
            return param;
        }
        let value = f64::from(u8::from(owner(&name).is_some()));
        Param::initialized(param.id, Tensor::full([1; D], value, (&Device::flex(), DType::F64)))
    }
}

/// Each adapter's, which is what it adds to a zero if its factors are ones.
pub fn lora_scales(module: &impl Module) -> ByName {
    let mut scales = ByName::new();
    module.visit(&mut Walk(Vec::new(), &mut scales));
    if !scales.is_empty() {
        let merged = module.clone().map(&mut Walk(Vec::new(), &mut scales)).materialize();
        merged.visit(&mut Walk(Vec::new(), &mut scales));
    }
    scales
}

pub(super) fn visit_scale(id: ParamId, scale: f64, visitor: &mut impl ModuleVisitor) {
    // Its parameter's header has the complement.
    let (id, bytes) = (ParamId::from(!id.val() ^ 1), scale.to_le_bytes());
    visitor.enter_module(LORA_SCALE, CONTAINER);
    visitor.visit_int(&lazy_bytes(id, bytes.len(), move || bytes.to_vec()));
    visitor.exit_module(LORA_SCALE, CONTAINER);
}

struct Ratios(ByName);

impl ModuleMapper for Walk<'_, Ratios> {
    follows!();

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(&ratio) = self.1.0.get(&self.0.join(".")) else { return param };
        param.map(|old| (old.clone() * ratio).detach().set_require_grad(old.is_require_grad()))
    }
}

/// Multiplies some parameters. No mapper reaches an adapter's scale, so a factor has to make up for it.
pub fn rescaled<M: Module>(module: M, ratios: ByName) -> M {
    if ratios.is_empty() { module } else { module.map(&mut Walk(Vec::new(), &mut Ratios(ratios))) }
}
