//! Extremes and sorting follow the values, not the codes.

use burn::backend::Backend;
use burn::backend::quantization::QuantScheme;
use fastrand::Rng;

use super::Cases;
use super::regrouping::{assert_moved, trace};
use crate::dense::Dense;
use crate::schemes::{self, VALUES, WHOLE_BLOCKS, sample};
use crate::subject::{INDEX, Subject};

pub fn add<B: Backend>(cases: &mut Cases<B>) {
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
        cases.add(format!("{name}::{}", schemes::name(value)), move |on, rng| {
            sample(value).for_each(|scheme| check(on, rng, scheme))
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

fn along_an_axis<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    let (tensor, values) = on.load(&Dense::uneven(&WHOLE_BLOCKS, rng), &scheme);
    for (axis, largest) in [(2, true), (2, false), (1, true), (0, false)] {
        let (arg, (extremes, indices)) = match largest {
            true => (
                B::q_argmax(tensor.clone(), axis, INDEX),
                B::q_max_dim_with_indices(tensor.clone(), axis, INDEX),
            ),
            false => (
                B::q_argmin(tensor.clone(), axis, INDEX),
                B::q_min_dim_with_indices(tensor.clone(), axis, INDEX),
            ),
        };
        let (arg, indices) = (on.read_indices(arg), on.read_indices(indices));
        for positions in [&arg, &indices] {
            assert_eq!(
                values.gather(axis, positions),
                sorted(&values, axis, largest, 1),
                "{scheme:?}"
            );
        }
        assert_moved(on, &extremes, &trace(on, &tensor, 0).gather(axis, &indices), "max or min");
    }
}

fn overall<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    let tensor = on.load(&Dense::uneven(&WHOLE_BLOCKS, rng), &scheme).0;
    let mut all = trace(on, &tensor, 0).items;
    all.sort_by(|a, b| a.value.total_cmp(&b.value));
    assert_moved(on, &B::q_min(tensor.clone()), &Dense::new(&[1], [all[0]]), "min");
    assert_moved(on, &B::q_max(tensor), &Dense::new(&[1], [all[all.len() - 1]]), "max");
}

fn sort<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    let (tensor, values) = on.load(&Dense::uneven(&WHOLE_BLOCKS, rng), &scheme);
    let (axis, descending) = (rng.usize(1..3), rng.bool());
    let in_order = sorted(&values, axis, descending, values.dims[axis]);
    let order = on.read_indices(B::q_argsort(tensor.clone(), axis, descending, INDEX));
    assert_eq!(values.gather(axis, &order), in_order, "{scheme:?}");

    for (what, (result, indices), expected) in [
        ("sort", B::q_sort_with_indices(tensor.clone(), axis, descending, INDEX), in_order),
        (
            "topk",
            B::q_topk_with_indices(tensor.clone(), axis, 3, INDEX),
            sorted(&values, axis, true, 3),
        ),
    ] {
        let indices = on.read_indices(indices);
        assert_eq!(values.gather(axis, &indices), expected, "{what} under {scheme:?}");
        assert_moved(on, &result, &trace(on, &tensor, 0).gather(axis, &indices), what);
    }
}

/// The lowest level of a full range has no positive twin, so `abs` must not clip it.
fn magnitudes<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    let tensor = on.load(&Dense::uneven(&WHOLE_BLOCKS, rng), &scheme).0;
    let mut expected = trace(on, &tensor, 0);
    expected.items.iter_mut().for_each(|traced| *traced = traced.changed_to(traced.value.abs()));
    assert_moved(on, &B::q_abs(tensor.clone()), &expected, "abs");
    let largest = expected.items.iter().max_by(|a, b| a.value.total_cmp(&b.value)).unwrap();
    assert_moved(on, &B::q_max_abs(tensor), &Dense::new(&[1], [*largest]), "max_abs");
}
