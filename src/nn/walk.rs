//! Reaches the weights inside any module.
//!
//! Burn shows a mapper parameters and never whole layers, and a packed weight is no parameter. So
//! each layer puts its weight in a thread-local slot and announces it by entering a marker module.
//! Other mappers see an empty module. [`map_with_stock`] does the same for Burn's own layers.

use std::any::{Any, type_name};
use std::cell::Cell;

use burn::module::{Module, ModuleMapper};

use super::{Weight, map_with_stock};
use crate::Result;

thread_local! {
    static OFFERED: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) };
}

/// The type of the marker module that announces a `T`.
pub(super) fn marker<T>() -> &'static str {
    type_name::<T>()
}

pub(super) fn offer<T: 'static>(value: T, name: &str, mapper: &mut impl ModuleMapper) -> T {
    let outer = OFFERED.replace(Some(Box::new(value)));
    mapper.enter_module(name, marker::<T>());
    mapper.exit_module(name, marker::<T>());
    let value = OFFERED.replace(outer).and_then(|value| value.downcast().ok());
    *value.expect("the walker puts it back")
}

/// Lets `edit` at what is on offer, if a mapper that enters a module of this type has met a `T`.
pub fn with_offered<T: 'static>(container_type: &str, edit: impl FnOnce(&mut T)) {
    if container_type == marker::<T>() {
        let mut value = OFFERED.take().expect("a marker announces a value");
        edit(value.downcast_mut().expect("the marker names its type"));
        OFFERED.set(Some(value));
    }
}

/// The path of the layer whose weight is offered as `name` below `path`. A parameter that is not
/// called `weight` is a layer of its own.
pub fn layer_path(path: &[String], name: &str) -> String {
    join(&path.join("."), if name == "weight" { "" } else { name })
}

struct Walker<F> {
    path: Vec<String>,
    edit: F,
    result: Result<()>,
}

impl<F: FnMut(&str, &mut Weight) -> Result<()>> ModuleMapper for Walker<F> {
    fn enter_module(&mut self, name: &str, container_type: &str) {
        with_offered(container_type, |weight: &mut Weight| {
            if self.result.is_ok() {
                let path = layer_path(&self.path, name);
                self.result = (self.edit)(&path, weight).map_err(|error| error.in_layer(&path));
            }
        });
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }
}

/// A copy of `module` with every weight edited, or the first error with its layer's path.
pub fn edit_weights<M: Module>(
    module: &M,
    edit: impl FnMut(&str, &mut Weight) -> Result<()>,
) -> Result<M> {
    let mut walker = Walker { path: Vec::new(), edit, result: Ok(()) };
    let edited = map_with_stock(module.clone(), &mut walker);
    walker.result.map(|()| edited)
}

/// A module of any type, as its weights.
pub trait Weights {
    /// Each with its layer's path. They share their memory with the module.
    fn weights(&self) -> Vec<(String, Weight)>;
    /// Takes one for each layer, in the order of [`Weights::weights`].
    fn set_weights(&mut self, weights: &mut dyn Iterator<Item = Weight>);
}

impl<M: Module> Weights for M {
    fn weights(&self) -> Vec<(String, Weight)> {
        let mut weights = Vec::new();
        let walked = edit_weights(self, |path, weight| {
            weights.push((path.to_owned(), weight.clone()));
            Ok(())
        });
        walked.expect("the edit cannot fail");
        weights
    }

    fn set_weights(&mut self, weights: &mut dyn Iterator<Item = Weight>) {
        let edited = edit_weights(self, |_, weight| {
            *weight = weights.next().expect("there is one for each layer");
            Ok(())
        });
        *self = edited.expect("the edit cannot fail");
    }
}

/// `name` below `path`, either of which may be empty.
pub fn join(path: &str, name: &str) -> String {
    if path.is_empty() || name.is_empty() {
        format!("{path}{name}")
    } else {
        format!("{path}.{name}")
    }
}
