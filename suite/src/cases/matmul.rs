//! `q_matmul` against an f64 product with the decoded operands.

use burn::backend::quantization::{QuantScheme, QuantValue};
use burn::backend::{Backend, FloatDType, TensorMetadata, TensorPrimitive};
use fastrand::Rng;

use super::{Cases, add_all};
use crate::Extension::{EmptyTensors, ExactProducts, ShortBlocks};
use crate::compare::assert_same;
use crate::dense::Dense;
use crate::schemes::{self, VALUES, per_block, per_tensor, sample};
use crate::subject::Subject;

/// The error allowed, as a share of Σ|a||b|.
pub fn tolerance<B: Backend>(on: &Subject<B>) -> f64 {
    if on.has(ExactProducts) { 1e-5 } else { 2f64.powi(-7) }
}

/// An operand's shape, its scheme if it is quantized, and the order that its axes are stored in.
type Operand<'a> = (&'a [usize], Option<QuantScheme>, &'a [usize]);

const PLAIN: &[usize] = &[0, 1, 2];
const TURNED: &[usize] = &[0, 2, 1];

pub fn add<B: Backend>(cases: &mut Cases<'_, B>) {
    for value in VALUES {
        for (side, left, right) in
            [("right", false, true), ("left", true, false), ("both", true, true)]
        {
            for (orientation, order) in [("plain", PLAIN), ("transposed", TURNED)] {
                let name = format!("{side}::{orientation}::{}", schemes::name(value));
                cases.add(&[ExactProducts], &name, move |on, rng| {
                    on.each(sample(value), |scheme| {
                        let [left, right] = [left, right].map(|packed| packed.then_some(scheme));
                        check(on, rng, (&[2, 4, 16], left, order), (&[2, 16, 32], right, order));
                    });
                });
            }
        }
    }
    add_all!(cases.add(&[ExactProducts]): non_square_weights, a_batch_axis_innermost, many_rows);
    add_all!(cases.add(&[ExactProducts, ShortBlocks]): batches_broadcast, ragged_shapes);
    add_all!(cases.add_only(&[ExactProducts, EmptyTensors]): empty_operands);
    // The output is rounded once, to half a unit in its last place.
    for (dtype, rounding) in [(FloatDType::F16, 2f64.powi(-11)), (FloatDType::BF16, 2f64.powi(-8))]
    {
        cases.add_in(dtype, &[ExactProducts], "half_type", move |on, rng| {
            half_type(on, rng, dtype, rounding)
        });
    }
}

fn operand<B: Backend>(
    on: &Subject<B>,
    rng: &mut Rng,
    (dims, scheme, order): Operand<'_>,
) -> (TensorPrimitive<B>, Dense) {
    // Every order here is its own inverse.
    let mut stored = Dense::uneven(&order.iter().map(|&axis| dims[axis]).collect::<Vec<_>>(), rng);
    if scheme.is_some_and(|scheme| scheme.size_bits_value() == 2) {
        // Two bits would turn most uneven values into zeros, which test nothing.
        stored
            .items
            .iter_mut()
            .for_each(|value| *value = value.signum() * (0.7 + 0.3 * value.abs().tanh()));
    }
    let moved = !order.is_sorted();
    match scheme {
        Some(scheme) => {
            let mut tensor = on.load(&stored, &scheme).0;
            if moved {
                on.doing_to(&format!("q_permute with {order:?}"), &tensor);
                tensor = B::q_permute(tensor, order);
            }
            // A permutation may round, and that is for the layout cases to judge.
            let values = on.values(&tensor);
            (TensorPrimitive::QFloat(tensor), values)
        }
        None => (
            TensorPrimitive::Float(B::float_permute(on.floats(&stored), order)),
            stored.permute(order),
        ),
    }
}

#[track_caller]
pub fn assert_product(actual: &Dense, lhs: &Dense, rhs: &Dense, tolerance: f64) {
    let rank = lhs.dims.len();
    let mut dims: Vec<_> =
        lhs.dims.iter().zip(&rhs.dims).map(|(&a, &b)| if a == 1 { b } else { a }).collect();
    (dims[rank - 2], dims[rank - 1]) = (lhs.dims[rank - 2], rhs.dims[rank - 1]);
    assert_same("the shape", &actual.dims, &dims);

    let (k, n) = (lhs.dims[rank - 1], dims[rank - 1]);
    let first = |operand: &Dense, at: &[usize], summed: usize| {
        let own = at.iter().zip(&operand.dims).enumerate();
        own.fold(0, |index, (axis, (at, len))| {
            index * len + if axis == summed { 0 } else { at % len }
        })
    };
    let expected = Dense::from_fn(&dims, |at| {
        let (a, b) = (first(lhs, &at, rank - 1), first(rhs, &at, rank - 2));
        let terms = (0..k).map(|i| f64::from(lhs.items[a + i]) * f64::from(rhs.items[b + i * n]));
        terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
    });
    assert!(
        k == 0
            || 2 * expected.items.iter().filter(|(sum, _)| *sum == 0.0).count()
                <= expected.items.len(),
        "the case is mostly zeros"
    );
    for (index, (&actual, (sum, size))) in actual.items.iter().zip(expected.items).enumerate() {
        assert!(
            (f64::from(actual) - sum).abs() <= tolerance * size,
            "output {index}: expected {sum} ± {}, got {actual}",
            tolerance * size
        );
    }
}

