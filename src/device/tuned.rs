//! Runs this crate's CPU kernels on the member's tensors, where those are f32 on Flex.
//!
//! The ops that work in place give their tensor back as the error if they do not take it.

#![allow(clippy::result_large_err)]

use burn::backend::ops::{AttentionModuleOptions, FloatTensorOps, ModuleOps};
use burn::backend::{
    BackendTensor, DType, Dispatch, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind,
    Element, FloatDType, Shape, TensorMetadata,
};
use burn_flex::FlexTensor;

use super::shield::{is_exposed, may_be_large, member, shielded_if};
use crate::cpu::dense::{self, Attention, Curve, Strided};
use crate::cpu::{self, AnyIsa};
use crate::format::{Layout, Product};
use crate::ops::{PackedOps, as_bytes, as_f32, checked_indices, host_tensor};

/// The most values in the right operand of a small product, which then stays in the level 2 cache.
const SMALL_OPERAND: usize = 64 * 1024;
/// With fewer rows, copying the right operand costs more than the product.
const FEW_ROWS: usize = 4;
/// With shorter rows, Flex's arithmetic on whole tensors is faster.
const SHORT_ROW: usize = 4;

type InPlace = Result<DispatchTensor, DispatchTensor>;

/// The tensor of any kind, if it is on Flex.
pub fn flex(tensor: &DispatchTensor) -> Option<&FlexTensor> {
    match &tensor.kind {
        DispatchTensorKind::Flex(
            BackendTensor::Float(tensor) | BackendTensor::Int(tensor) | BackendTensor::Bool(tensor),
        ) => Some(tensor),
        _ => None,
    }
}

pub fn from_flex(tensor: FlexTensor) -> DispatchTensor {
    let kind = DispatchTensorKind::Flex(BackendTensor::Float(tensor));
    DispatchTensor { kind, autodiff: DispatchAutodiffContext::Disabled }
}

/// The tensor, if it is f32 on Flex and not empty.
pub fn floats(tensor: &DispatchTensor) -> Option<&FlexTensor> {
    flex(tensor).filter(|tensor| tensor.dtype() == DType::F32 && tensor.layout().num_elements() > 0)
}

fn strided<T: Element + bytemuck::Pod>(tensor: &DispatchTensor) -> Option<Strided<'_, T>> {
    let is_bytes = |dtype: DType| dtype.is_bool() && dtype.size() == 1 && T::dtype() == DType::U8;
    let tensor = flex(tensor).filter(|one| one.dtype() == T::dtype() || is_bytes(one.dtype()))?;
    let layout = Some(tensor.layout()).filter(|layout| layout.num_elements() > 0)?;
    let strides = layout.strides().iter().map(|&stride| stride.try_into().ok());
    Some(Strided {
        values: &tensor.storage()[layout.start_offset()..],
        dims: layout.shape().to_vec(),
        strides: strides.collect::<Option<_>>()?,
    })
}

/// A view whose last axis is contiguous.
fn in_rows(tensor: &DispatchTensor) -> Option<Strided<'_, f32>> {
    strided(tensor).filter(|view| view.strides.last() == Some(&1))
}

fn from_values(values: Vec<f32>, shape: Shape) -> DispatchTensor {
    from_flex(host_tensor(values, shape, FloatDType::F32))
}

pub fn filled(shape: Shape, dtype: FloatDType, fill: impl FnOnce(&mut [f32])) -> DispatchTensor {
    let mut values = vec![0.0; shape.num_elements()];
    fill(&mut values);
    from_flex(host_tensor(values, shape, dtype))
}

/// The same tensor, with its values in row-major order if it is on Flex.
pub fn contiguous(tensor: DispatchTensor) -> DispatchTensor {
    match flex(&tensor).filter(|tensor| !tensor.is_contiguous()) {
        Some(view) => {
            let large = is_exposed() && may_be_large(&[Some(view.shape())]);
            from_flex(shielded_if(large, || view.to_contiguous()))
        }
        None => tensor,
    }
}

