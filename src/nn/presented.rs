//! A module as a store is to see it.

use burn::module::{Module, ModuleMapper, ModuleVisitor};
use burn::tensor::Device;

use super::walk::Weights;
use super::with_stock::{Loads, map, visit};

/// A module whose stock layers show a store their packed bytes, as `QLinear` does.
#[derive(Clone, Debug)]
pub struct Presented<M>(pub M, pub Loads);

impl<M: Module> Module for Presented<M> {
    fn collect_devices(&self, devices: Vec<Device>) -> Vec<Device> {
        self.0.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self(self.0.fork(device), self.1)
    }

    fn to_device(self, device: &Device) -> Self {
        Self(self.0.to_device(device), self.1)
    }

    fn train(self) -> Self {
        Self(self.0.train(), self.1)
    }

    fn valid(&self) -> Self {
        Self(self.0.valid(), self.1.clone())
    }

    fn materialize(self) -> Self {
        Self(self.0.materialize(), self.1)
    }

    fn visit<V: ModuleVisitor>(&self, inner: &mut V) {
        let shown = self.0.weights().into_iter().filter(|(_, weight)| weight.is_stock());
        let weights = shown.map(|(path, weight)| (weight.name(&path), weight)).collect();
        visit(&self.0, inner, weights);
    }

    fn map<N: ModuleMapper>(self, mapper: &mut N) -> Self {
        Self(map(self.0, mapper, Some(&self.1)), self.1)
    }
}
