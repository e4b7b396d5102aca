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

struct Walker<F> {
    path: Vec<String>,
    edit: F,
    result: Result<()>,
}

impl<F: FnMut(&str, &mut Weight) -> Result<()>> ModuleMapper for Walker<F> {
    fn enter_module(&mut self, name: &str, container_type: &str) {
        if container_type == MARKER && self.result.is_ok() {
            let mut weight = OFFERED.take().expect("a marker announces a weight");
            let path = self.path.join(".");
            self.result = (self.edit)(&path, &mut weight).map_err(|error| error.in_layer(&path));
            OFFERED.set(Some(weight));
        }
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