/// Lets `edit` at the values, which are copied first if another tensor shares them.
fn in_place(tensor: DispatchTensor, edit: impl FnOnce(&mut [f32])) -> InPlace {
    if floats(&tensor).is_none() {
        return Err(tensor);
    }
    let DispatchTensorKind::Flex(BackendTensor::Float(mut tensor)) = contiguous(tensor).kind else {
        unreachable!("it is a float tensor on Flex");
    };
    if !tensor.is_unique() {
        tensor = host_tensor(as_f32(&tensor).into_owned(), tensor.shape(), FloatDType::F32);
    }
    let (start, end) = tensor.layout().contiguous_offsets().expect("it was made contiguous");
    edit(&mut tensor.storage_mut()[start..end]);
    Ok(from_flex(tensor))
}

pub fn reshape(tensor: DispatchTensor, shape: Shape) -> DispatchTensor {
    Dispatch::float_reshape(contiguous(tensor), shape)
}

/// As a matrix, with its leading axes for rows.
pub fn as_rows(tensor: DispatchTensor) -> DispatchTensor {
    match &tensor.shape()[..] {
        [_, _] | [] => tensor,
        [leading @ .., cols] => reshape(tensor, Shape::new([leading.iter().product(), *cols])),
    }
}

pub fn map_values(tensor: DispatchTensor, op: impl Fn(f32) -> f32 + Sync) -> InPlace {
    in_place(tensor, |values| dense::map_values(AnyIsa::selected(), values, op))
}

pub fn curve(tensor: DispatchTensor, curve: Curve) -> InPlace {
    in_place(tensor, |values| dense::apply_curve(AnyIsa::selected(), curve, values))
}

/// Takes an `other` that broadcasts to the tensor.
pub fn combine<T: Element + bytemuck::Pod>(
    tensor: DispatchTensor,
    other: &DispatchTensor,
    op: impl Fn(f32, T) -> f32 + Sync,
) -> InPlace {
    let shape = tensor.shape();
    let suits = matches!(shape[..], [.., _, cols] if cols >= SHORT_ROW)
        && other.rank() == shape.num_dims()
        && flex(&tensor).is_some_and(FlexTensor::is_contiguous);
    match suits.then(|| strided(other)?.broadcast(&shape)).flatten() {
        Some(other) => {
            in_place(tensor, |values| dense::combine(AnyIsa::selected(), values, &other, op))
        }
        None => Err(tensor),
    }
}

pub fn add(lhs: DispatchTensor, rhs: DispatchTensor) -> DispatchTensor {
    // The sum goes where it needs no copy.
    let swapped =
        floats(&lhs).is_some() && !lhs.can_mut() && rhs.can_mut() && lhs.shape() == rhs.shape();
    let (lhs, rhs) = if swapped { (rhs, lhs) } else { (lhs, rhs) };
    combine(lhs, &rhs, |a, b: f32| a + b).unwrap_or_else(|lhs| member!(float_add(lhs, rhs)))
}

pub fn softmax(tensor: DispatchTensor, axis: usize) -> InPlace {
    match tensor.shape()[axis..] {
        [cols] => in_place(tensor, |values| dense::softmax(AnyIsa::selected(), values, cols)),
        _ => Err(tensor),
    }
}

pub fn layer_norm(
    tensor: DispatchTensor,
    gamma: &DispatchTensor,
    beta: Option<&DispatchTensor>,
    epsilon: f64,
) -> InPlace {
    let shape = tensor.shape();
    let vector = |one| floats(one)?.as_slice().filter(|values| shape.last() == Some(&values.len()));
    match (vector(gamma), beta.map(vector)) {
        (Some(gamma), beta @ (None | Some(Some(_)))) => in_place(tensor, |values| {
            dense::layer_norm(AnyIsa::selected(), values, gamma, beta.flatten(), epsilon as f32);
        }),
        _ => Err(tensor),
    }
}

pub fn matmul(lhs: DispatchTensor, rhs: DispatchTensor) -> DispatchTensor {
    let (left, right) = (lhs.shape(), rhs.shape());
    let axes = left.num_dims() - 2;
    let batch = |axis: usize| if left[axis] == 1 { right[axis] } else { left[axis] };
    let shape =
        Shape::from(Vec::from_iter((0..axes).map(batch).chain([left[axes], right[axes + 1]])));
    // Flex's batched product reads past the end of an empty operand.
    if left.contains(&0) || right.contains(&0) {
        return Dispatch::float_zeros(shape, &lhs.device(), lhs.dtype().into());
    }
    let many_and_small = shape[..axes].iter().product::<usize>() > 1
        && left[axes] >= FEW_ROWS
        && right[axes] * right[axes + 1] <= SMALL_OPERAND;
    let operands = || {
        Some((in_rows(&lhs)?.broadcast(&shape[..axes])?, strided(&rhs)?.broadcast(&shape[..axes])?))
    };
    match many_and_small.then(operands).flatten() {
        Some((lhs, rhs)) => {
            from_values(dense::batched_matmul(AnyIsa::selected(), &lhs, &rhs), shape)
        }
        None => {
            // Two operands of one shape would count as one.
            let large =
                is_exposed() && may_be_large(&[Some(shape), Some(Shape::new([right[axes]]))]);
            member!(large, float_matmul(lhs, rhs))
        }
    }
}

