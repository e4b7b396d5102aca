//! Layout ops, alone and in random chains.

use core::fmt::Debug;

use burn::backend::quantization::QuantScheme;
use burn::backend::tensor::QuantizedTensor;
use burn::backend::{Backend, Slice, TensorMetadata};
use fastrand::Rng;

use super::Cases;
use super::regrouping::{Traced, assert_moved, trace};
use crate::Extension::{self, KeptBlocks, ShortBlocks};
use crate::case::unsupported;
use crate::compare::assert_same;
use crate::dense::Dense;
use crate::schemes::{self, SHORT_BLOCKS, VALUES, WHOLE_BLOCKS, sample};
use crate::subject::Subject;

const OPS: [&str; 10] = [
    "reshape",
    "swap_dims",
    "permute",
    "flip",
    "expand",
    "slice",
    "select",
    "gather",
    "cat",
    "repeat_dim",
];

/// The ops that keep the rank, and that every way into a backend passes on.
const VIEWS: [&str; 5] = ["swap_dims", "permute", "flip", "slice", "select"];

/// Chains slice a tensor that has grown past this.
const MOST_VALUES: usize = 400;

/// The arguments drawn, at most, in search of a result whose blocks are all whole.
const DRAWS: usize = 40;

pub const STRICTER: &[Extension] = &[KeptBlocks, ShortBlocks];

pub fn add<B: Backend>(cases: &mut Cases<'_, B>) {
    for (op, value) in OPS.into_iter().flat_map(|op| VALUES.map(|value| (op, value))) {
        cases.add(STRICTER, &format!("{op}::{}", schemes::name(value)), move |on, rng| {
            let shapes = [WHOLE_BLOCKS, SHORT_BLOCKS];
            let operands = sample(value).flat_map(|scheme| shapes.map(|dims| (scheme, dims)));
            on.each(operands, |(scheme, dims)| {
                let tensor = on.load(&Dense::uneven(&dims, rng), &scheme).0;
                apply(on, rng, op, &tensor).unwrap_or_else(|| unsupported());
            });
        });
    }
}

pub fn add_chains<B: Backend>(cases: &mut Cases<'_, B>) {
    for value in VALUES {
        for (index, scheme) in sample(value).enumerate() {
            let name = format!("{}::seed_{index}", schemes::name(value));
            cases.add(STRICTER, &name, move |on, rng| chain(on, rng, &scheme, &OPS));
        }
    }
}

pub fn add_views<B: Backend>(cases: &mut Cases<'_, B>) {
    for value in VALUES {
        cases.add(STRICTER, &schemes::name(value), move |on, rng| {
            on.each(sample(value), |scheme| chain(on, rng, &scheme, &VIEWS));
        });
    }
}

fn chain<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: &QuantScheme, ops: &[&str]) {
    let mut tensor = on.load(&Dense::uneven(&WHOLE_BLOCKS, rng), scheme).0;
    for _ in 0..12 {
        let is_large = tensor.shape().num_elements() > MOST_VALUES;
        let op = if is_large { "slice" } else { ops[rng.usize(..ops.len())] };
        tensor = apply(on, rng, op, &tensor).unwrap_or(tensor);
    }
}

/// An op with its arguments, and what it must give.
struct Call<'a, B: Backend> {
    arguments: String,
    expected: Dense<Traced>,
    scheme: QuantScheme,
    run: Box<dyn FnOnce(QuantizedTensor<B>) -> QuantizedTensor<B> + 'a>,
}

impl<'a, B: Backend> Call<'a, B> {
    fn new<A: Debug + 'a>(
        arguments: A,
        expected: Dense<Traced>,
        scheme: QuantScheme,
        run: impl FnOnce(QuantizedTensor<B>, A) -> QuantizedTensor<B> + 'a,
    ) -> Self {
        let text = format!("{arguments:?}");
        Self { arguments: text, expected, scheme, run: Box::new(|tensor| run(tensor, arguments)) }
    }
}

/// Runs an op with random arguments whose result the backend can hold, and checks that result.
fn apply<B: Backend>(
    on: &Subject<B>,
    rng: &mut Rng,
    op: &str,
    tensor: &QuantizedTensor<B>,
) -> Option<QuantizedTensor<B>> {
    let before = trace(on, tensor, 0);
    let mut calls = (0..DRAWS).map(|_| draw(on, rng, op, tensor, before.clone()));
    let Call { arguments, expected, mut scheme, run } =
        calls.find(|call| on.can_hold(&call.scheme, &call.expected.dims))?;
    on.doing_to(&format!("q_{op} with {arguments}"), tensor);
    let mut result = run(tensor.clone());
    if ["reshape", "expand"].contains(&op) {
        result = with_block_of(&mut scheme, result);
    }
    assert_same("the type of the codes", result.scheme().value, scheme.value);
    if on.has(KeptBlocks) {
        assert_same("the scheme", result.scheme(), scheme);
    }
    assert_moved(on, &result, &expected);
    Some(result)
}

