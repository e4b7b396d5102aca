//! What this crate attaches to a parameter of one of Burn's own layers.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, Reparameterization};
use burn::tensor::{Device, Tensor};

use super::offer::{Offered, offer};
use super::tuning::{ATTACHED, Tuning};
use super::{Adapter, Role, Weight};
use crate::error::or_panic;
use crate::{Compute, QTensor};

/// No mapper can take one off, so it may be empty.
#[derive(Clone, Debug)]
pub struct Attached {
    pub adapter: Option<Adapter>,
    pub tuning: Option<Tuning>,
    role: Role,
    compute: Compute,
}

impl Attached {
    pub fn of(weight: Weight) -> Self {
        let Weight { adapter, tuning, role, compute, .. } = weight;
        Self { adapter, tuning, role, compute }
    }

    pub fn is_empty(&self) -> bool {
        self.adapter.is_none() && self.tuning.is_none()
    }

    /// The parameter without what is attached to it, and that.
    pub fn take(param: Param<Tensor<2>>) -> (Param<Tensor<2>>, Option<Self>) {
        let attached = param.reparameterization::<Self>().cloned();
        (if attached.is_some() { param.map(|base| base) } else { param }, attached)
    }

    fn map_parts(
        self,
        float: impl Fn(Param<Tensor<2>>) -> Param<Tensor<2>>,
        device: Option<&Device>,
    ) -> Self {
        let moved = |packed| device.into_iter().fold(packed, QTensor::to_device);
        let tuning = self.tuning.map(|tuning| tuning.map_parts(&float, moved));
        Self { adapter: self.adapter.map(|adapter| adapter.map_factors(float)), tuning, ..self }
    }
}

impl Weight {
    pub(super) fn attach(&mut self, attached: Option<Attached>) {
        (self.adapter, self.tuning) =
            attached.map_or((None, None), |own| (own.adapter, own.tuning));
    }
}

impl Offered for Attached {
    const MARKER: &str = "burn_quant::Attached";
}

impl Reparameterization for Attached {
    const NAME: &'static str = ATTACHED;

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        let base = match &self.tuning {
            Some(tuning) => or_panic(
                tuning.apply(base.dequantize(), self.role, self.compute),
                "a weight that is being trained",
            ),
            None => base,
        };
        let Some(adapter) = &self.adapter else { return base };
        let (base, scale) = (base.dequantize(), adapter.scale());
        let ([a, b], shape) =
            (adapter.factors.each_ref().map(|one| one.val().cast(base.dtype())), base.shape());
        let change = if self.role.is_linear() {
            a.transpose().matmul(b.transpose() * scale)
        } else {
            (b * scale).matmul(a)
        };
        base + change.reshape(shape)
    }
}

impl Module for Attached {
    fn collect_devices(&self, devices: Vec<Device>) -> Vec<Device> {
        self.adapter
            .iter()
            .fold(devices, |devices, adapter| adapter.factors.collect_devices(devices))
    }

    fn fork(self, device: &Device) -> Self {
        self.map_parts(|param| param.fork(device), Some(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.map_parts(|param| param.to_device(device), Some(device))
    }

    fn train(self) -> Self {
        self.map_parts(Module::train, None)
    }

    fn valid(&self) -> Self {
        self.clone().map_parts(|param| param.valid(), None)
    }

    fn materialize(self) -> Self {
        self
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.tuning.iter().for_each(|tuning| tuning.visit(visitor));
        if let Some(adapter) = &self.adapter {
            adapter.visit(visitor);
            adapter.visit_alpha(visitor);
        }
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let own = offer(self, "", mapper);
        let tuning = own.tuning.map(|tuning| tuning.map(mapper));
        Self {
            adapter: own.adapter.map(|adapter| adapter.map(mapper).map_alpha(mapper)),
            tuning,
            ..own
        }
    }
}
