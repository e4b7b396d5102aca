//! Values and shapes at the ends of their ranges.

use burn::backend::quantization::{QuantValue, ScaleDtype};
use burn::backend::{Backend, Slice, TensorMetadata, TensorPrimitive};
use fastrand::Rng;

use super::regrouping::{assert_moved, trace};
use super::{Cases, add_all};
use crate::Extension::{EmptyTensors, ExtremeValues, KeptBlocks};
use crate::compare::{assert_near, assert_same, assert_same_values};
use crate::dense::Dense;
use crate::oracle::Parameters;
use crate::schemes::{self, VALUES, WHOLE_BLOCKS, per_block, per_tensor, sample};
use crate::subject::Subject;

pub fn add<B: Backend>(cases: &mut Cases<'_, B>) {
    type Check<B> = fn(&Subject<B>, &mut Rng, QuantValue);
    let checks: [(_, &[_], Check<B>); 5] = [
        ("zeros", &[], zeros),
        ("underflow", &[ExtremeValues], underflow),
        ("largest", &[ExtremeValues], largest),
        ("not_finite", &[ExtremeValues], not_finite),
        ("empty", &[EmptyTensors], empty),
    ];
    for (name, extensions, check) in checks {
        for value in VALUES {
            let name = format!("{name}::{}", schemes::name(value));
            cases.add_under(extensions, name, move |on, rng| check(on, rng, value));
        }
    }
    add_all!(cases.add_only(&[ExtremeValues]): values_near_the_top_of_f32);
    add_all!(cases.add_only(&[KeptBlocks]):
        cat_of_other_schemes_and_global_scales,
        a_block_moved_beyond_five_axes,
    );
}

fn zeros<B: Backend>(on: &Subject<B>, rng: &mut Rng, value: QuantValue) {
    on.each(sample(value), |scheme| {
        let mut values = Dense::uneven(&WHOLE_BLOCKS, rng);
        values.items[16..32].fill(0.0);
        let allowed = |index| if (16..32).contains(&index) { 0.0 } else { f32::MAX };
        assert_near(&on.values(&on.quantize(&values, &scheme)).items, &values.items, allowed);
        values.items.fill(0.0);
        assert_near(&on.values(&on.quantize(&values, &scheme)).items, &values.items, |_| 0.0);
    });
}

/// Zero is an acceptable result, so the error may be as large as the largest value.
fn underflow<B: Backend>(on: &Subject<B>, rng: &mut Rng, value: QuantValue) {
    let sized = |scheme| [1e-12, 1e-37, 1e-44].map(|size| (scheme, size));
    on.each(sample(value).flat_map(sized), |(scheme, size)| {
        let mut values = Dense::uneven(&WHOLE_BLOCKS, rng);
        values.items.iter_mut().for_each(|value| *value *= size);
        let peak = values.items.iter().fold(0.0, |peak, value| value.abs().max(peak));
        assert_near(&on.values(&on.quantize(&values, &scheme)).items, &values.items, |_| peak);
    });
}

/// A level times its scale must not round up to an infinity.
fn largest<B: Backend>(on: &Subject<B>, _: &mut Rng, value: QuantValue) {
    let values = Dense::new(&[1, 4], [f32::MAX, -f32::MAX, 0.0, 0.0]);
    let of = |scale| per_tensor(value).per_block([4], scale);
    let one_level = [ScaleDtype::F32, ScaleDtype::BF16, ScaleDtype::UE8M0].map(of);
    let two_level =
        [ScaleDtype::F16, ScaleDtype::UE4M3].map(|scale| of(scale).per_tensor(ScaleDtype::F32));
    on.each(one_level.into_iter().chain(two_level), |scheme| {
        let decoded = on.values(&on.quantize(&values, &scheme)).items;
        assert_near(&decoded[..2], &values.items[..2], |_| f32::MAX / 2.0);
    });
}

