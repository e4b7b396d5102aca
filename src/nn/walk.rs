//! Reaches this crate's layers inside any module.
//!
//! Burn shows a mapper parameters and never whole layers, and a packed weight is no parameter. So
//! each layer puts its weight in a thread-local slot and announces it by entering a marker module.
//! Other mappers see an empty module.

use std::cell::Cell;

use burn::module::{Module, ModuleMapper};

use super::Weight;
use crate::Result;

const MARKER: &str = "burn_quant::Weight";

thread_local! {
    static OFFERED: Cell<Option<Weight>> = const { Cell::new(None) };
}

pub(super) fn offer(weight: Weight, mapper: &mut impl ModuleMapper) -> Weight {
    let outer = OFFERED.replace(Some(weight));
    mapper.enter_module("weight", MARKER);
    mapper.exit_module("weight", MARKER);
    OFFERED.replace(outer).expect("the walker puts the weight back")
}

/// Lets `edit` at the weight, if a mapper that enters a module of this type has met one.
pub fn with_offered(container_type: &str, edit: impl FnOnce(&mut Weight)) {
    if container_type == MARKER {
        let mut weight = OFFERED.take().expect("a marker announces a weight");
        edit(&mut weight);
        OFFERED.set(Some(weight));
    }
}

struct Walker<F> {
    path: Vec<String>,
    edit: F,
    result: Result<()>,
}

impl<F: FnMut(&str, &mut Weight) -> Result<()>> ModuleMapper for Walker<F> {
    fn enter_module(&mut self, name: &str, container_type: &str) {
        with_offered(container_type, |weight| {
            if self.result.is_ok() {
                let path = self.path.join(".");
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
    let edited = module.clone().map(&mut walker);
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
