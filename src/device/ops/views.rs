//! Ops that only move values. A packed weight stays packed, and a kernel's result keeps its order of axes.

use burn::backend::ops::{FloatTensorOps, IntTensorOps, ModuleOps};
use burn::backend::{Dispatch, DispatchTensor, IntDType, Shape, Slice, TensorMetadata};
use burn_quant_kernels::format::scheme::swap_order;

use crate::device::engine::{Kind, Lazy, Op, Threads, Value, member};
use crate::device::float::Float;
use crate::device::{View, handover};

/// Lookups of so few indices are made at once, so that a bad one panics where it is used.
const FEW_INDICES: usize = 4 * 1024;

/// Another view of the same memory, whatever type the values have in it.
fn viewed(
    tensor: Lazy,
    view: impl Fn(DispatchTensor) -> DispatchTensor + Send + Sync + 'static,
) -> Lazy {
    let dtype = tensor.dtype();
    Op::new((Kind::Closed, Threads::Own), vec![tensor], move |inputs, _| {
        inputs.value(0).viewed(&view)
    })
    .soon(Some(dtype))
}

/// Another view of a packed tensor, if `view` can give one, and otherwise `dense` of its values.
fn or_packed(
    tensor: Float,
    view: impl FnOnce(&View) -> Option<View>,
    dense: impl FnOnce(Lazy) -> Lazy,
) -> Float {
    tensor
        .view()
        .and_then(|own| view(own))
        .map_or_else(|| dense(tensor.dense()).into(), Float::from)
}

pub(in crate::device) fn swap_dims(tensor: Lazy, a: usize, b: usize) -> Lazy {
    let mut shape = tensor.shape();
    shape.swap(a, b);
    viewed(tensor, move |own| Dispatch::float_swap_dims(own, a, b)).with_shape(shape)
}

pub fn float_swap_dims(tensor: Float, a: usize, b: usize) -> Float {
    if a == b {
        handover::departure(&tensor);
        return tensor;
    }
    or_packed(
        tensor,
        |view| view.permuted(&swap_order(view.shape.num_dims(), a, b)),
        |dense| swap_dims(dense, a, b),
    )
}

pub fn float_permute(tensor: Float, order: &[usize]) -> Float {
    let own = order.to_vec();
    or_packed(
        tensor,
        |view| view.permuted(order),
        |dense| viewed(dense, move |own_tensor| Dispatch::float_permute(own_tensor, &own)),
    )
}

pub fn float_expand(tensor: Float, shape: Shape) -> Float {
    let own = shape.clone();
    or_packed(
        tensor,
        |view| view.expanded(&shape),
        |dense| viewed(dense, move |dense| Dispatch::float_expand(dense, own.clone())),
    )
}

pub(super) fn reshape(tensor: Lazy, shape: Shape) -> Lazy {
    let own = shape.clone();
    if tensor.shape() == shape {
        return tensor;
    }
    if !tensor.suits_kernels() {
        return member!(Serial float_reshape(tensor, own)).with_shape(shape);
    }
    let (dtype, is_a_view) = (tensor.dtype(), tensor.is_ready_in_rows());
    let op = Op::new((Kind::Closed, Threads::Own), vec![tensor], move |inputs, _| {
        inputs.value(0).reshaped(&own)
    });
    if is_a_view { op.soon(Some(dtype)) } else { op.defer(Some(dtype)) }.with_shape(shape)
}

pub fn float_reshape(tensor: Float, shape: Shape) -> Float {
    if tensor.factored().is_some_and(|factored| factored.shape() == shape) {
        return tensor;
    }
    or_packed(tensor, |view| view.reshaped(&shape), |dense| reshape(dense, shape.clone()))
}

/// The view, if it is exactly a matrix.
fn table(tensor: &Float) -> Option<&std::sync::Arc<View>> {
    tensor.view().filter(|view| view.shape.num_dims() == 2 && view.operand().is_some())
}

