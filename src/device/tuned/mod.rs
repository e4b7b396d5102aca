//! Runs this crate's CPU kernels on the member's tensors, where those are f32 on Flex.
//!
//! The ops that work in place give their tensor back as the error if they do not take it.

#![allow(clippy::result_large_err)]

mod products;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{
    BackendTensor, DType, Dispatch, DispatchTensor, DispatchTensorKind, Element, FloatDType, Shape,
    TensorMetadata,
};
use burn_flex::FlexTensor;
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::dense::{self, Curve, Operator, Strided};

use super::shield::{is_exposed, may_be_large, member, shielded_if};
use crate::ops::{as_f32, flex, float_tensor, from_flex, host_tensor};

pub use products::{add_bias, attention, linear, matmul, packed_columns};

/// With fewer values, setting a kernel up costs more than it saves.
const FEW_VALUES: usize = 128;
/// With shorter rows, Flex's arithmetic on whole tensors is faster.
const SHORT_ROW: usize = 4;

type InPlace = Result<DispatchTensor, DispatchTensor>;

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

pub fn from_values(values: Vec<f32>, shape: Shape) -> DispatchTensor {
    from_flex(host_tensor(values, shape, FloatDType::F32))
}

pub fn filled(shape: Shape, dtype: FloatDType, fill: impl FnOnce(&mut [f32])) -> DispatchTensor {
    from_flex(float_tensor(shape, dtype, fill))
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

pub fn combine_with_number(tensor: DispatchTensor, operator: Operator, number: f32) -> InPlace {
    in_place(tensor, |values| {
        dense::combine_with_number(AnyIsa::selected(), values, operator, number)
    })
}

pub fn curve(tensor: DispatchTensor, curve: Curve) -> InPlace {
    in_place(tensor, |values| dense::apply_curve(AnyIsa::selected(), curve, values))
}

pub fn combine(tensor: DispatchTensor, operator: Operator, other: &DispatchTensor) -> InPlace {
    beside(tensor, other, |values, other| {
        dense::combine(AnyIsa::selected(), values, operator, other)
    })
}

pub fn mask_fill(tensor: DispatchTensor, mask: &DispatchTensor, filler: f32) -> InPlace {
    beside(tensor, mask, |values, mask| dense::mask_fill(AnyIsa::selected(), values, mask, filler))
}

/// As [`in_place`], with an `other` that broadcasts to the tensor.
fn beside<T: Element + bytemuck::Pod>(
    tensor: DispatchTensor,
    other: &DispatchTensor,
    edit: impl FnOnce(&mut [f32], &Strided<'_, T>),
) -> InPlace {
    let shape = tensor.shape();
    let suits = matches!(shape[..], [.., _, cols] if cols >= SHORT_ROW)
        && shape.num_elements() >= FEW_VALUES
        && other.rank() == shape.num_dims()
        && flex(&tensor).is_some_and(FlexTensor::is_contiguous);
    match suits.then(|| strided(other)?.broadcast(&shape)).flatten() {
        Some(other) => in_place(tensor, |values| edit(values, &other)),
        None => Err(tensor),
    }
}

pub fn add(lhs: DispatchTensor, rhs: DispatchTensor) -> DispatchTensor {
    // The sum goes where it needs no copy.
    let swapped =
        !lhs.can_mut() && rhs.can_mut() && floats(&lhs).is_some() && lhs.shape() == rhs.shape();
    let (lhs, rhs) = if swapped { (rhs, lhs) } else { (lhs, rhs) };
    combine(lhs, Operator::Add, &rhs).unwrap_or_else(|lhs| member!(float_add(lhs, rhs)))
}

/// Whether a mask on the CPU that broadcasts to `shape` is known to be all false.
pub fn hides_nothing(mask: &DispatchTensor, shape: &Shape) -> bool {
    let fitting = strided::<u8>(mask).and_then(|mask| mask.broadcast(shape));
    fitting.is_some_and(|mask| {
        let last: usize =
            mask.dims.iter().zip(&mask.strides).map(|(len, by)| len.saturating_sub(1) * by).sum();
        mask.dims.len() == shape.num_dims() && mask.values[..=last].iter().all(|&one| one == 0)
    })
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
