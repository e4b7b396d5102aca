//! Products with a packed weight, with thin factors, and of two dense tensors.

use std::sync::Arc;

use burn::backend::ops::{FloatTensorOps, ModuleOps};
use burn::backend::{Dispatch, Scalar, Shape, TensorMetadata};
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::dense::{Operator, Step};

use super::attention::batched;
use super::chain::{broadcast, rounded};
use super::elementwise::{float_add, scaled_factors, times};
use super::matmul;
use super::views::{float_expand, float_swap_dims, reshape, swap_dims};
use crate::device::View;
use crate::device::engine::{Kind, Lazy, Op, Threads, Value, in_rows, member};
use crate::device::float::{Factored, Float};

/// Flex gives rayon no product of fewer multiplications.
const LARGE: usize = 1 << 20;

/// The view, if it can be multiplied as it is with `other`.
fn operand<'a>(tensor: &'a Float, other: &Float) -> Option<&'a Arc<View>> {
    tensor.view().filter(|view| view.operand().is_some() && other.shape().num_elements() > 0)
}

/// The op of a product, with any bias among its steps if it takes steps.
fn with_bias(op: Op, bias: Option<Lazy>, shape: Shape) -> Lazy {
    let (dtype, takes_steps) = (op.inputs[0].dtype(), op.kind != Kind::Closed);
    let (own, other) = if takes_steps && bias.iter().all(Lazy::suits_kernels) {
        (bias, None)
    } else {
        (None, bias)
    };
    let op = if takes_steps {
        op.with_chain(rounded(own.map(|bias| Step::Combine(Operator::Add, bias)), dtype))
    } else {
        op
    };
    let output = op.defer(Some(dtype)).with_shape(shape.clone());
    let Some(bias) = other else { return output };
    let dims = [&vec![1; shape.num_dims() - 1][..], &[bias.len()]].concat();
    float_add(output.into(), reshape(bias, dims.into()).into()).dense().with_shape(shape)
}

/// `input · weight`, or with `turned` the same with the weight's transpose.
fn packed(weight: &Arc<View>, turned: bool, input: Lazy, bias: Option<Lazy>) -> Lazy {
    let (mut shape, own, suits) = (input.shape(), weight.clone(), input.suits_kernels());
    let rank = shape.num_dims();
    shape[rank - 1] = weight.operand().expect("it is a matrix")[usize::from(!turned)];
    weight.watch(turned, &input);
    let result = shape.clone();
    let op =
        weight.op(if suits { Kind::Tiles } else { Kind::Closed }, [input], move |inputs, steps| {
            if !suits {
                return own.product(turned, inputs.member(0)).into();
            }
            let (input, order) = (inputs.value(0).in_rows(), in_rows(rank));
            match own.rotated(turned) {
                Some(matrix) => Value::filled(&shape, &order, |out| {
                    matrix.linear(
                        AnyIsa::selected(),
                        input.values(),
                        &steps.bind(&shape, &order),
                        out,
                    );
                }),
                None => steps.after(own.product(turned, input.tensor().clone()).into(), &shape),
            }
        });
    with_bias(op, bias, result)
}

/// The product of two dense tensors of one rank, or of any rows with a matrix.
fn dense(lhs: Lazy, rhs: Lazy, bias: Option<Lazy>) -> Lazy {
    let (left, right) = (lhs.shape(), rhs.shape());
    let (rank, own_rank) = (left.num_dims(), right.num_dims());
    let batch =
        if rank == own_rank { broadcast(&left[..rank - 2], &right[..rank - 2]) } else { None };
    let mut shape = left.clone();
    batch.iter().for_each(|batch| shape[..rank - 2].copy_from_slice(batch));
    shape[rank - 1] = right[own_rank - 1];
    let suits = lhs.suits_kernels() && rhs.suits_kernels();
    let threads = if shape.num_elements().saturating_mul(left[rank - 1]) < LARGE {
        Threads::Serial
    } else {
        Threads::Rayon
    };
    let result = shape.clone();
    let op = Op::new(
        (if suits { Kind::Tiles } else { Kind::Closed }, threads),
        vec![lhs, rhs],
        move |inputs, steps| {
            if !suits {
                let [lhs, rhs] = [0, 1].map(|at| inputs.as_it_lies(at));
                let lhs = if rank == own_rank {
                    lhs
                } else {
                    Dispatch::float_reshape(
                        lhs,
                        Shape::new([left[..rank - 1].iter().product(), left[rank - 1]]),
                    )
                };
                return matmul(lhs.into(), rhs.into())
                    .viewed(|product| Dispatch::float_reshape(product, shape.clone()));
            }
            let (lhs, rhs) = (inputs.value(0), inputs.value(1));
            let lhs = if rank == own_rank {
                lhs
            } else {
                lhs.reshaped(&Shape::new([left[..rank - 1].iter().product(), left[rank - 1]]))
            };
            steps.after(matmul(lhs, rhs).reshaped(&shape), &shape)
        },
    );
    with_bias(op, bias, result)
}