fn draw<'a, B: Backend>(
    on: &'a Subject<B>,
    rng: &mut Rng,
    op: &str,
    tensor: &QuantizedTensor<B>,
    before: Dense<Traced>,
) -> Call<'a, B> {
    let (mut dims, rank, mut scheme) = (before.dims.clone(), before.dims.len(), tensor.scheme());
    let axis = rng.usize(..rank);
    let len = dims[axis];
    match op {
        "reshape" => {
            let dims = another_shape(&dims, rng);
            scheme.reshape_packing_dim(dims.len());
            let expected = Dense::new(&dims, before.items);
            Call::new(dims, expected, scheme, |tensor, dims| B::q_reshape(tensor, dims.into()))
        }
        "swap_dims" => {
            let (mut order, other) = (Vec::from_iter(0..rank), rng.usize(..rank));
            order.swap(axis, other);
            scheme.permute_dims(&order);
            let expected = before.permute(&order);
            Call::new((axis, other), expected, scheme, |tensor, (a, b)| {
                B::q_swap_dims(tensor, a, b)
            })
        }
        "permute" => {
            let mut order = Vec::from_iter(0..rank);
            rng.shuffle(&mut order);
            scheme.permute_dims(&order);
            let expected = before.permute(&order);
            Call::new(order, expected, scheme, |tensor, order| B::q_permute(tensor, &order))
        }
        "flip" => {
            let axes: Vec<_> = (0..rank).filter(|&other| other == axis || rng.bool()).collect();
            let flipped = axes.iter().fold(before, |dense, &axis| {
                dense.take(axis, &Vec::from_iter((0..dims[axis]).rev()))
            });
            Call::new(axes, flipped, scheme, |tensor, axes| B::q_flip(tensor, &axes))
        }
        "expand" => {
            dims.iter_mut().filter(|len| **len == 1).for_each(|len| *len = rng.usize(1..4));
            if rank < 4 {
                dims.insert(0, rng.usize(1..3));
            }
            let expected = Dense::from_fn(&dims, |at| before.broadcast_at(&at));
            Call::new(dims, expected, scheme, |tensor, dims| B::q_expand(tensor, dims.into()))
        }
        "slice" => {
            let (slices, positions): (Vec<_>, Vec<_>) =
                dims.iter().map(|&len| some_slice(len, rng)).unzip();
            let axes = positions.iter().enumerate();
            let sliced = axes.fold(before, |dense, (axis, positions)| dense.take(axis, positions));
            Call::new(slices, sliced, scheme, |tensor, slices| B::q_slice(tensor, &slices))
        }
        "select" => {
            let positions: Vec<_> = (0..rng.usize(1..=len + 1)).map(|_| rng.usize(..len)).collect();
            let expected = before.take(axis, &positions);
            Call::new((axis, positions), expected, scheme, |tensor, (axis, positions)| {
                B::q_select(tensor, axis, on.indices(&Dense::new(&[positions.len()], positions)))
            })
        }
        "gather" => {
            dims[axis] = rng.usize(1..=len + 1);
            let positions = Dense::from_fn(&dims, |_| rng.usize(..len));
            Call::new(axis, before.gather(axis, &positions), scheme, move |tensor, axis| {
                B::q_gather(axis, tensor, on.indices(&positions))
            })
        }
        "cat" => {
            // Under two levels, blocks only stay whole between tensors of one global scale.
            let other = match scheme.num_levels() {
                1 if on.can_hold(&scheme, &dims) => on.load(&Dense::uneven(&dims, rng), &scheme).0,
                _ => tensor.clone(),
            };
            let joined = before.cat(&trace(on, &other, 1), axis);
            Call::new(axis, joined, scheme, |tensor, axis| B::q_cat(vec![tensor, other], axis))
        }
        _ => {
            let repeated = before.take(axis, &Vec::from_iter((0..len).cycle().take(3 * len)));
            Call::new((axis, 3), repeated, scheme, |tensor, (axis, times)| {
                B::q_repeat_dim(tensor, axis, times)
            })
        }
    }
}

/// An op that changes the rank may give the block any shape that its data can carry.
fn with_block_of<T: TensorMetadata>(scheme: &mut QuantScheme, result: T) -> T {
    if let (Some(old), Some(new)) = (scheme.block_scale(), result.scheme().block_size()) {
        *scheme = scheme.per_block(new.as_slice(), old.dtype);
    }
    result
}

/// The same number of values: with an axis of length one added, or factored anew.
fn another_shape(dims: &[usize], rng: &mut Rng) -> Vec<usize> {
    let mut shape = dims.to_vec();
    if dims.len() < 4 && rng.usize(..4) == 0 {
        shape.insert(rng.usize(..=dims.len()), 1);
        return shape;
    }
    shape = vec![dims.iter().product()];
    for _ in 0..rng.usize(..4) {
        let divisors: Vec<_> =
            (1..=shape[0]).filter(|&divisor| shape[0].is_multiple_of(divisor)).collect();
        let divisor = divisors[rng.usize(..divisors.len())];
        shape[0] /= divisor;
        shape.push(divisor);
    }
    shape
}

/// A whole axis, half of one, or any range with any step, with the positions that it takes.
fn some_slice(len: usize, rng: &mut Rng) -> (Slice, Vec<usize>) {
    let start = rng.usize(..len);
    let (range, step) = match rng.usize(..3) {
        0 => (0..len, 1),
        1 => (len / 2..len, 1),
        _ => (start..rng.usize(start + 1..=len), [1, 2, -1, -3][rng.usize(..4)]),
    };
    let slice = Slice::with_step(range.start as isize, Some(range.end as isize), step);
    let stride = step.unsigned_abs();
    (
        slice,
        if step > 0 {
            range.step_by(stride).collect()
        } else {
            range.rev().step_by(stride).collect()
        },
    )
}
