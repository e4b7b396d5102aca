//! The ops that keep a weight packed, or have a faster kernel than the member's.

use burn::backend::ops::{
    ActivationOps, AttentionModuleOptions, FloatTensorOps, IntTensorOps, ModuleOps,
};
use burn::backend::{
    Dispatch, DispatchDevice, DispatchTensor, ExecutionError, FloatDType, IntDType, Scalar, Shape,
    Slice, TensorData, TensorMetadata,
};
use burn_quant_kernels::cpu::dense::{Curve, Operator};
use burn_quant_kernels::format::scheme::swap_order;

use super::float::Float;
use super::shield::member;
use super::{View, handover, tuned};

pub fn float_empty(shape: Shape, device: &DispatchDevice, dtype: FloatDType) -> Float {
    handover::arrival().unwrap_or_else(|| Dispatch::float_empty(shape, device, dtype).into())
}

pub async fn float_into_data(tensor: Float) -> Result<TensorData, ExecutionError> {
    Dispatch::float_into_data(tensor.dense()).await
}

pub async fn float_mask_select(tensor: Float, mask: DispatchTensor) -> Float {
    Dispatch::float_mask_select(tensor.dense(), mask).await.into()
}

pub fn float_is_require_grad(_: &Float) -> bool {
    false
}

pub fn float_to_device(tensor: Float, device: &DispatchDevice) -> Float {
    if tensor.device() == *device {
        tensor
    } else {
        member!(float_to_device(tensor, device)).into()
    }
}

/// Another view of a packed tensor, if `view` can give one, and otherwise `dense` of its values.
fn viewed(
    tensor: Float,
    view: impl FnOnce(&View) -> Option<View>,
    dense: impl FnOnce(DispatchTensor) -> DispatchTensor,
) -> Float {
    tensor.view().and_then(view).map_or_else(|| dense(tensor.dense()).into(), Float::from)
}

pub fn float_swap_dims(tensor: Float, a: usize, b: usize) -> Float {
    if a == b {
        handover::departure(&tensor);
        return tensor;
    }
    let swapped = |view: &View| view.permuted(&swap_order(view.shape.num_dims(), a, b));
    viewed(tensor, swapped, |dense| Dispatch::float_swap_dims(dense, a, b))
}

pub fn float_permute(tensor: Float, order: &[usize]) -> Float {
    viewed(tensor, |view| view.permuted(order), |dense| Dispatch::float_permute(dense, order))
}

pub fn float_reshape(tensor: Float, shape: Shape) -> Float {
    if matches!(&tensor, Float::Factored(factored) if factored.shape() == shape) {
        return tensor;
    }
    viewed(tensor, |view| view.reshaped(&shape), |dense| tuned::reshape(dense, shape.clone()))
}

pub fn float_expand(tensor: Float, shape: Shape) -> Float {
    viewed(
        tensor,
        |view| view.expanded(&shape),
        |dense| Dispatch::float_expand(dense, shape.clone()),
    )
}

pub fn float_cast(tensor: Float, dtype: FloatDType) -> Float {
    viewed(tensor, |view| view.cast(dtype), |dense| member!(float_cast(dense, dtype)))
}

/// The view, if it is exactly a matrix.
fn table(tensor: &Float) -> Option<&View> {
    tensor.view().filter(|view| view.shape.num_dims() == 2 && view.operand().is_some())
}

pub fn float_select(tensor: Float, axis: usize, indices: DispatchTensor) -> Float {
    match table(&tensor).filter(|_| indices.shape().num_elements() > 0) {
        Some(view) if axis == 0 => view.select(0, indices),
        Some(view) => Dispatch::float_swap_dims(view.select(1, indices), 0, 1),
        None => member!(float_select(tensor, axis, indices)),
    }
    .into()
}

/// Decodes only the rows that it takes, as for the first positions of a table.
pub fn float_slice(tensor: Float, slices: &[Slice]) -> Float {
    if let (Some(view), Some(first)) = (table(&tensor), slices.first())
        && let rows = first.to_range(view.shape[0])
        && (1..view.shape[0]).contains(&rows.len())
    {
        let rows = rows.start as i64..rows.end as i64;
        let values = view.select(0, Dispatch::int_arange(rows, &tensor.device(), IntDType::I32));
        let slices = &[&[Slice::with_step(0, None, first.step)], &slices[1..]].concat()[..];
        return member!(float_slice(values, slices)).into();
    }
    member!(float_slice(tensor, slices)).into()
}

pub fn embedding(table: Float, indices: DispatchTensor) -> Float {
    let [batch, length] = indices.shape().dims();
    if table.view().is_none() || batch * length == 0 {
        return member!(embedding(table, indices)).into();
    }
    let (shape, flat) =
        (Shape::new([batch, length, table.shape()[1]]), Shape::new([batch * length]));
    float_reshape(float_select(table, 0, member!(int_reshape(indices, flat))), shape)
}

/// The view, if it can be multiplied as it is with `other`.
fn operand<'a>(tensor: &'a Float, other: &Float) -> Option<&'a View> {
    tensor.view().filter(|view| view.operand().is_some() && other.shape().num_elements() > 0)
}

/// Repeats a product over the leading axes that only its weight had.
fn over_batches(product: DispatchTensor, weight: &View) -> Float {
    let (own, batches) = (product.shape(), &weight.shape[..weight.shape.num_dims() - 2]);
    let mut shape = own.clone();
    shape.iter_mut().zip(batches).for_each(|(len, &batch)| *len = batch.max(*len));
    if shape == own { product } else { Dispatch::float_expand(product, shape) }.into()
}