/// `left · right`, left as its factors if those take at most half the memory of the result.
fn thin_or_dense(left: Lazy, right: Lazy, is_gradient: bool) -> Float {
    match (&left.shape()[..], &right.shape()[..]) {
        (&[rows, depth], &[_, cols]) if depth > 0 && 2 * depth * (rows + cols) <= rows * cols => {
            Float::Factored(Arc::new(Factored {
                factors: [left, right],
                scale: None,
                is_gradient,
                origin: None,
                product: Default::default(),
            }))
        }
        _ => batched(left, right).unwrap_or_else(|[left, right]| dense(left, right, None)).into(),
    }
}

pub fn product_of(factored: &Factored) -> Lazy {
    let [left, right] = factored.factors.clone();
    let product = dense(left, right, None);
    match factored.scale {
        Some(scale) => times(product.into(), Scalar::Float(scale)).with_shape(factored.shape()),
        None => product,
    }
}

/// Repeats a product over the leading axes that only its weight had.
fn over_batches(product: Lazy, weight: &View) -> Float {
    let (own, batches) = (product.shape(), &weight.shape[..weight.shape.num_dims() - 2]);
    let mut shape = own.clone();
    shape.iter_mut().zip(batches).for_each(|(len, &batch)| *len = batch.max(*len));
    if shape == own { product.into() } else { float_expand(product.into(), shape) }
}

pub fn float_matmul(lhs: Float, rhs: Float) -> Float {
    let transpose = |tensor: Lazy| {
        let rank = tensor.rank();
        swap_dims(tensor, rank - 2, rank - 1)
    };
    if let Some(weight) = operand(&rhs, &lhs) {
        return over_batches(packed(weight, false, lhs.dense(), None), weight);
    }
    if let Some(weight) = operand(&lhs, &rhs) {
        return over_batches(transpose(packed(weight, true, transpose(rhs.dense()), None)), weight);
    }
    let gradient = |tensor: &Float| {
        tensor.factored().filter(|factored| factored.is_gradient).map(scaled_factors)
    };
    match (gradient(&lhs), gradient(&rhs)) {
        (Some([left, right]), _) => thin_or_dense(left, dense(right, rhs.dense(), None), true),
        (_, Some([left, right])) => thin_or_dense(dense(lhs.dense(), left, None), right, true),
        _ => thin_or_dense(lhs.dense(), rhs.dense(), false),
    }
}

pub fn linear(input: Float, weight: Float, bias: Option<Float>) -> Lazy {
    let bias = bias.map(Float::dense);
    if let Some(weight) = operand(&weight, &input) {
        return packed(weight, false, input.dense(), bias);
    }
    let (input, weight) = (input.dense(), weight.dense());
    if input.is_on_flex() {
        dense(input, weight, bias)
    } else {
        member!(linear(input, weight, bias))
    }
}

pub fn linear_x_backward(weight: Float, gradient: Float) -> Lazy {
    linear(gradient, float_swap_dims(weight, 0, 1), None)
}

pub fn linear_weight_backward(input: Float, gradient: Float) -> Float {
    let [input, gradient] = [input, gradient].map(|tensor| {
        let (shape, rank) = (tensor.shape(), tensor.rank());
        reshape(tensor.dense(), Shape::new([shape[..rank - 1].iter().product(), shape[rank - 1]]))
    });
    thin_or_dense(swap_dims(input, 0, 1), gradient, true)
}
