//! Saves and loads a burn-store checkpoint whose layers may be packed.

use core::fmt::Display;
use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleVisitor, Param};
use burn::store::{ApplyResult, ModuleSnapshot, ModuleStore};
use burn::tensor::{DType, Tensor};

use crate::nn::join;
use crate::nn::walk::edit_weights;
use crate::nn::{
    ALPHA, AS_ROWS, Awaited, FACTORS, HEADER, Header, LORA_SCALE, Loads, Presented, Role,
    clone_apart, lora_scales, refuse_dropped, rescaled,
};
use crate::{Error, Result};

fn unreadable(cause: impl Display) -> Error {
    Error::Checkpoint(cause.to_string())
}

pub fn save(module: &impl Module, store: &mut impl ModuleStore) -> Result<()> {
    let (module, mut check) = (Presented(module.clone(), Loads::new()), FiniteCheck::default());
    module.visit(&mut check);
    if let Some(name) = check.first_bad {
        return Err(Error::Save(format!("{name:?} holds a NaN or an infinity")));
    }
    module.save_into(store).map_err(|cause| Error::Save(cause.to_string()))
}

/// Packed weights are finite from the start, and float parameters need not be.
#[derive(Default)]
struct FiniteCheck {
    path: Vec<String>,
    first_bad: Option<String>,
}

impl ModuleVisitor for FiniteCheck {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let has_floats =
            !matches!(param.dtype(), DType::QFloat(_)) && param.shape().num_elements() > 0;
        if has_floats && !Tensor::clone(param).is_finite().all().into_scalar::<bool>() {
            self.first_bad.get_or_insert_with(|| self.path.join("."));
        }
    }
}

/// A copy of `module` with the store's tensors.
pub fn load<M: Module>(module: &M, store: &mut impl ModuleStore) -> Result<(M, ApplyResult)> {
    let tensors = store.get_all_tensors().map_err(unreadable)?;
    let (mut alphas, mut awaited, mut blocks) = (HashMap::new(), Loads::new(), HashMap::new());
    // This pass only looks, so its copy of the module is dropped.
    edit_weights(module, |path, weight| {
        if let Some(alpha) = tensors.get(&join(path, ALPHA)).filter(|_| weight.adapter.is_some()) {
            alphas.insert(join(path, ALPHA), alpha.to_data().map_err(unreadable)?);
        }
        let name = weight.name(path);
        let [header, as_rows] =
            [name.clone(), join(&name, AS_ROWS)].map(|name| tensors.get(&join(&name, HEADER)));
        if let Some(header) = header.or(as_rows.filter(|_| weight.is_bare())) {
            if weight.obstacle().is_some() {
                return Err(unreadable(
                    "its weight is stored packed, which a stock layer can only be \
                     on burn_quant::device()",
                ));
            }
            if weight.is_bare() {
                weight.set_role(if as_rows.is_some() { Role::Rows } else { Role::Columns });
            }
            let header = Header::parse(&header.to_data().map_err(unreadable)?, weight)?;
            blocks.insert(name.clone(), join(&name, &weight.blocks_name(header.format)));
            awaited.insert(name, Awaited { header, role: weight.role });
        } else if tensors.contains_key(&name) && weight.packed().is_some() {
            return Err(unreadable(
                "its weight is stored as Burn's own layer stores it, so load it before quantizing",
            ));
        }
        Ok(())
    })?;

    let mut ratios = HashMap::new();
    for (name, own) in lora_scales(module) {
        let Some(saved) = tensors.get(&join(&name, LORA_SCALE)) else { continue };
        let bytes = saved.to_data().map_err(unreadable)?.as_bytes().try_into().ok();
        let ratio =
            bytes.map(f64::from_le_bytes).map(|saved| if saved == own { 1.0 } else { saved / own });
        let unfit = || {
            unreadable(format!("its {LORA_SCALE} is damaged, or the module's is zero"))
                .in_tensor(&name)
        };
        ratios.insert(
            join(&name, LORA_SCALE),
            ratio.filter(|ratio| ratio.is_finite()).ok_or_else(unfit)?,
        );
    }

    let mut module = Presented(clone_apart(module), awaited);
    let mut result = module.load_from(store).map_err(unreadable)?;
    result.unused.retain(|name| !alphas.contains_key(name) && !ratios.contains_key(name));
    let applied: HashSet<_> = result.applied.iter().collect();
    refuse_dropped(&result.unused)?;
    // A store may be set to let missing and filtered tensors pass.
    let module = edit_weights(&module.0, |path, weight| {
        let has_factors = applied.contains(&join(path, &format!("{}.weight", FACTORS[1])));
        if let (Some(adapter), Some(alpha), true) =
            (&mut weight.adapter, alphas.get(&join(path, ALPHA)), has_factors)
        {
            adapter.set_alpha(alpha)?;
        }
        match blocks.get(&weight.name(path)).is_some_and(|name| !applied.contains(name)) {
            true => {
                Err(unreadable(format!("its weight was not loaded; missing: {:?}", result.missing)))
            }
            false => Ok(()),
        }
    })?;
    let of_factor = |(name, ratio): (String, f64)| (name.replace(LORA_SCALE, "lora.b"), ratio);
    let ratios = ratios.into_iter().map(of_factor);
    let ratios = ratios.filter(|(factor, ratio)| *ratio != 1.0 && applied.contains(factor));
    Ok((rescaled(module, ratios.collect()), result))
}
