//! Shows Burn's own layers to a mapper or a store as this crate's layers show themselves.

use std::collections::HashMap;

use burn::module::{
    Flag, Module, ModuleMapper, ModuleVisitor, Param, Reparameterization, Reparameterizer,
};
use burn::tensor::{Bool, Int, Tensor};

use super::adapter;
use super::attached::Attached;
use super::lora_scales::{ByName, lora_scales, visit_scale};
use super::offer::{Offered, offer, with_offered};
use super::{ALPHA, Awaited, Weight, bytes, join, stored};

/// The type that Burn gives the module around what it has attached to a parameter.
const ATTACHMENT: &str = "Reparameterization";

/// The packed weights that a load awaits, by the names of their parameters.
pub type Loads = HashMap<String, Awaited>;

/// Maps a module, and offers each matrix among its parameters as a [`Weight`] first.
pub fn map_with_stock<M: Module>(module: M, mapper: &mut impl ModuleMapper) -> M {
    map(module, mapper, None)
}

pub(super) fn map<M: Module>(
    module: M,
    inner: &mut impl ModuleMapper,
    awaited: Option<&Loads>,
) -> M {
    // A mapper meets a parameter before what is attached to it, so that takes a pass of its own.
    let mut found = Attachments::default();
    let module = module.map(&mut found);
    let (trail, attachments) = (Trail::default(), found.by_path);
    let mut mapper = Mapper { inner, awaited, trail, attachments, next: None, emptied: false };
    let module = module.map(&mut mapper);
    // That is the only way to take empty attachments off, and it would merge any others.
    let only_empty =
        mapper.attachments.values().all(|one| one.as_ref().is_some_and(Attached::is_empty));
    if mapper.emptied && only_empty { module.materialize() } else { module }
}

/// Where a walk is.
#[derive(Default)]
struct Trail {
    /// The name and the container of each module entered.
    modules: Vec<(String, String)>,
    /// The depth of the weight of one of this crate's layers, which announces itself.
    own_weight: Option<usize>,
}

impl Trail {
    fn enter(&mut self, name: &str, container: &str) {
        self.modules.push((name.to_owned(), container.to_owned()));
    }

    fn exit(&mut self) {
        let (_, container) = self.modules.pop().expect("a module was entered");
        if container == Weight::MARKER {
            self.own_weight = Some(self.modules.len());
        } else if self.own_weight == Some(self.modules.len()) {
            self.own_weight = None;
        }
    }

    fn path(&self) -> String {
        Vec::from_iter(self.modules.iter().map(|(name, _)| name.as_str())).join(".")
    }

    /// The last name and container.
    fn field(&self) -> (&str, &str) {
        self.modules.last().map_or(("", ""), |(name, container)| (name, container))
    }

    fn may_be_stock(&self) -> bool {
        let is_adapter =
            |(_, container): &(_, String)| [ATTACHMENT, adapter::CONTAINER].contains(&&**container);
        self.own_weight.is_none() && !self.modules.iter().any(is_adapter)
    }

    /// Whether it is in what is attached to a stock layer, which is shown with the weight instead.
    fn is_hidden(&self) -> bool {
        let is_attached = |(name, container): &(String, String)| {
            container == ATTACHMENT && name == Attached::NAME
        };
        self.own_weight.is_none() && self.modules.iter().any(is_attached)
    }
}

/// What is attached to each parameter: something of this crate's, or `None` for anything else.
#[derive(Default)]
struct Attachments {
    trail: Trail,
    by_path: HashMap<String, Option<Attached>>,
    last: String,
}

impl ModuleMapper for Attachments {
    fn enter_module(&mut self, name: &str, container: &str) {
        if container == ATTACHMENT {
            self.last = self.trail.path();
            self.by_path.insert(self.last.clone(), None);
        }
        with_offered(container, |attached: &mut Attached| {
            self.by_path.insert(self.last.clone(), Some(attached.clone()));
        });
        self.trail.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.trail.exit();
    }
}

struct Attach(Option<Attached>);

impl Reparameterizer for Attach {
    type Reparam = Attached;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Attached>) {
        (param, self.0.take())
    }
}

/// Runs `$body` with the walk one level up, beside the parameter that it is at.
macro_rules! beside {
    ($walk:ident, $body:expr) => {{
        let field = $walk.trail.modules.last();
        field.inspect(|(name, container)| $walk.inner.exit_module(name, container));
        let result = $body;
        field.inspect(|(name, container)| $walk.inner.enter_module(name, container));
        result
    }};
}