/// The table's rows or columns, each as a row.
fn look_up(view: &std::sync::Arc<View>, axis: usize, indices: Lazy) -> Lazy {
    let (own, shape) = (view.clone(), Shape::new([indices.len(), view.shape[1 - axis]]));
    let is_brief = indices.len() <= FEW_INDICES;
    let op = view
        .op(Kind::Closed, [indices], move |inputs, _| own.select(axis, inputs.member(0)).into());
    let dtype = Some(view.dtype.into());
    if is_brief { op.soon(dtype) } else { op.defer(dtype) }.with_shape(shape)
}

pub fn float_select(tensor: Float, axis: usize, indices: Lazy) -> Float {
    match table(&tensor).filter(|_| indices.len() > 0) {
        Some(view) if axis == 0 => look_up(view, 0, indices),
        Some(view) => swap_dims(look_up(view, 1, indices), 0, 1),
        None => member!(float_select(tensor, axis, indices)),
    }
    .into()
}

/// Decodes only the rows that it takes, as for the first positions of a table.
pub fn float_slice(tensor: Float, slices: &[Slice]) -> Float {
    let mut slices = slices.to_vec();
    let tensor = match (table(&tensor), slices.first_mut()) {
        (Some(view), Some(first))
            if (1..view.shape[0]).contains(&first.to_range(view.shape[0]).len()) =>
        {
            let rows = first.to_range(view.shape[0]);
            *first = Slice::with_step(0, None, first.step);
            look_up(
                view,
                0,
                Dispatch::int_arange(
                    rows.start as i64..rows.end as i64,
                    &tensor.device(),
                    IntDType::I32,
                )
                .into(),
            )
        }
        _ => tensor.dense(),
    };
    if slices.iter().all(|slice| slice.step == 1) {
        return viewed(tensor, move |own| Dispatch::float_slice(own, &slices)).into();
    }
    let slices = &slices[..];
    member!(float_slice(tensor, slices)).into()
}

pub fn embedding(table: Float, indices: Lazy) -> Float {
    let [batch, length] = indices.shape().dims();
    let Some(view) = self::table(&table).filter(|_| batch * length > 0) else {
        return member!(embedding(table, indices)).into();
    };
    let flat = Shape::new([batch * length]);
    let (shape, own) = (Shape::new([batch, length, view.shape[1]]), flat.clone());
    reshape(look_up(view, 0, member!(Serial int_reshape(indices, own)).with_shape(flat)), shape)
        .into()
}

/// The result has its axes in the order of the largest part, so images stay channels-last.
pub fn float_cat(tensors: Vec<Float>, axis: usize) -> Lazy {
    let tensors = Vec::from_iter(tensors.into_iter().map(Float::dense));
    let is_alike =
        |one: &Lazy| one.suits_kernels() && one.dtype() == tensors[0].dtype() && one.rank() > 2;
    if tensors.is_empty() || !tensors.iter().all(is_alike) {
        return member!(float_cat(tensors, axis));
    }
    let (count, dtype) = (tensors.len(), tensors[0].dtype());
    let op = Op::new((Kind::Closed, Threads::Own), tensors, move |inputs, _| {
        let parts = Vec::from_iter((0..count).map(|index| inputs.value(index)));
        let (mut shape, largest) =
            (parts[0].shape(), parts.iter().max_by_key(|one| one.shape()[axis]));
        let order = largest
            .and_then(Value::order)
            .unwrap_or_else(|| crate::device::engine::in_rows(shape.num_dims()));
        let parts = Vec::from_iter(parts.into_iter().map(|part| part.in_order(&order)));
        shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
        let rows =
            order.iter().take_while(|&&outer| outer != axis).map(|&outer| shape[outer]).product();
        let parts = Vec::from_iter(parts.iter().map(Value::values));
        Value::filled(&shape, &order, |out| {
            burn_quant_kernels::cpu::dense::join_rows(&parts, rows, out)
        })
    });
    op.defer(Some(dtype))
}