#[track_caller]
fn check<B: Backend>(on: &Subject<B>, rng: &mut Rng, lhs: Operand<'_>, rhs: Operand<'_>) {
    let ((left, left_values), (right, right_values)) =
        (operand(on, rng, lhs), operand(on, rng, rhs));
    let (dims, scheme, _) = if rhs.1.is_some() { rhs } else { lhs };
    let op = format!("q_matmul of {lhs:?} by {rhs:?} (shape, scheme, order of axes)");
    on.doing(&op, &scheme.expect("an operand is quantized"), dims);
    let TensorPrimitive::Float(output) = B::q_matmul(left, right) else {
        panic!("without propagation: expected a float product, got a quantized one");
    };
    assert_product(&on.read(output), &left_values, &right_values, tolerance(on));
}

fn batches_broadcast<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let (order, scheme) = (&[0, 1, 2, 3], Some(per_block(QuantValue::Q4S, &[2, 1, 8])));
    let batches =
        [([2, 1], [1, 1]), ([1, 1], [3, 2]), ([3, 1], [1, 2]), ([3, 2], [3, 1]), ([2, 4], [2, 4])];
    let sides = [(None, scheme), (scheme, None), (scheme, scheme)];
    let products = batches.into_iter().flat_map(|batch| sides.map(|side| (batch, side)));
    on.each(products, |((lhs, rhs), (left, right))| {
        let (lhs, rhs) = ([lhs[0], lhs[1], 3, 16], [rhs[0], rhs[1], 16, 8]);
        check(on, rng, (&lhs, left, order), (&rhs, right, order));
    });
}

fn ragged_shapes<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let shapes =
        [(48, 4, 50), (48, 33, 50), (48, 96, 1), (1040, 4, 50), (1040, 33, 1), (1040, 96, 1)];
    let weights = [(&[16][..], PLAIN), (&[16], TURNED), (&[16, 1], PLAIN)];
    let products = shapes.into_iter().flat_map(|shape| weights.map(|weight| (shape, weight)));
    on.each(products, |((k, n, rows), (block, order))| {
        let scheme = Some(per_block(QuantValue::Q8S, block));
        check(on, rng, (&[1, rows, k], None, PLAIN), (&[1, k, n], scheme, order));
    });
}

fn non_square_weights<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let scheme = Some(per_block(QuantValue::Q4F, &[32]));
    for ((k, n), rows) in [((64, 96), 1), ((64, 96), 2), ((256, 32), 1), ((256, 32), 2)] {
        for order in [PLAIN, TURNED] {
            check(on, rng, (&[2, rows, k], None, PLAIN), (&[1, k, n], scheme, order));
        }
    }
}

fn a_batch_axis_innermost<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let scheme = Some(per_block(QuantValue::Q4S, &[2]));
    check(on, rng, (&[4, 3, 20], None, PLAIN), (&[4, 20, 18], scheme, &[2, 1, 0]));
}

/// More rows than a 16-bit index or an axis of a GPU's grid holds.
fn many_rows<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let scheme = Some(per_tensor(QuantValue::Q8S));
    check(on, rng, (&[66_000, 4], None, &[0, 1]), (&[4, 2], scheme, &[0, 1]));
    check(
        on,
        rng,
        (&[600, 8], Some(per_block(QuantValue::Q8S, &[3, 4])), &[0, 1]),
        (&[8, 4], scheme, &[0, 1]),
    );
}

fn half_type<B: Backend>(on: &Subject<B>, rng: &mut Rng, dtype: FloatDType, rounding: f64) {
    let (weight, decoded) =
        on.load(&Dense::uneven(&[64, 32], rng), &per_block(QuantValue::Q8S, &[32]));
    let input = B::float_cast(on.floats(&Dense::uneven(&[3, 64], rng)), dtype);
    on.doing_to(&format!("q_matmul by an input in {dtype:?}"), &weight);
    let output =
        B::q_matmul(TensorPrimitive::Float(input.clone()), TensorPrimitive::QFloat(weight.clone()));
    assert_same("the type", output.dtype(), dtype.into());
    assert_product(&on.read(output.tensor()), &on.read(input), &decoded, tolerance(on) + rounding);
}

fn empty_operands<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let scheme = Some(per_block(QuantValue::Q8S, &[4]));
    for (batch, rows, k, n) in [(1, 0, 8, 4), (1, 3, 0, 4), (1, 3, 8, 0), (0, 3, 8, 4)] {
        for (left, right) in [(None, scheme), (scheme, None), (scheme, scheme)] {
            check(on, rng, (&[1, rows, k], left, PLAIN), (&[batch, k, n], right, PLAIN));
        }
    }
}
