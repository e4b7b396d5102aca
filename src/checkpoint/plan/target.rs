//! What an output is, and how it is made.

use burn::tensor::{DType, TensorData};
use burn_quant_kernels::calibration::Errors;

use super::Route;
use crate::checkpoint::file::Entry;
use crate::nn::Role;
use crate::{Format, QTensor};

/// What an output is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Dense(DType),
    /// With a row for each output. The role says how a scheme is meant.
    Packed(Format, Role),
}

#[allow(clippy::large_enum_variant)] // There is one for each tensor.
pub enum Made {
    Dense(TensorData),
    /// With its errors, if it was encoded.
    Packed(QTensor, Option<Errors>),
}

/// How an output is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// The source's packed bytes move.
    Keep,
    /// Each chunk is encoded as it comes.
    Encode,
    /// The values are gathered in this type. A packed output is encoded from all of them.
    Gather(DType),
}

impl Method {
    /// Statistics and a scale for the whole tensor each need all rows before the first is encoded.
    pub fn of(entry: &Entry, route: &Route, target: Target, calibrated: bool) -> Self {
        match target {
            Target::Dense(dtype) => Self::Gather(dtype),
            Target::Packed(format, role)
                if Self::kept_format(entry, route) == Some(format) && role != Role::Columns =>
            {
                Self::Keep
            }
            Target::Packed(format, role)
                if format.row_block().is_some()
                    && !calibrated
                    && !format.wants_tensor_scale()
                    && route.keeps_rows()
                    && has_own_rows(role, &route.shape()) =>
            {
                Self::Encode
            }
            Target::Packed(..) => {
                Self::Gather(route.dtype().or(entry.dtype()).unwrap_or(DType::F32))
            }
        }
    }

    /// The format in which the result can have the source's codes and scales.
    pub fn kept_format(entry: &Entry, route: &Route) -> Option<Format> {
        let format = entry
            .stored
            .format()
            .filter(|_| route.dtype().is_none() && route.scale(entry).is_some())?;
        match format {
            _ if format.row_block().is_some() => route.keeps_rows().then_some(format),
            _ if route.moves_nothing() => Some(format),
            _ if format.is_rotated() => route.keeps_rows().then_some(format.for_other_rows()),
            // Double quantization ties all scales together, so a part has them in f32.
            Format::Absmax(own)
                if own.block().is_none_or(|len| entry.matrix()[1].is_multiple_of(len)) =>
            {
                route.run_of_rows().map(|_| own.with_f32_scales().into())
            }
            _ => None,
        }
    }
}

/// The outputs and inputs of an output of this shape. Those of layers have a row for each output already.
pub fn matrix(role: Role, shape: &[usize]) -> [usize; 2] {
    match role {
        Role::Filters(_) | Role::Rows | Role::Columns => role.matrix(shape),
        _ => [shape[..shape.len() - 1].iter().product(), shape[shape.len() - 1]],
    }
}

/// Whether the rows of the packed matrix are the output's last axis.
pub fn has_own_rows(role: Role, shape: &[usize]) -> bool {
    role != Role::Columns && shape.last() == Some(&matrix(role, shape)[1])
}