/// The bad value comes out as NaN, and the blocks that do not hold it are as without it.
fn not_finite<B: Backend>(on: &Subject<B>, _: &mut Rng, value: QuantValue) {
    let two_level = per_tensor(value).per_block([4], ScaleDtype::UE4M3).per_tensor(ScaleDtype::F32);
    let powers = per_tensor(value).per_block([4], ScaleDtype::UE8M0);
    let inputs =
        [(per_block(value, &[4]), f32::NAN), (two_level, f32::NAN), (powers, f32::INFINITY)];
    on.each(inputs, |(scheme, bad)| {
        let good = Dense::new(&[1, 8], [0.0, 1.0, 2.0, 3.0, 4.0, -5.0, 6.0, 7.0]);
        let (mut spoilt, expected) = (good.clone(), on.values(&on.quantize(&good, &scheme)).items);
        spoilt.items[0] = bad;
        for tensor in [
            on.quantize(&spoilt, &scheme),
            on.quantize_given(&spoilt, &scheme, &Parameters::dynamic(&good, &scheme)),
        ] {
            on.doing_to(&format!("quantizing with {bad} as value 0"), &tensor);
            let decoded = on.values(&B::q_from_data(on.data(&tensor), &on.device)).items;
            assert!(decoded[0].is_nan(), "value 0: expected NaN, got {}", decoded[0]);
            assert_near(&decoded[4..], &expected[4..], |_| 0.0);
            on.doing_to(&format!("q_matmul with {bad} as value 0"), &tensor);
            let ones = TensorPrimitive::Float(on.floats(&Dense::new(&[8, 1], [1.0; 8])));
            let sum = on.read(B::q_matmul(TensorPrimitive::QFloat(tensor), ones).tensor()).items[0];
            assert!(sum.is_nan(), "the sum: expected NaN, got {sum}");
        }
    });
}

fn empty<B: Backend>(on: &Subject<B>, rng: &mut Rng, value: QuantValue) {
    on.each(sample(value), |scheme| {
        for dims in [[0, 4, 32], [2, 4, 0]] {
            let tensor = on.quantize(&Dense::new(&dims, []), &scheme);
            assert_same("the shape", &on.values(&tensor).dims[..], &dims);
            on.doing_to("q_transpose", &tensor);
            on.assert_survives_its_data(&B::q_transpose(tensor));
        }
        let full = on.quantize(&Dense::uneven(&WHOLE_BLOCKS, rng), &scheme);
        on.doing_to("q_slice to nothing", &full);
        let none =
            B::q_slice(full, &[Slice::full(), Slice::with_step(3, Some(3), 1), Slice::full()]);
        assert_same("the shape", &none.shape()[..], &[2, 0, 16]);
        on.assert_survives_its_data(&none);
    });
}

fn values_near_the_top_of_f32<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let (values, scheme) = (Dense::new(&[4], [2e38, 1.0, 2.0, 3.0]), per_tensor(QuantValue::Q8S));
    // Burn's calibration overflows on these values, and hands `quantize` an infinite scale.
    let overflowed = Parameters { scales: Dense::new(&[1], [f32::INFINITY]), global: None };
    let check = |tensor| {
        let allowed = |index| if index == 0 { 2e32 } else { 0.0 };
        assert_near(&on.values(&tensor).items, &[2e38, 0.0, 0.0, 0.0], allowed);
    };
    check(on.quantize(&values, &scheme));
    check(on.quantize_given(&values, &scheme, &overflowed));
}

fn cat_of_other_schemes_and_global_scales<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let two_level =
        per_tensor(QuantValue::Q4F).per_block([8], ScaleDtype::UE4M3).per_tensor(ScaleDtype::F32);
    on.each([two_level, per_block(QuantValue::E4M3, &[4])], |second| {
        let mut large = Dense::uneven(&[2, 16], rng);
        large.items.iter_mut().for_each(|value| *value *= 30.0);
        let tensors =
            vec![on.load(&Dense::uneven(&[3, 16], rng), &two_level).0, on.load(&large, &second).0];
        let mut expected = trace(on, &tensors[0], 0).cat(&trace(on, &tensors[1], 1), 0);
        expected.items.iter_mut().for_each(|traced| *traced = traced.changed_to(traced.value));
        on.doing_to(&format!("q_cat with {second:?}"), &tensors[0]);
        let joined = B::q_cat(tensors, 0);
        assert_same("the scheme", joined.scheme(), two_level);
        assert_moved(on, &joined, &expected);
    });
}

/// A scheme's block has five axes at most.
fn a_block_moved_beyond_five_axes<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let (tensor, values) =
        on.load(&Dense::uneven(&[2, 1, 1, 1, 3, 8], rng), &per_block(QuantValue::Q8S, &[4]));
    on.doing_to("q_swap_dims with (0, 5)", &tensor);
    let swapped = B::q_swap_dims(tensor, 0, 5);
    assert_same_values(&on.values(&swapped), &values.permute(&[5, 1, 2, 3, 4, 0]));
    on.assert_survives_its_data(&swapped);
}
