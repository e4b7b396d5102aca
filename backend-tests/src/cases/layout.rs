//! Layout ops, alone and in random chains.

use burn::backend::quantization::QuantScheme;
use burn::backend::{Backend, Slice, TensorMetadata};
use fastrand::Rng;

use super::Cases;
use super::regrouping::{assert_moved, trace};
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

pub fn add<B: Backend>(cases: &mut Cases<B>) {
    for (op, value) in OPS.into_iter().flat_map(|op| VALUES.map(|value| (op, value))) {
        cases.add(format!("{op}::{}", schemes::name(value)), move |on, rng| {
            for scheme in sample(value) {
                for dims in [WHOLE_BLOCKS, SHORT_BLOCKS] {
                    let tensor = on.load(&Dense::uneven(&dims, rng), &scheme).0;
                    apply(on, rng, op, tensor);
                }
            }
        });
    }
}

pub fn add_chains<B: Backend>(cases: &mut Cases<B>) {
    for value in VALUES {
        for (index, scheme) in sample(value).enumerate() {
            let name = format!("{}::seed_{index}", schemes::name(value));
            cases.add(name, move |on, rng| chain(on, rng, &scheme, &OPS));
        }
    }
}

pub fn add_views<B: Backend>(cases: &mut Cases<B>) {
    for value in VALUES {
        cases.add(schemes::name(value), move |on, rng| {
            sample(value).for_each(|scheme| chain(on, rng, &scheme, &VIEWS));
        });
    }
}

fn chain<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: &QuantScheme, ops: &[&str]) {
    let mut tensor = on.load(&Dense::uneven(&WHOLE_BLOCKS, rng), scheme).0;
    for _ in 0..12 {
        let is_large = tensor.shape().num_elements() > MOST_VALUES;
        let op = if is_large { "slice" } else { ops[rng.usize(..ops.len())] };
        tensor = apply(on, rng, op, tensor);
    }
}

/// Runs an op with random arguments, and checks its result.
fn apply<B: Backend>(
    on: &Subject<B>,
    rng: &mut Rng,
    op: &str,
    tensor: B::QuantizedTensorPrimitive,
) -> B::QuantizedTensorPrimitive {
    let (before, mut scheme) = (trace(on, &tensor, 0), tensor.scheme());
    let (dims, rank) = (before.dims.clone(), before.dims.len());
    let axis = rng.usize(..rank);
    let len = dims[axis];

    let (result, expected, arguments) = match op {
        "reshape" => {
            let dims = another_shape(&dims, rng);
            let result = B::q_reshape(tensor, dims.clone().into());
            scheme.reshape_packing_dim(dims.len());
            (
                with_block_of(&mut scheme, result),
                Dense::new(&dims, before.items),
                format!("{dims:?}"),
            )
        }
        "swap_dims" | "permute" => {
            let (mut order, other): (Vec<_>, _) = ((0..rank).collect(), rng.usize(..rank));
            let result = if op == "permute" {
                rng.shuffle(&mut order);
                B::q_permute(tensor, &order)
            } else {
                order.swap(axis, other);
                B::q_swap_dims(tensor, axis, other)
            };
            scheme.permute_dims(&order);
            (result, before.permute(&order), format!("{order:?}"))
        }
        "flip" => {
            let axes: Vec<_> = (0..rank).filter(|&other| other == axis || rng.bool()).collect();
            let flipped = axes.iter().fold(before, |dense, &axis| {
                dense.take(axis, &(0..dims[axis]).rev().collect::<Vec<_>>())
            });
            (B::q_flip(tensor, &axes), flipped, format!("{axes:?}"))
        }
        "expand" => {
            let mut dims: Vec<_> =
                dims.iter().map(|&len| if len == 1 { rng.usize(1..4) } else { len }).collect();
            if rank < 4 {
                dims.insert(0, rng.usize(1..3));
            }
            let result = with_block_of(&mut scheme, B::q_expand(tensor, dims.clone().into()));
            (result, Dense::from_fn(&dims, |at| before.broadcast_at(&at)), format!("{dims:?}"))
        }
        "slice" => {
            let (slices, positions): (Vec<_>, Vec<_>) =
                dims.iter().map(|&len| some_slice(len, rng)).unzip();
            let sliced = positions
                .iter()
                .enumerate()
                .fold(before, |dense, (axis, positions)| dense.take(axis, positions));
            (B::q_slice(tensor, &slices), sliced, format!("{slices:?}"))
        }
        "select" => {
            let positions: Vec<_> = (0..rng.usize(1..=len + 1)).map(|_| rng.usize(..len)).collect();
            let indices = on.indices(&Dense::new(&[positions.len()], positions.clone()));
            (
                B::q_select(tensor, axis, indices),
                before.take(axis, &positions),
                format!("{axis}, {positions:?}"),
            )
        }
        "gather" => {
            let mut dims = dims.clone();
            dims[axis] = rng.usize(1..=len + 1);
            let positions = Dense::from_fn(&dims, |_| rng.usize(..len));
            (
                B::q_gather(axis, tensor, on.indices(&positions)),
                before.gather(axis, &positions),
                format!("{axis}"),
            )
        }
        "cat" => {
            // Under two levels, blocks only stay whole between tensors of one global scale.
            let other = match scheme.num_levels() {
                2 => B::q_flip(tensor.clone(), &[axis]),
                _ => on.load(&Dense::uneven(&dims, rng), &scheme).0,
            };
            let joined = before.cat(&trace(on, &other, 1), axis);
            (B::q_cat(vec![tensor, other], axis), joined, format!("{axis}"))
        }
        _ => {
            let positions: Vec<_> = (0..len).cycle().take(3 * len).collect();
            (B::q_repeat_dim(tensor, axis, 3), before.take(axis, &positions), format!("{axis}"))
        }
    };
    let what = format!("{op}({arguments}) on {dims:?}");
    assert_eq!(result.scheme(), scheme, "{what}");
    assert_moved(on, &result, &expected, &what);
    result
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