fn add_bias(output: DispatchTensor, bias: Option<DispatchTensor>) -> DispatchTensor {
    let Some(bias) = bias else { return output };
    let mut shape = vec![1; output.rank() - 1];
    shape.push(bias.shape().num_elements());
    add(output, reshape(bias, shape.into()))
}

pub fn linear(
    input: DispatchTensor,
    weight: DispatchTensor,
    bias: Option<DispatchTensor>,
) -> DispatchTensor {
    if flex(&input).is_none() {
        return Dispatch::linear(input, weight, bias);
    }
    let mut shape = input.shape();
    *shape.last_mut().expect("an input has an axis") = weight.shape()[1];
    Dispatch::float_reshape(add_bias(matmul(as_rows(input), weight), bias), shape)
}

pub fn packed_linear(
    input: DispatchTensor,
    words: &DispatchTensor,
    layout: &Layout,
    product: Product,
    bias: Option<DispatchTensor>,
) -> DispatchTensor {
    let (input, bias) = (contiguous(input), bias.map(contiguous));
    let (Some(values), Some(bytes)) = (flex(&input), flex(words).map(as_bytes)) else {
        return add_bias(
            Dispatch::packed_matmul(input, words.clone(), layout.clone(), product),
            bias,
        );
    };
    let bias = bias.as_ref().and_then(flex).map(as_f32);
    let dims = product.output_dims(&input.shape(), layout);
    let rows = (dims[..dims.len() - 1].iter().product(), &*as_f32(values));
    let out = cpu::linear(AnyIsa::selected(), layout, bytes, product, rows, bias.as_deref());
    from_flex(host_tensor(out, dims.into(), input.dtype().into()))
}

/// Some columns of a packed matrix, each as a row.
pub fn packed_columns(
    words: &DispatchTensor,
    layout: &Layout,
    indices: &DispatchTensor,
    dtype: FloatDType,
) -> Option<DispatchTensor> {
    let (bytes, [rows, cols]) = (as_bytes(flex(words)?), layout.matrix());
    let picked = checked_indices(flex(indices)?.clone(), cols);
    Some(filled(Shape::new([picked.len(), rows]), dtype, |out| {
        cpu::columns(AnyIsa::selected(), layout, bytes, &picked, out);
    }))
}

pub fn attention(
    [query, key, value]: [&DispatchTensor; 3],
    mask: Option<&DispatchTensor>,
    bias: Option<&DispatchTensor>,
    options: &AttentionModuleOptions,
) -> Option<DispatchTensor> {
    let (query, key, value) = (in_rows(query)?, strided(key)?, strided(value)?);
    let [batch, heads, tokens, size] = query.dims[..] else { return None };
    // Flex skips what a causal mask hides, and takes long sequences in tiles.
    let fits = key.dims[2] * size.max(value.dims[3]) <= SMALL_OPERAND && tokens >= FEW_ROWS;
    if !fits || options.is_causal || options.softcap.is_some() {
        return None;
    }
    let scores = [batch, heads, tokens, key.dims[2]];
    let (mask, bias) = (
        mask.map(|mask| strided(mask)?.broadcast(&scores))
            .map_or(Some(None), |mask| mask.map(Some))?,
        bias.map(|bias| strided(bias)?.broadcast(&scores))
            .map_or(Some(None), |bias| bias.map(Some))?,
    );
    let shape = Shape::new([batch, heads, tokens, value.dims[3]]);
    let scale = options.scale.unwrap_or((size as f64).powf(-0.5)) as f32;
    let operands = Attention { query, key, value, mask, bias, scale };
    Some(from_values(dense::attention(AnyIsa::selected(), &operands), shape))
}
