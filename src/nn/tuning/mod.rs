//! A weight that computes as a packed one while it is trained.

mod gains;
mod modules;
mod rounding;
mod weight;

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::tensor::Tensor;

use super::Role;
use crate::{Compute, QTensor, Result};
use gains::Gains;
pub use gains::NAMES as GAINS;
#[cfg(feature = "autodiff")]
pub use modules::{share_codes, with_codes_made};
pub use modules::{with_frozen_matrices, with_trained_scales};
use rounding::Rounding;

/// The module below a weight's parameter that holds what this crate has attached to it.
pub const ATTACHED: &str = "burn_quant";
const CONTAINER: &str = "Struct:Tuning";

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // A layer holds at most one.
pub enum Tuning {
    /// The weight holds floats, to which gradients pass straight through its codes.
    Floats(Rounding),
    /// The weight holds the codes, with the scales that they started from.
    Scales(Gains),
}

impl Tuning {
    pub fn map_parts(
        self,
        float: impl FnMut(Param<Tensor<2>>) -> Param<Tensor<2>>,
        packed: impl FnOnce(QTensor) -> QTensor,
    ) -> Self {
        match self {
            Self::Floats(rounding) => Self::Floats(rounding.renewed(packed)),
            Self::Scales(gains) => Self::Scales(gains.map_params(float)),
        }
    }

    pub fn visit(&self, visitor: &mut impl ModuleVisitor) {
        match self {
            Self::Floats(rounding) => rounding.visit(visitor),
            Self::Scales(gains) => gains.visit(visitor),
        }
    }

    pub fn map(self, mapper: &mut impl ModuleMapper) -> Self {
        match self {
            Self::Floats(rounding) => Self::Floats(rounding.map(mapper)),
            Self::Scales(gains) => Self::Scales(gains.map(mapper)),
        }
    }

    /// As [`Tuning::visit`] from the weight's parameter, under the names that Burn gives it in a stock layer.
    pub fn visit_below(&self, visitor: &mut impl ModuleVisitor) {
        visitor.enter_module(ATTACHED, CONTAINER);
        self.visit(visitor);
        visitor.exit_module(ATTACHED, CONTAINER);
    }

    /// The same for [`Tuning::map`].
    pub fn map_below(self, mapper: &mut impl ModuleMapper) -> Self {
        mapper.enter_module(ATTACHED, CONTAINER);
        let mapped = self.map(mapper);
        mapper.exit_module(ATTACHED, CONTAINER);
        mapped
    }

    /// What a stock layer computes with, given its parameter's own values.
    pub fn apply<const D: usize>(
        &self,
        base: Tensor<D>,
        role: Role,
        compute: Compute,
    ) -> Result<Tensor<D>> {
        let (dims, turned, dtype) = (base.dims(), role.turns_schemes(), base.dtype());
        let (matrix, turn) =
            (Role::Rows.matrix(&dims), |own: Tensor<2>| if turned { own.transpose() } else { own });
        let gains = match self {
            Self::Floats(rounding) => {
                let codes = rounding
                    .codes(role, || turn(base.clone().without_autodiff().reshape(matrix)))?;
                return Ok(codes.in_place_of(base, turned, compute));
            }
            Self::Scales(gains) => gains,
        };
        let logs =
            || turn(gains.of_weights(None, matrix[usize::from(!turned)])).reshape(dims).cast(dtype);
        // Burn's own moves decode the weight.
        let Some(packed) = QTensor::behind(&base).and_then(|parts| parts.turned(turned)) else {
            return Ok(base * logs().exp());
        };
        let packed = gains.applied(&packed)?;
        let values = packed.as_float(turned, dims, dtype.into(), compute);
        Ok(if gains.are_under_autodiff() {
            packed.in_place_of(values * logs(), turned, compute)
        } else {
            values
        })
    }
}
