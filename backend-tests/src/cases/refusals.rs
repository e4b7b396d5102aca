//! Trait ops have no error to return, so bad input must panic with the cause.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::quantization::{QuantScheme, QuantStore, QuantValue, ScaleDtype};
use burn::backend::{Backend, TensorData, TensorPrimitive};
use fastrand::Rng;

use super::{Cases, add_all};
use crate::dense::Dense;
use crate::oracle::Parameters;
use crate::schemes::{per_block, per_tensor};
use crate::subject::Subject;

pub fn add<B: Backend>(cases: &mut Cases<B>) {
    add_all!(cases:
        a_value_beyond_the_scale_type,
        a_wrong_number_of_scales,
        a_missing_global_scale,
        a_packed_axis_beyond_the_rank,
        a_code_that_does_not_exist,
        operands_that_do_not_fit,
    );
}

#[track_caller]
fn assert_refused<T>(words: &[&str], op: impl FnOnce() -> T) {
    let payload = catch_unwind(AssertUnwindSafe(op)).err().expect("the input was accepted");
    let text = payload
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(payload.downcast_ref::<&str>().copied());
    let text = text.unwrap_or_default().to_lowercase();
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

fn q8() -> QuantScheme {
    per_tensor(QuantValue::Q8S)
}

fn a_value_beyond_the_scale_type<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let (values, scheme) =
        (Dense::new(&[4], [1e7, 1.0, 2.0, 3.0]), q8().per_tensor(ScaleDtype::F16));
    assert_refused(&["f16"], || on.quantize(&values, &scheme));
    assert_refused(&["f16"], || {
        on.quantize_given(&values, &scheme, &Parameters::dynamic(&values, &scheme))
    });
}

fn a_wrong_number_of_scales<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let values = Dense::uneven(&[3, 8], rng);
    for count in [5, 7] {
        let given = Parameters { scales: Dense::new(&[count], vec![1.0; count]), global: None };
        assert_refused(&["6 scales", &count.to_string()], || {
            on.quantize_given(&values, &per_block(QuantValue::Q8S, &[4]), &given)
        });
    }
}

fn a_missing_global_scale<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let (values, scheme) = (
        Dense::uneven(&[8], rng),
        q8().per_block([4], ScaleDtype::F16).per_tensor(ScaleDtype::F32),
    );
    let given = Parameters { global: None, ..Parameters::dynamic(&values, &scheme) };
    assert_refused(&["global"], || on.quantize_given(&values, &scheme, &given));
}

fn a_packed_axis_beyond_the_rank<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let values = Dense::uneven(&[4, 4], rng);
    assert_refused(&["packed axis", "rank"], || {
        on.quantize(&values, &q8().with_store(QuantStore::PackedU32(2)))
    });
}

fn a_code_that_does_not_exist<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let scheme = per_tensor(QuantValue::Q4F).with_store(QuantStore::Native);
    let data = TensorData::quantized(vec![1i8, 100], [2], scheme, &[1.0], None);
    assert_refused(&["100", "q4f"], || B::q_from_data(data, &on.device));
}

fn operands_that_do_not_fit<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let input = TensorPrimitive::Float(on.floats(&Dense::uneven(&[2, 12], rng)));
    let weight = TensorPrimitive::QFloat(on.quantize(&Dense::uneven(&[16, 4], rng), &q8()));
    assert_refused(&["12", "16"], || B::q_matmul(input, weight));
}