/// Follows the walk, and passes on what is not hidden.
macro_rules! follow {
    (enter $walk:ident, $name:ident, $container:ident) => {{
        $walk.trail.enter($name, $container);
        if !$walk.trail.is_hidden() {
            $walk.inner.enter_module($name, $container);
        }
    }};
    (exit $walk:ident, $name:ident, $container:ident) => {{
        if !$walk.trail.is_hidden() {
            $walk.inner.exit_module($name, $container);
        }
        $walk.trail.exit();
    }};
}

struct Mapper<'a, M> {
    inner: &'a mut M,
    /// With these, packed weights are shown as their stored bytes, and not as floats.
    awaited: Option<&'a Loads>,
    trail: Trail,
    attachments: HashMap<String, Option<Attached>>,
    /// What is to take the place of the attachment that comes next.
    next: Option<Attached>,
    emptied: bool,
}

impl<M: ModuleMapper> ModuleMapper for Mapper<'_, M> {
    fn enter_module(&mut self, name: &str, container: &str) {
        with_offered(container, |attached: &mut Attached| {
            self.next.take().into_iter().for_each(|next| *attached = next);
        });
        if let Some(awaited) = self.awaited {
            with_offered(container, |weight: &mut Weight| {
                weight.await_load(awaited.get(&join(&self.trail.path(), name)));
            });
        }
        follow!(enter self, name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        follow!(exit self, name, container);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.trail.is_hidden() {
            return param;
        }
        let (name, container) = self.trail.field();
        let attachment = self.attachments.get_mut(&self.trail.path());
        let is_foreign = matches!(attachment, Some(None));
        let weight = self
            .trail
            .may_be_stock()
            .then(|| Weight::of_param(container, name, &param, is_foreign));
        let Some(mut weight) = weight.flatten() else { return self.inner.map_float(param) };
        weight.attach(attachment.as_deref().cloned().flatten());

        let mut weight = beside!(self, offer(weight, name, self.inner));
        weight.await_load(self.awaited.and_then(|awaited| awaited.get(&self.trail.path())));
        let is_packed = weight.packed().is_some() || weight.awaited.is_some();
        let param = if self.awaited.is_some() && is_packed {
            weight = stored::map(weight, self.inner).0;
            weight.update(param)
        } else {
            self.inner.map_float(weight.update(param))
        };
        weight.tuning = weight.tuning.map(|tuning| tuning.map_below(self.inner));
        weight.adapter = beside!(self, weight.adapter.map(|adapter| adapter.map(self.inner)));
        let own = Attached::of(weight);
        match attachment {
            Some(Some(attached)) => {
                self.emptied |= !attached.is_empty() && own.is_empty();
                (*attached, self.next) = (own.clone(), Some(own));
                param
            }
            None if !own.is_empty() => {
                self.attachments.insert(self.trail.path(), Some(own.clone()));
                param.apply_reparameterization(Attach(Some(own)))
            }
            _ => param,
        }
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        // A load takes alphas from the store itself, since older files lack them.
        let is_hidden = self.trail.is_hidden() || self.trail.field() == (ALPHA, bytes::CONTAINER);
        if is_hidden { param } else { self.inner.map_int(param) }
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.inner.map_bool(param)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.inner.map_flag(flag)
    }
}

struct Visitor<'a, V> {
    inner: &'a mut V,
    trail: Trail,
    /// The stock ones, by the names of their parameters.
    weights: HashMap<String, Weight>,
    scales: ByName,
}

impl<V: ModuleVisitor> ModuleVisitor for Visitor<'_, V> {
    fn enter_module(&mut self, name: &str, container: &str) {
        follow!(enter self, name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        follow!(exit self, name, container);
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let weight = self.weights.get(&self.trail.path());
        match weight.filter(|weight| weight.packed().is_some()) {
            Some(weight) => stored::visit(weight, self.inner),
            None if self.trail.is_hidden() => {}
            None => self.inner.visit_float(param),
        }
        weight
            .iter()
            .flat_map(|weight| &weight.tuning)
            .for_each(|tuning| tuning.visit_below(self.inner));
        if let Some(Weight { adapter: Some(adapter), .. }) = weight {
            beside!(self, adapter.visit(self.inner));
            beside!(self, adapter.visit_alpha(self.inner));
        }
        if let Some(&scale) = self.scales.get(&self.trail.path()) {
            visit_scale(param.id, scale, self.inner);
        }
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        if !self.trail.is_hidden() {
            self.inner.visit_int(param);
        }
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.inner.visit_bool(param);
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.inner.visit_flag(flag);
    }
}

/// Shows a visitor the packed bytes of these `weights`, which go by the names of their parameters.
pub(super) fn visit(
    module: &impl Module,
    inner: &mut impl ModuleVisitor,
    weights: HashMap<String, Weight>,
) {
    module.visit(&mut Visitor {
        inner,
        trail: Trail::default(),
        weights,
        scales: lora_scales(module),
    });
}
