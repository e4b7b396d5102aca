//! Batched products, and attention as two of them with a softmax between.

use burn::backend::ops::{AttentionModuleOptions, ModuleOps};
use burn::backend::{Shape, TensorMetadata};
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::dense::{Curve, Operator, Products, Step, Strided};

use super::chain::{broadcast, rounded};
use super::matmul::SMALL_OPERAND;
use crate::device::engine::{Chain, Epilogue, Kind, Lazy, Op, Threads, Value, in_rows, member};
use crate::device::float::Float;

/// With fewer rows, laying out the right operand costs more than the product.
const FEW_ROWS: usize = 4;
/// The same for one large matrix, which every thread lays out.
const ROWS_FOR_A_WEIGHT: usize = 96;
/// A right operand with two long sides is a weight, which Flex cuts into better pieces.
const LONG_SIDE: usize = 512;

/// The shape of the product, if the batched kernel takes it.
fn shape_of(lhs: &Lazy, rhs: &Lazy) -> Option<Shape> {
    let (left, right) = (lhs.shape(), rhs.shape());
    let (&[ref batch @ .., rows, depth], &[ref other @ .., own_depth, cols]) =
        (&left[..], &right[..])
    else {
        return None;
    };
    let suits = lhs.suits_kernels()
        && rhs.suits_kernels()
        && lhs.dtype() == rhs.dtype()
        && depth == own_depth;
    let is_fast = !batch.is_empty() && rows >= FEW_ROWS && depth.min(cols) <= LONG_SIDE;
    let is_weight = other.iter().all(|&len| len == 1) && depth * cols > SMALL_OPERAND;
    let is_fast = is_fast && !(is_weight && lhs.len() < ROWS_FOR_A_WEIGHT * depth);
    let batch = broadcast(batch, other).filter(|_| suits && is_fast)?;
    Some([&batch[..], &[rows, cols]].concat().into())
}

/// Its matrices, one for each of `batch`. If it has fewer heads than that, neighbours share one.
fn matrices<'a>(value: &'a Value, batch: &[usize], group: usize) -> Strided<'a, f32> {
    let (own, rank) = (value.shape(), batch.len() + 2);
    let mut view = value.strided(&[batch, &own[rank - 2..]].concat(), &in_rows(rank));
    let (heads, stride) = (rank - 3, view.strides[rank - 3]);
    let is_shared = own[heads] < batch[heads];
    view.dims.splice(heads..=heads, [batch[heads] / group, group]);
    view.strides
        .splice(heads..=heads, if is_shared { [stride, 0] } else { [stride * group, stride] });
    view
}

fn with_contiguous_rows(value: Value) -> Value {
    let (shape, value) = (value.shape(), value.readable());
    let is_so = value
        .strided::<f32>(&shape, &in_rows(shape.num_dims()))
        .strides
        .last()
        .is_some_and(|&stride| stride == 1);
    if is_so { value } else { value.in_rows() }
}

/// `steps(query · keys) · values`, where the keys have been turned.
fn fused(
    operands: [Lazy; 3],
    scores: Shape,
    Chain { steps, operands: own }: Chain,
    (group, causal): (usize, Option<isize>),
) -> Lazy {
    let (dtype, rank, count) = (operands[0].dtype(), scores.num_dims(), own.len());
    let mut shape = scores.clone();
    shape[rank - 1] = operands[2].shape()[rank - 1];
    let (inputs, result) = (operands.into_iter().chain(own).collect(), shape.clone());
    let op = Op::new((Kind::Tiles, Threads::Own), inputs, move |inputs, after| {
        let (query, [keys, values]) =
            (with_contiguous_rows(inputs.value(0)), [1, 2].map(|at| inputs.value(at).readable()));
        let operands = (3..3 + count).map(|at| inputs.value(at).readable()).collect();
        let (between, order) = (Epilogue { steps: steps.clone(), operands }, in_rows(rank));
        let [left, right, values] =
            [&query, &keys, &values].map(|one| matrices(one, &scores[..rank - 2], group));
        let then = Some((values, after.bind(&shape, &order)));
        let products = Products { left, right, steps: between.bind(&scores, &order), then, causal };
        Value::filled(&shape, &order, |out| products.run(AnyIsa::selected(), out))
    });
    op.with_chain(rounded([], dtype)).defer(Some(dtype)).with_shape(result)
}

