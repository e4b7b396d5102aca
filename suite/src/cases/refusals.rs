//! Trait ops have no error to return, so bad input must panic. The words are the backend's own.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn::backend::quantization::{QuantMode, QuantScheme, QuantStore, QuantValue, ScaleDtype};
use burn::backend::{Backend, DType, TensorData, TensorPrimitive};
use fastrand::Rng;

use super::{Cases, add_all};
use crate::Extension::Refusals;
use crate::case::Unsupported;
use crate::compare::assert_same;
use crate::dense::Dense;
use crate::oracle::Parameters;
use crate::schemes::{per_block, per_tensor};
use crate::subject::Subject;

pub fn add<B: Backend>(cases: &mut Cases<'_, B>) {
    add_all!(cases.add_only(&[Refusals]):
        a_value_beyond_the_scale_type,
        a_wrong_number_of_scales,
        a_missing_global_scale,
        a_packed_axis_beyond_the_rank,
        a_code_that_does_not_exist,
        operands_that_do_not_fit,
        schemes_that_cannot_exist,
    );
}

#[track_caller]
fn assert_refused<T>(op: impl FnOnce() -> T) {
    match catch_unwind(AssertUnwindSafe(op)) {
        Ok(_) => panic!("expected a panic, got a result"),
        Err(payload) if payload.is::<Unsupported>() => resume_unwind(payload),
        Err(_) => {}
    }
}

fn q8() -> QuantScheme {
    per_tensor(QuantValue::Q8S)
}

fn a_value_beyond_the_scale_type<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let (values, scheme) =
        (Dense::new(&[4], [1e7, 1.0, 2.0, 3.0]), q8().per_tensor(ScaleDtype::F16));
    assert_refused(|| on.quantize(&values, &scheme));
    assert_refused(|| on.quantize_given(&values, &scheme, &Parameters::dynamic(&values, &scheme)));
}

fn a_wrong_number_of_scales<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let values = Dense::uneven(&[3, 8], rng);
    for count in [5, 7] {
        let given = Parameters { scales: Dense::new(&[count], vec![1.0; count]), global: None };
        assert_refused(|| on.quantize_given(&values, &per_block(QuantValue::Q8S, &[4]), &given));
    }
}

fn a_missing_global_scale<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let (values, scheme) = (
        Dense::uneven(&[8], rng),
        q8().per_block([4], ScaleDtype::F16).per_tensor(ScaleDtype::F32),
    );
    let given = Parameters { global: None, ..Parameters::dynamic(&values, &scheme) };
    assert_refused(|| on.quantize_given(&values, &scheme, &given));
}

fn a_packed_axis_beyond_the_rank<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let values = Dense::uneven(&[4, 4], rng);
    assert_refused(|| on.quantize(&values, &q8().with_store(QuantStore::PackedU32(2))));
}

fn a_code_that_does_not_exist<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let scheme = per_tensor(QuantValue::Q4F).with_store(QuantStore::Native);
    let data = TensorData::quantized(vec![1i8, 100], [2], scheme, &[1.0], None);
    on.making("q_from_data with the code 100", &scheme, &[2]);
    assert_refused(|| B::q_from_data(data, &on.device));
}

fn operands_that_do_not_fit<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let input = TensorPrimitive::Float(on.floats(&Dense::uneven(&[2, 12], rng)));
    let weight = TensorPrimitive::QFloat(on.quantize(&Dense::uneven(&[16, 4], rng), &q8()));
    on.doing("q_matmul by a [2, 12] input", &q8(), &[16, 4]);
    assert_refused(|| B::q_matmul(input, weight));
}

fn schemes_that_cannot_exist<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let plain = per_tensor(QuantValue::Q4F);
    for scheme in [
        plain.with_mode(QuantMode::Lookup),
        plain.per_block([16], ScaleDtype::UE4M3).per_tensor(ScaleDtype::F16),
        plain.per_block([0], ScaleDtype::F32),
    ] {
        on.doing("supports_dtype", &scheme, &[]);
        assert_same("the answer", B::supports_dtype(&on.device, DType::QFloat(scheme)), false);
    }
}
