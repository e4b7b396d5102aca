//! Stops an optimizer that would turn a packed weight into floats.
//!
//! Burn tells a backend neither that a tensor requires a gradient nor that an optimizer is at work. So the
//! ops of a step pass on what their inputs were made from, until a gradient is taken from a packed weight.

use std::sync::Arc;

use burn::backend::ops::{ConvOptions, ConvTransposeOptions, FloatTensorOps, ModuleOps};
use burn::backend::{FloatDType, Scalar, Shape, TensorMetadata};

use super::{elementwise, products, views};
use crate::device::UNFROZEN;
use crate::device::engine::{Lazy, member};
use crate::device::float::{Factored, Float, Origin};

fn origin(tensor: &Float) -> Option<Origin> {
    match tensor {
        Float::Dense(_) => None,
        Float::Marked(_, origin) => Some(*origin),
        Float::Packed(_) => Some(Origin::PackedWeight),
        Float::Factored(factored) => factored.origin,
    }
}

fn marked(tensor: impl Into<Float>, origin: Option<Origin>) -> Float {
    match (tensor.into(), origin) {
        (Float::Dense(tensor), Some(origin)) => Float::Marked(tensor, origin),
        (Float::Factored(factored), Some(_)) => {
            Float::Factored(Arc::new(Factored { origin, ..Arc::unwrap_or_clone(factored) }))
        }
        (tensor, _) => tensor,
    }
}

fn gradient_among(origins: &[Option<Origin>]) -> Option<Origin> {
    let is_gradient = |origin: &Origin| matches!(origin, Origin::WeightGradient | Origin::Step);
    origins.iter().flatten().any(is_gradient).then_some(Origin::WeightGradient)
}

pub fn float_sub(lhs: Float, rhs: Float) -> Float {
    let origins = [&lhs, &rhs].map(origin);
    assert!(
        origins != [Origin::PackedWeight, Origin::Step].map(Some) || lhs.shape() != rhs.shape(),
        "{UNFROZEN}"
    );
    marked(elementwise::float_sub(lhs, rhs), gradient_among(&origins[..1]))
}

pub fn float_mul_scalar(tensor: Float, number: Scalar) -> Float {
    let origin = match origin(&tensor) {
        // Weight decay scales the weight first.
        own @ Some(Origin::PackedWeight) => own,
        other => gradient_among(&[other]).and(Some(Origin::Step)),
    };
    marked(elementwise::float_mul_scalar(tensor, number), origin)
}

pub fn float_swap_dims(tensor: Float, a: usize, b: usize) -> Float {
    let origin = gradient_among(&[origin(&tensor)]).or(Some(Origin::Transposed));
    marked(views::float_swap_dims(tensor, a, b), origin)
}

pub fn float_matmul(lhs: Float, rhs: Float) -> Float {
    let origin =
        origin(&lhs).filter(|&own| own == Origin::Transposed).and(Some(Origin::WeightGradient));
    marked(products::float_matmul(lhs, rhs), origin)
}

/// Ops whose result is a gradient if one of the tensors before the semicolon is.
macro_rules! passing {
    ($($name:ident($($tensor:ident),*; $($other:ident: $type:ty),*) => $result:expr,)*) => {$(
        pub fn $name($($tensor: Float,)* $($other: $type),*) -> Float {
            let origin = gradient_among(&[$(origin(&$tensor)),*]);
            marked($result, origin)
        }
    )*};
}

passing! {
    float_add(lhs, rhs;) => elementwise::float_add(lhs, rhs),
    float_mul(lhs, rhs;) => elementwise::float_mul(lhs, rhs),
    float_div(lhs, rhs;) => elementwise::float_div(lhs, rhs),
    float_div_scalar(tensor; number: Scalar) => elementwise::float_div_scalar(tensor, number),
    float_clamp(tensor; low: Scalar, high: Scalar) => elementwise::float_clamp(tensor, low, high),
    float_mask_fill(tensor; mask: Lazy, number: Scalar) => elementwise::float_mask_fill(tensor, mask, number),
    float_cast(tensor; dtype: FloatDType) => elementwise::float_cast(tensor, dtype),
    float_sign(tensor;) => member!(Serial float_sign(tensor)),
    float_reshape(tensor; shape: Shape) => views::float_reshape(tensor, shape),
    float_sum_dim(tensor; axis: usize) => member!(float_sum_dim(tensor, axis)),
}

pub fn linear_weight_backward(input: Float, gradient: Float) -> Float {
    marked(products::linear_weight_backward(input, gradient), Some(Origin::WeightGradient))
}

pub fn embedding_backward(table: Float, gradient: Float, indices: Lazy) -> Float {
    marked(
        member!(Rayon embedding_backward(table, gradient, indices)),
        Some(Origin::WeightGradient),
    )
}

macro_rules! filter_gradients {
    ($($name:ident($options:ty),)*) => {$(
        pub fn $name(input: Float, weight: Float, gradient: Float, options: $options) -> Float {
            marked(member!(Rayon $name(input, weight, gradient, options)), Some(Origin::WeightGradient))
        }
    )*};
}

filter_gradients! {
    conv1d_weight_backward(ConvOptions<1>),
    conv2d_weight_backward(ConvOptions<2>),
    conv3d_weight_backward(ConvOptions<3>),
    conv_transpose1d_weight_backward(ConvTransposeOptions<1>),
    conv_transpose2d_weight_backward(ConvTransposeOptions<2>),
    conv_transpose3d_weight_backward(ConvTransposeOptions<3>),
}
