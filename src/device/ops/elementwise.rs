//! Arithmetic and activations, as steps that a kernel can take on.

use std::sync::Arc;

use burn::backend::ops::{ActivationOps, FloatTensorOps};
use burn::backend::{DType, FloatDType, Scalar, TensorMetadata};
use burn_quant_kernels::cpu::dense::{Curve, Operator, Step};

use super::chain::{apply, broadcast, rounded, then};
use crate::device::engine::{Chain, Kind, Lazy, member};
use crate::device::float::{Factored, Float};

/// With fewer values, setting a kernel up costs more than it saves.
const FEW_VALUES: usize = 128;

fn suits(tensor: &Lazy) -> bool {
    tensor.suits_kernels() && tensor.len() >= FEW_VALUES
}

/// `tensor operator f(tensor)` as steps on the tensor, if `other` is such an `f` that nothing else needs.
fn with_own_image(tensor: &Lazy, operator: Operator, other: &Lazy) -> Option<Chain> {
    let op = other.op(Kind::Map).filter(|op| other.is_open() && op.inputs[0].is_same_as(tensor))?;
    let is_plain = |step: &Step<_, _>| !matches!(step, Step::Keep) && !step.needs_whole_rows();
    let mut chain = Chain::default();
    (op.chain.steps.iter().all(is_plain) && tensor.shape() == other.shape()).then(|| {
        chain.push(Step::Keep);
        chain.append(op.chain);
        chain.append(rounded([Step::CombineWithKept(operator.reversed())], tensor.dtype()));
        chain
    })
}

#[allow(clippy::result_large_err)]
fn combine(lhs: Lazy, operator: Operator, rhs: Lazy) -> Result<Lazy, [Lazy; 2]> {
    let are_alike = lhs.suits_kernels() && rhs.suits_kernels() && lhs.dtype() == rhs.dtype();
    let shape = are_alike.then(|| broadcast(&lhs.shape(), &rhs.shape())).flatten();
    let Some(shape) = shape.filter(|shape| shape.num_elements() >= FEW_VALUES) else {
        return Err([lhs, rhs]);
    };
    // The result goes where it needs no pass of its own, or at least no memory.
    let worth = |one: &Lazy| (one.shape() == shape).then(|| (one.is_open(), one.can_mut()));
    let (dtype, mut sides) = (lhs.dtype(), [(lhs, operator), (rhs, operator.reversed())]);
    if worth(&sides[1].0) > worth(&sides[0].0) {
        sides.reverse();
    }
    let [(first, operator), (second, reversed)] = sides;
    if let Some(chain) = with_own_image(&second, reversed, &first) {
        drop(first);
        return Ok(then(second, chain, shape, dtype));
    }
    Ok(then(first, rounded([Step::Combine(operator, second)], dtype), shape, dtype))
}

macro_rules! arithmetic {
    ($($visibility:vis $name:ident: $member:ident $operator:ident,)*) => {$(
        $visibility fn $name(lhs: Float, rhs: Float) -> Lazy {
            combine(lhs.dense(), Operator::$operator, rhs.dense()).unwrap_or_else(|[lhs, rhs]| member!(Serial $member(lhs, rhs)))
        }
    )*};
}
arithmetic! {
    add: float_add Add,
    pub float_sub: float_sub Subtract,
    pub float_mul: float_mul Multiply,
    pub float_div: float_div Divide,
}

pub fn float_add(lhs: Float, rhs: Float) -> Float {
    if let Some(view) = rhs.view().filter(|view| view.replaces) {
        let mut view = crate::device::View::clone(view);
        view.replaces = false;
        return view.into();
    }
    let updated = |base: &Float, update: &Float| {
        let (view, factored) = (base.view()?, update.factored()?);
        (view.shape == factored.shape()).then(|| view.updated(scaled_factors(factored)))?
    };
    match updated(&lhs, &rhs).or_else(|| updated(&rhs, &lhs)) {
        Some(view) => view.into(),
        None => add(lhs, rhs).into(),
    }
}

/// Ops with numbers, each as the steps that those give if there are any.
macro_rules! with_numbers {
    ($($visibility:vis $name:ident: $member:ident($($number:ident),*) => $steps:expr,)*) => {$(
        $visibility fn $name(tensor: Float, $($number: Scalar),*) -> Lazy {
            let tensor = tensor.dense();
            let steps = |$($number: f32),*| $steps;
            match steps($($number.elem()),*).filter(|_| suits(&tensor)) {
                Some(steps) => apply(tensor, steps),
                None => member!(Serial $member(tensor $(, $number)*)),
            }
        }
    )*};
}

