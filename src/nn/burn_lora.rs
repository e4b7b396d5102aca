//! Burn's `apply_lora` on a packed `QLinear`, which has no parameter for it to find.

use std::any::type_name;

use burn::module::{Lora, ModuleMapper, Param, QLora};
use burn::tensor::Tensor;

use super::{Adapter, Weight};

/// Whether `M` is the mapper behind `apply_lora` or `apply_qlora`, whose type Burn keeps private.
pub fn is_applying<M>() -> bool {
    let argument = type_name::<M>().strip_suffix('>').and_then(|name| name.split_once('<'));
    argument.is_some_and(|(_, name)| [type_name::<Lora>(), type_name::<QLora>()].contains(&name))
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