/// The product, if the batched kernel takes it. After a softmax it joins the product that made the scores.
#[allow(clippy::result_large_err)]
pub(super) fn batched(lhs: Lazy, rhs: Lazy) -> Result<Lazy, [Lazy; 2]> {
    let Some(shape) = shape_of(&lhs, &rhs) else { return Err([lhs, rhs]) };
    let (dtype, batch) = (lhs.dtype(), shape.num_dims() - 2);
    let is_scores = |op: &Op| {
        op.chain.steps.iter().any(Step::needs_whole_rows) && op.inputs[0].dtype() == dtype
    };
    if let Some(op) =
        lhs.op(Kind::Product).filter(|op| is_scores(op) && lhs.shape()[..batch] == shape[..batch])
    {
        lhs.absorb();
        return Ok(fused(
            [op.inputs[0].clone(), op.inputs[1].clone(), rhs],
            lhs.shape(),
            op.chain,
            (1, None),
        ));
    }
    let result = shape.clone();
    let op = Op::new((Kind::Product, Threads::Own), vec![lhs, rhs], move |inputs, steps| {
        let (lhs, rhs, order) =
            (with_contiguous_rows(inputs.value(0)), inputs.value(1).readable(), in_rows(batch + 2));
        let [left, right] = [&lhs, &rhs].map(|one| matrices(one, &shape[..batch], 1));
        let products =
            Products { left, right, steps: steps.bind(&shape, &order), then: None, causal: None };
        Value::filled(&shape, &order, |out| products.run(AnyIsa::selected(), out))
    });
    Ok(op.with_chain(rounded([], dtype)).defer(Some(dtype)).with_shape(result))
}

pub fn attention(
    query: Float,
    key: Float,
    value: Float,
    mask: Option<Lazy>,
    bias: Option<Float>,
    options: AttentionModuleOptions,
) -> Lazy {
    let ([query, key, value], bias) =
        ([query, key, value].map(Float::dense), bias.map(Float::dense));
    let ([batch, heads, tokens, size], [_, shared, keys, _]) =
        (query.shape().dims(), key.shape().dims());
    let scores = Shape::new([batch, heads, tokens, keys]);
    let is_alike = |one: &Lazy| one.suits_kernels() && one.dtype() == query.dtype();
    let suits = [&query, &key, &value].into_iter().chain(&bias).all(is_alike)
        && mask
            .iter()
            .chain(&bias)
            .all(|one| broadcast(&scores, &one.shape()).as_ref() == Some(&scores))
        && key.shape()[..] == [batch, shared, keys, size]
        && value.shape()[..3] == [batch, shared, keys]
        && heads.is_multiple_of(shared)
        && tokens >= FEW_ROWS
        && options.softcap.is_none_or(|cap| cap > 0.0);
    if !suits {
        return member!(Rayon attention(query, key, value, mask, bias, options));
    }
    let mut chain = Chain::default();
    chain.push(Step::Number(
        Operator::Multiply,
        options.scale.unwrap_or((size as f64).powf(-0.5)) as f32,
    ));
    if let Some(cap) = options.softcap.map(|cap| cap as f32) {
        let steps = [
            Step::Number(Operator::Divide, cap),
            Step::Curve(Curve::Tanh),
            Step::Number(Operator::Multiply, cap),
        ];
        steps.into_iter().for_each(|step| chain.push(step));
    }
    let hidden = mask.map(|mask| Step::Fill(mask, f32::NEG_INFINITY));
    let steps = hidden.into_iter().chain(bias.map(|bias| Step::Combine(Operator::Add, bias)));
    steps.chain([Step::Softmax { or_zeros: true }]).for_each(|step| chain.push(step));
    let causal = options.is_causal.then(|| options.causal_alignment.offset(tokens, keys) as isize);
    fused(
        [query, super::views::swap_dims(key, 2, 3), value],
        scores,
        chain,
        (heads / shared, causal),
    )
}
