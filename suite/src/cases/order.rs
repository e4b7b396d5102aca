//! Extremes and sorting follow the values, not the codes.

use burn::backend::quantization::QuantScheme;
use burn::backend::tensor::QuantizedTensor;
use burn::backend::{Backend, TensorMetadata};
use fastrand::Rng;

use super::Cases;
use super::layout::STRICTER;
use super::regrouping::{Traced, assert_moved, trace};
use crate::Extension::KeptBlocks;
use crate::case::unsupported;
use crate::compare::assert_near;
use crate::dense::Dense;
use crate::oracle::Levels;
use crate::schemes::{self, VALUES, WHOLE_BLOCKS, sample};
use crate::subject::{INDEX, Subject};

pub fn add<B: Backend>(cases: &mut Cases<'_, B>) {
    type Check<B> = fn(&Subject<B>, &mut Rng, QuantScheme);
    let checks: [(_, Check<B>); 4] = [
        ("along_an_axis", along_an_axis),
        ("overall", overall),
        ("sort", sort),
        ("magnitudes", magnitudes),
    ];
    for ((name, check), value) in
        checks.into_iter().flat_map(|check| VALUES.map(|value| (check, value)))
    {
        cases.add(STRICTER, &format!("{name}::{}", schemes::name(value)), move |on, rng| {
            on.each(sample(value), |scheme| check(on, rng, scheme));
        });
    }
}

/// The first `count` values of each line along `axis`, once sorted.
fn sorted(values: &Dense, axis: usize, descending: bool, count: usize) -> Dense {
    let mut dims = values.dims.clone();
    dims[axis] = count;
    Dense::from_fn(&dims, |mut at| {
        let (rank, len) = (at[axis], values.dims[axis]);
        let value_at = |position| {
            at[axis] = position;
            values.at(&at)
        };
        let mut line: Vec<_> = (0..len).map(value_at).collect();
        line.sort_by(f32::total_cmp);
        line[if descending { len - 1 - rank } else { rank }]
    })
}

/// Equal values may come in any order, so positions are judged by the values that they name.
#[track_caller]
fn assert_names(values: &Dense, axis: usize, positions: &Dense<usize>, expected: &Dense) {
    assert_near(&values.gather(axis, positions).items, &expected.items, |_| 0.0);
}

/// Burn's defaults compose some ops of several moves, and the contract lets each of those round.
#[track_caller]
fn assert_composed<B: Backend>(
    on: &Subject<B>,
    result: &QuantizedTensor<B>,
    expected: &Dense<Traced>,
    source: &Dense,
) {
    if on.has(KeptBlocks) {
        return assert_moved(on, result, expected);
    }
    let levels = Levels::of(result.scheme().value);
    let peak = source.items.iter().fold(0.0, |peak, value| value.abs().max(peak));
    let coarsest_step = levels.step(levels.highest()) * peak / levels.highest();
    let expected = Vec::from_iter(expected.items.iter().map(|traced| traced.value));
    assert_near(&on.values(result).items, &expected, |_| 2.0 * coarsest_step);
}

fn along_an_axis<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    let (tensor, values) = on.load(&Dense::uneven(&WHOLE_BLOCKS, rng), &scheme);
    for (axis, largest) in [(2, true), (2, false), (1, true), (0, false)] {
        let (expected, name) =
            (sorted(&values, axis, largest, 1), if largest { "max" } else { "min" });
        on.doing_to(&format!("q_arg{name} along {axis}"), &tensor);
        let arg = if largest { B::q_argmax } else { B::q_argmin }(tensor.clone(), axis, INDEX);
        assert_names(&values, axis, &on.read_indices(arg), &expected);
        if on.can_hold(&scheme, &expected.dims) {
            on.doing_to(&format!("q_{name}_dim_with_indices along {axis}"), &tensor);
            let op = if largest { B::q_max_dim_with_indices } else { B::q_min_dim_with_indices };
            let (extremes, indices) = op(tensor.clone(), axis, INDEX);
            let indices = on.read_indices(indices);
            assert_names(&values, axis, &indices, &expected);
            assert_moved(on, &extremes, &trace(on, &tensor, 0).gather(axis, &indices));
        }
    }
}

fn overall<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    if !on.can_hold(&scheme, &[1]) {
        unsupported();
    }
    let (tensor, values) = on.load(&Dense::uneven(&WHOLE_BLOCKS, rng), &scheme);
    let mut all = trace(on, &tensor, 0).items;
    all.sort_by(|a, b| a.value.total_cmp(&b.value));
    on.doing_to("q_min", &tensor);
    assert_composed(on, &B::q_min(tensor.clone()), &Dense::new(&[1], [all[0]]), &values);
    on.doing_to("q_max", &tensor);
    assert_composed(on, &B::q_max(tensor), &Dense::new(&[1], [all[all.len() - 1]]), &values);
}

fn sort<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    let (tensor, values) = on.load(&Dense::uneven(&WHOLE_BLOCKS, rng), &scheme);
    let (axis, descending) = (rng.usize(1..3), rng.bool());
    let in_order = sorted(&values, axis, descending, values.dims[axis]);
    on.doing_to(&format!("q_argsort along {axis}, descending: {descending}"), &tensor);
    let order = on.read_indices(B::q_argsort(tensor.clone(), axis, descending, INDEX));
    assert_names(&values, axis, &order, &in_order);

    let check = |(result, indices), expected: &Dense| {
        let indices = on.read_indices(indices);
        assert_names(&values, axis, &indices, expected);
        (result, trace(on, &tensor, 0).gather(axis, &indices))
    };
    on.doing_to(&format!("q_sort_with_indices along {axis}, descending: {descending}"), &tensor);
    let (result, expected) =
        check(B::q_sort_with_indices(tensor.clone(), axis, descending, INDEX), &in_order);
    assert_moved(on, &result, &expected);
    let top = sorted(&values, axis, true, 3);
    if on.can_hold(&scheme, &top.dims) {
        on.doing_to(&format!("q_topk_with_indices of 3 along {axis}"), &tensor);
        let (result, expected) =
            check(B::q_topk_with_indices(tensor.clone(), axis, 3, INDEX), &top);
        assert_composed(on, &result, &expected, &values);
    }
}

/// The lowest level of a full range has no positive twin, so `abs` must not clip it.
fn magnitudes<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    let tensor = on.load(&Dense::uneven(&WHOLE_BLOCKS, rng), &scheme).0;
    let mut expected = trace(on, &tensor, 0);
    expected.items.iter_mut().for_each(|traced| *traced = traced.changed_to(traced.value.abs()));
    on.doing_to("q_abs", &tensor);
    assert_moved(on, &B::q_abs(tensor.clone()), &expected);
    if on.can_hold(&scheme, &[1]) {
        let largest = expected.items.iter().max_by(|a, b| a.value.total_cmp(&b.value)).unwrap();
        on.doing_to("q_max_abs", &tensor);
        let (values, result) = (on.values(&tensor), B::q_max_abs(tensor));
        // Burn's default keeps the value's sign.
        let keeps_sign = !on.has(KeptBlocks) && on.values(&result).items[0] < 0.0;
        let largest = if keeps_sign { largest.changed_to(-largest.value) } else { *largest };
        assert_composed(on, &result, &Dense::new(&[1], [largest]), &values);
    }
}