/// Bounds that are out of order, or NaN, are the member's to deal with.
fn clamp(low: f32, high: f32) -> Option<[Step<Lazy, Lazy>; 1]> {
    (low <= high).then_some([Step::Clamp(low, high)])
}

with_numbers! {
    pub float_add_scalar: float_add_scalar(number) => Some([Step::Number(Operator::Add, number)]),
    pub float_sub_scalar: float_sub_scalar(number) => Some([Step::Number(Operator::Subtract, number)]),
    pub(super) times: float_mul_scalar(number) => Some([Step::Number(Operator::Multiply, number)]),
    pub float_div_scalar: float_div_scalar(number) => Some([Step::Number(Operator::Divide, number)]),
    pub float_clamp: float_clamp(low, high) => clamp(low, high),
    pub float_clamp_min: float_clamp_min(low) => clamp(low, f32::INFINITY),
    pub float_clamp_max: float_clamp_max(high) => clamp(f32::NEG_INFINITY, high),
    pub relu: relu() => clamp(0.0, f32::INFINITY),
    pub leaky_relu: leaky_relu(slope) => Some([Step::Leaky(slope)]),
    pub hard_sigmoid: hard_sigmoid(slope, offset) => {
        Some([Step::Number(Operator::Multiply, slope), Step::Number(Operator::Add, offset), Step::Clamp(0.0, 1.0)])
    },
    pub gelu: gelu() => Some([Step::Curve(Curve::Gelu)]),
    pub sigmoid: sigmoid() => Some([Step::Curve(Curve::Sigmoid)]),
    pub float_erf: float_erf() => Some([Step::Curve(Curve::Erf)]),
    pub float_tanh: float_tanh() => Some([Step::Curve(Curve::Tanh)]),
}

pub fn float_mul_scalar(tensor: Float, factor: Scalar) -> Float {
    match tensor.factored().filter(|factored| factored.scale.is_none()) {
        Some(factored) => {
            let (factors, scale) = (factored.factors.clone(), Some(factor.elem()));
            Float::Factored(Arc::new(Factored {
                factors,
                scale,
                is_gradient: factored.is_gradient,
                origin: None,
                product: Default::default(),
            }))
        }
        None => times(tensor, factor).into(),
    }
}

pub fn float_mask_fill(tensor: Float, mask: Lazy, value: Scalar) -> Lazy {
    let tensor = tensor.dense();
    match suits(&tensor) && broadcast(&tensor.shape(), &mask.shape()) == Some(tensor.shape()) {
        true => apply(tensor, [Step::Fill(mask, value.elem())]),
        false => member!(Serial float_mask_fill(tensor, mask, value)),
    }
}

pub fn softmax(tensor: Float, axis: usize) -> Lazy {
    let tensor = tensor.dense();
    match suits(&tensor) && axis + 1 == tensor.rank() {
        true => apply(tensor, [Step::Softmax { or_zeros: false }]),
        false => member!(softmax(tensor, axis)),
    }
}

pub fn float_cast(tensor: Float, dtype: FloatDType) -> Float {
    if let Some(view) = tensor.view().and_then(|view| view.cast(dtype)) {
        return view.into();
    }
    let (tensor, to) = (tensor.dense(), DType::from(dtype));
    // A tensor that is there already may be a parameter, whose memory a cast is meant to halve.
    match to {
        _ if to == tensor.dtype() => tensor,
        DType::F32 | DType::F16 | DType::BF16
            if suits(&tensor) && (tensor.is_open() || to == DType::F32) =>
        {
            let shape = tensor.shape();
            then(tensor, rounded([], to), shape, to)
        }
        _ => member!(Serial float_cast(tensor, dtype)),
    }
    .into()
}

/// Two factors whose product has the scale in it.
pub(super) fn scaled_factors(
    Factored { factors: [left, right], scale, .. }: &Factored,
) -> [Lazy; 2] {
    let scaled =
        |scale| times(right.clone().into(), Scalar::Float(scale)).with_shape(right.shape());
    [left.clone(), scale.map_or_else(|| right.clone(), scaled)]
}
