//! Reaches the weights inside any module, as its layers [offer](super::offer) them.

use burn::module::{Module, ModuleMapper};

use super::{Weight, layer_path, map_with_stock, with_offered};
use crate::Result;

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
