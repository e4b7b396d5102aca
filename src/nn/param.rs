//! A parameter of one of Burn's own layers as a [`Weight`], and back.

use burn::module::Param;
use burn::tensor::{DType, Device, Tensor};
use burn_std::quantization::quantized_data_len;

use super::stock::{Obstacle, Stock};
use super::weight::{Values, Weight, lazy_dtype};
use super::{Role, mappers};
use crate::QTensor;
use crate::device::group_of;

/// The role that the parameter `name` has in a module of this type, if it is one of Burn's layers.
fn role_in<const D: usize>(container: &str, name: &str, param: &Param<Tensor<D>>) -> Option<Role> {
    Some(match (container.strip_prefix("Struct:").filter(|_| name == "weight")?, D) {
        ("Linear", 2) if mappers::stores_transposed(param) => Role::ColLinear,
        ("Linear", 2) => Role::RowLinear,
        ("Embedding", 2) => Role::Embedding,
        ("Conv1d", 3) | ("Conv2d" | "DeformConv2d", 4) | ("Conv3d", 5) => {
            Role::Filters(param.lazy_shape()[2..].iter().product())
        }
        ("ConvTranspose1d", 3) | ("ConvTranspose2d", 4) | ("ConvTranspose3d", 5) => Role::Columns,
        _ => return None,
    })
}

impl Weight {
    /// The weight that a parameter is, unless it is a vector or empty. A lazy one stays so.
    pub(super) fn of_param<const D: usize>(
        container: &str,
        name: &str,
        param: &Param<Tensor<D>>,
        reparameterized: bool,
    ) -> Option<Self> {
        let mut shape = param.lazy_shape().to_vec();
        if shape.contains(&0) {
            return None;
        }
        let known = role_in(container, name, param);
        if known.is_none() && shape.iter().filter(|&&len| len > 1).count() < 2 {
            return None;
        }
        let (device, mut role) = (param.lazy_device(), known.unwrap_or(Role::Columns));
        if role == Role::ColLinear && !param.is_initialized() {
            shape.reverse();
        }
        let obstacle = match known {
            None if D > 2 => Some(Obstacle::Shape),
            _ => group_of(&device).is_none().then_some(Obstacle::Device),
        };

        let is_open = obstacle.is_none() && param.is_initialized();
        let parts = is_open.then(|| QTensor::behind(&**param)).flatten();
        let noted = || obstacle.is_none().then(|| mappers::noted_compute(param)).flatten();
        let compute = parts.as_ref().map(|parts| parts.compute).or_else(noted).unwrap_or_default();
        if known.is_none()
            && parts
                .as_ref()
                .is_some_and(|parts| !parts.transposed && parts.matrix.transpose().is_err())
        {
            role = Role::Rows;
        }
        let values = match parts.and_then(|parts| parts.turned(role.turns_schemes())) {
            Some(packed) => Values::Packed(param.id, packed),
            None => Values::Float(as_matrix(param, &shape, role)),
        };

        let (dtype, quantized) = match lazy_dtype(param) {
            DType::QFloat(scheme) => {
                let bytes = quantized_data_len(&scheme, &param.lazy_shape());
                (device.settings().float_dtype.into(), Some((scheme, bytes)))
            }
            dtype => (dtype, None),
        };
        let stock = Some(Stock {
            obstacle,
            is_named_weight: name == "weight",
            bare: known.is_none(),
            is_made: param.is_initialized(),
            reparameterized,
            dtype,
            quantized,
            changed: false,
            requires_grad: None,
            compute,
            shape,
        });
        Some(Self {
            values,
            role,
            compute,
            full_precision: false,
            adapter: None,
            tuning: None,
            is_unfrozen: false,
            watcher: None,
            stock,
            awaited: None,
        })
    }

    /// The parameter that the weight was made from, with all that has been done to the weight.
    pub(super) fn update<const D: usize>(
        &mut self,
        mut param: Param<Tensor<D>>,
    ) -> Param<Tensor<D>> {
        let Some(stock) = self.stock.clone() else { return param };
        let new_compute = self.compute != stock.compute && stock.obstacle.is_none();
        let dims: [usize; D] = stock.shape[..].try_into().expect("it was made from this parameter");
        if let Some(packed) = self.packed().filter(|_| stock.changed || new_compute) {
            let values =
                packed.as_float(self.role.turns_schemes(), dims, stock.dtype.into(), self.compute);
            param = mappers::initialized(param).map(|_| values).set_require_grad(false);
        } else if stock.changed {
            let values = self.to_float();
            let values = if self.role.turns_schemes() { values.transpose() } else { values };
            let replace = |old: Tensor<D>| {
                values.reshape(dims).detach().set_require_grad(old.is_require_grad())
            };
            param = mappers::initialized(param).map(replace);
        }
        param = stock.requires_grad.into_iter().fold(param, Param::set_require_grad);
        if let Some(packed) = self.packed().filter(|_| self.watcher.is_some()) {
            param = self.watched_param(param, packed);
        }
        self.stock =
            Some(Stock { changed: false, requires_grad: None, compute: self.compute, ..stock });
        if new_compute { mappers::with_noted_compute(param, self.compute) } else { param }
    }
}

/// The parameter as the matrix that a layer of this role stores, made only if it is read.
fn as_matrix<const D: usize>(
    param: &Param<Tensor<D>>,
    shape: &[usize],
    role: Role,
) -> Param<Tensor<2>> {
    let (own, dims) = (param.clone(), Role::Rows.matrix(shape));
    let values = move |_: &Device, _| {
        let values = own.val().dequantize().reshape(dims);
        if role == Role::ColLinear { values.transpose() } else { values }
    };
    let stored = if role == Role::ColLinear { [dims[1], dims[0]] } else { dims };
    Param::uninitialized(param.id, values, param.lazy_device(), false, stored.into())
}