pub fn float_matmul(lhs: Float, rhs: Float) -> Float {
    if let Some(weight) = operand(&rhs, &lhs) {
        return over_batches(weight.product(false, lhs.dense()), weight);
    }
    if let Some(weight) = operand(&lhs, &rhs) {
        let turned = weight.product(true, Dispatch::float_transpose(rhs.dense()));
        return over_batches(Dispatch::float_transpose(turned), weight);
    }
    match (lhs.factors(), rhs.factors()) {
        (Some([left, right]), _) => Float::product(left, tuned::matmul(right, rhs.dense())),
        (_, Some([left, right])) => Float::product(tuned::matmul(lhs.dense(), left), right),
        _ => Float::product(lhs.dense(), rhs.dense()),
    }
}

pub fn linear(input: Float, weight: Float, bias: Option<Float>) -> Float {
    let bias = bias.map(Float::dense);
    match operand(&weight, &input) {
        Some(weight) => tuned::add_bias(weight.product(false, input.dense()), bias),
        None => tuned::linear(input.dense(), weight.dense(), bias),
    }
    .into()
}

pub fn linear_x_backward(weight: Float, gradient: Float) -> Float {
    linear(gradient, float_swap_dims(weight, 0, 1), None)
}

pub fn linear_weight_backward(input: Float, gradient: Float) -> Float {
    let [input, gradient] = [input, gradient].map(|tensor| tuned::as_rows(tensor.dense()));
    Float::product(Dispatch::float_swap_dims(input, 0, 1), gradient)
}

pub fn float_add(lhs: Float, rhs: Float) -> Float {
    let updated = |base: &Float, update: &Float| {
        base.view().filter(|view| view.shape == update.shape())?.updated(update.factors()?)
    };
    match updated(&lhs, &rhs).or_else(|| updated(&rhs, &lhs)) {
        Some(view) => view.into(),
        None => tuned::add(lhs.dense(), rhs.dense()).into(),
    }
}

pub fn float_mul_scalar(tensor: Float, factor: Scalar) -> Float {
    if let Some([left, right]) = tensor.factors() {
        return Float::product(left, member!(float_mul_scalar(right, factor)));
    }
    tuned::combine_with_number(tensor.dense(), Operator::Multiply, factor.elem())
        .unwrap_or_else(|tensor| member!(float_mul_scalar(tensor, factor)))
        .into()
}

pub fn float_div_scalar(tensor: Float, divisor: Scalar) -> Float {
    tuned::combine_with_number(tensor.dense(), Operator::Divide, divisor.elem())
        .unwrap_or_else(|tensor| member!(float_div_scalar(tensor, divisor)))
        .into()
}

pub fn float_mask_fill(tensor: Float, mask: DispatchTensor, value: Scalar) -> Float {
    // Models pass their padding's mask whether or not a batch has any.
    if tuned::hides_nothing(&mask, &tensor.shape()) {
        return tensor;
    }
    tuned::mask_fill(tensor.dense(), &mask, value.elem())
        .unwrap_or_else(|tensor| member!(float_mask_fill(tensor, mask, value)))
        .into()
}

macro_rules! arithmetic {
    ($($name:ident: $operator:ident,)*) => {$(
        pub fn $name(lhs: Float, rhs: Float) -> Float {
            let rhs = rhs.dense();
            tuned::combine(lhs.dense(), Operator::$operator, &rhs)
                .unwrap_or_else(|lhs| member!($name(lhs, rhs)))
                .into()
        }
    )*};
}
arithmetic!(float_sub: Subtract, float_mul: Multiply, float_div: Divide,);

macro_rules! curves {
    ($($name:ident: $curve:ident,)*) => {$(
        pub fn $name(tensor: Float) -> Float {
            tuned::curve(tensor.dense(), Curve::$curve)
                .unwrap_or_else(|tensor| member!($name(tensor)))
                .into()
        }
    )*};
}
curves!(gelu: Gelu, sigmoid: Sigmoid, float_erf: Erf, float_tanh: Tanh,);

pub fn softmax(tensor: Float, axis: usize) -> Float {
    tuned::softmax(tensor.dense(), axis)
        .unwrap_or_else(|tensor| member!(softmax(tensor, axis)))
        .into()
}

pub fn layer_norm(tensor: Float, gamma: Float, beta: Option<Float>, epsilon: f64) -> Float {
    let (gamma, beta) = (gamma.dense(), beta.map(Float::dense));
    tuned::layer_norm(tensor.dense(), &gamma, beta.as_ref(), epsilon)
        .unwrap_or_else(|tensor| member!(layer_norm(tensor, gamma, beta, epsilon)))
        .into()
}

pub fn attention(
    query: Float,
    key: Float,
    value: Float,
    mask: Option<DispatchTensor>,
    bias: Option<Float>,
    options: AttentionModuleOptions,
) -> Float {
    let ([query, key, value], bias) =
        ([query, key, value].map(Float::dense), bias.map(Float::dense));
    tuned::attention([&query, &key, &value], mask.as_ref(), bias.as_ref(), &options)
        .unwrap_or_else(|| member!(always attention(query, key, value, mask, bias, options)))
        .into()
}
