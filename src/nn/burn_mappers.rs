//! Burn's `apply_lora` and `unfreeze` on a packed `QLinear`, which has no parameter for them to find.

use std::any::TypeId;
use std::sync::LazyLock;

use burn::module::{Lora, Module, ModuleMapper, ModuleVisitor, Param, QLora, Quantizer};
use burn::tensor::quantization::{Calibration, QuantScheme};
use burn::tensor::{Device, Tensor};

use super::{Adapter, Weight};

/// Whether `M` is the mapper behind `apply_lora` or `apply_qlora`. Burn keeps their types private,
/// so each is run once on a module that notes what maps it.
pub fn is_applying<M>() -> bool {
    static MAPPERS: LazyLock<[TypeId; 2]> = LazyLock::new(|| {
        let quantizer = Quantizer::new(Calibration::MinMax, QuantScheme::default());
        let (lora, qlora) = (Lora::new(1, 1.0), QLora::new(Lora::new(1, 1.0), quantizer));
        [Witness(None).apply_lora(lora), Witness(None).apply_qlora(qlora)]
            .map(|Witness(mapper)| mapper.expect("Burn attaches adapters by mapping a module"))
    });
    MAPPERS.contains(&typeid::of::<M>())
}

/// Whether the weight requires a gradient after this mapper, which may be one of Burn's that freeze and unfreeze.
#[cfg(feature = "autodiff")]
pub fn unfreezes<M: ModuleMapper>(weight: &Weight, mapper: &mut M) -> bool {
    static MAPPERS: LazyLock<[Option<TypeId>; 6]> = LazyLock::new(|| {
        let (new, all) = (|| Witness(None), burn::module::ParamGroup::all);
        [
            new().set_require_grad(true),
            new().set_require_grad_group(all(), true),
            new().freeze(),
            new().freeze_group(all()),
            new().unfreeze(),
            new().unfreeze_group(all()),
        ]
        .map(|Witness(mapper)| mapper)
    });
    if !MAPPERS.contains(&Some(typeid::of::<M>())) {
        return weight.is_unfrozen;
    }
    let stand_in = Param::initialized(weight.id(), Tensor::<2>::zeros([1, 1], &Device::flex()));
    mapper.map_float(stand_in.set_require_grad(weight.is_unfrozen)).train().is_require_grad()
}

/// A module that holds nothing but the type of the last mapper that it met.
#[derive(Clone, Debug)]
struct Witness(Option<TypeId>);

impl Module for Witness {
    fn map<M: ModuleMapper>(self, _: &mut M) -> Self {
        Self(Some(typeid::of::<M>()))
    }

    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    fn collect_devices(&self, devices: Vec<Device>) -> Vec<Device> {
        devices
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn to_device(self, _: &Device) -> Self {
        self
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }
}

/// Shows the mapper a stand-in, and makes this crate's adapter of any that it attaches.
///
/// # Panics
///
/// If it attaches one to a table, or beside another.
pub fn adapter_for(weight: &Weight, mapper: &mut impl ModuleMapper) -> Option<Adapter> {
    let [outputs, inputs] = weight.dims();
    let stand_in = Tensor::<2>::zeros([1, 1], &weight.device()).expand([inputs, outputs]);
    let param = mapper.map_float(Param::initialized(weight.id(), stand_in));
    let lora = param.adapter()?;
    assert!(
        weight.role.is_linear() && weight.adapter.is_none(),
        "apply_lora: a packed QEmbedding takes no adapter, and a QLinear only one; leave the layer \
        out of the parameter group, or call burn_quant::Adapters::attach_adapters"
    );
    let factors =
        [&lora.a, &lora.b].map(|factor| Param::from_tensor(factor.val().transpose().detach()));
    Some(Adapter { alpha: lora.scale * lora.a.lazy_shape()[1] as f64, factors })
}
