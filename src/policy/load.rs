//! Loads a burn-store checkpoint whose layers may be packed.

use core::fmt::Display;

use burn::module::Module;
use burn::store::{ApplyResult, ModuleSnapshot, ModuleStore};

use crate::nn::walk::{edit_weights, join};
use crate::nn::{AS_ROWS, HEADER, Header, Presented, Role, refuse_dropped};
use crate::{Error, QTensor, Result};

fn unreadable(cause: impl Display) -> Error {
    Error::Checkpoint(cause.to_string())
}

/// A copy of `module` with the store's tensors.
pub fn load<M: Module>(module: &M, store: &mut impl ModuleStore) -> Result<(M, ApplyResult)> {
    let tensors = store.get_all_tensors().map_err(unreadable)?;
    let module = edit_weights(module, |path, weight| {
        let name = weight.name(path);
        let [header, as_rows] =
            [name.clone(), join(&name, AS_ROWS)].map(|name| tensors.get(&join(&name, HEADER)));
        if let Some(header) = header.or(as_rows.filter(|_| weight.is_bare())) {
            if weight.obstacle().is_some() {
                return Err(unreadable(
                    "its weight is stored packed, which a stock layer can only be on burn_quant::device()",
                ));
            }
            if weight.is_bare() {
                weight.set_role(if as_rows.is_some() { Role::Rows } else { Role::Columns });
            }
            let header = Header::parse(&header.to_data().map_err(unreadable)?, weight)?;
            weight.set_stored(&QTensor::awaiting(header.dims, header.format, &weight.device())?);
        } else if tensors.contains_key(&name) && weight.packed().is_some() {
            return Err(unreadable(
                "its weight is stored as Burn's own layer stores it, so load it before quantizing",
            ));
        }
        Ok(())
    })?;

    let mut module = Presented(module);
    let result = module.load_from(store).map_err(unreadable)?;
    refuse_dropped(&result.unused)?;
    // A store may be set to let missing and filtered tensors pass.
    let module = edit_weights(&module.0, |_, weight| {
        match weight.packed().is_some_and(QTensor::is_awaiting) {
            true => {
                Err(unreadable(format!("its weight was not loaded; missing: {:?}", result.missing)))
            }
            false => Ok(()),
        }
    })?;
    Ok((module, result))
}
