//! Quantizing, dequantizing and `TensorData`.

use burn::backend::quantization::{QuantScheme, QuantValue};
use burn::backend::tensor::QuantizedTensor;
use burn::backend::{Backend, DType, Flex, FloatDType, Slice, TensorMetadata};
use fastrand::Rng;

use super::{Cases, add_all};
use crate::Extension::{ExactEncoding, ShortBlocks};
use crate::compare::{assert_near, assert_same, assert_same_bytes, assert_same_values};
use crate::dense::Dense;
use crate::oracle::{Encoded, Parameters};
use crate::schemes::{
    self, SHORT_BLOCKS, STORES, VALUES, WHOLE_BLOCKS, per_block, per_tensor, sample, scalings,
};
use crate::subject::Subject;

pub fn add<B: Backend>(cases: &mut Cases<'_, B>) {
    for value in VALUES {
        let name = schemes::name(value);
        for (scaling, scheme) in scalings(value) {
            cases.add(&[ExactEncoding], &format!("dynamic::{name}::{scaling}"), move |on, rng| {
                dynamic(on, rng, scheme, &WHOLE_BLOCKS);
            });
        }
        let short = [ExactEncoding, ShortBlocks];
        cases.add_only(&short, &format!("short_blocks::{name}"), move |on, rng| {
            on.each(sample(value), |scheme| dynamic(on, rng, scheme, &SHORT_BLOCKS));
        });
        cases.add(&[ExactEncoding], &format!("given_scales::{name}"), move |on, rng| {
            on.each(sample(value), |scheme| given(on, rng, scheme));
        });
        for dtype in [FloatDType::F64, FloatDType::F32, FloatDType::F16, FloatDType::BF16] {
            cases.add_in(
                dtype,
                &[ExactEncoding],
                &format!("float_types::{name}"),
                move |on, rng| {
                    float_type(on, rng, value, dtype);
                },
            );
        }
    }
    add_all!(cases.add(&[ExactEncoding]): views_quantize_as_their_copies);
    add_all!(cases.add(&[ExactEncoding, ShortBlocks]): long_lines_and_large_tensors);
    add_all!(cases.add_only(&[ExactEncoding]): ties_go_to_even_codes);
    add_all!(cases.add(&[]): supports_dtype_tells_the_truth);
}

pub fn add_data<B: Backend>(cases: &mut Cases<'_, B>) {
    for (value, store) in VALUES.into_iter().flat_map(|value| STORES.map(|store| (value, store))) {
        let store_name = format!("{store:?}").to_lowercase().replace('(', "_").replace(')', "");
        let name = format!("as_on_flex::{}::{store_name}", schemes::name(value));
        cases.add(&[ExactEncoding], &name, move |on, rng| {
            on.each(scalings(value), |(_, scheme)| as_on_flex(on, rng, scheme.with_store(store)));
        });
    }
}

/// The contract lets a quotient round the other way, so a value may be one level off.
#[track_caller]
fn assert_encoded<B: Backend>(on: &Subject<B>, tensor: &QuantizedTensor<B>, expected: &Encoded) {
    assert_same("the type", tensor.dtype(), expected.data.dtype());
    let values = on.values(tensor);
    assert_same("the shape", &values.dims, &expected.values.dims);
    assert_near(&values.items, &expected.values.items, |index| 1.01 * expected.steps[index]);
    if on.has(ExactEncoding) {
        assert_same_bytes(on.data(tensor).as_bytes(), expected.data.as_bytes());
        assert_same_values(&values, &expected.values);
    }
}

fn dynamic<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme, dims: &[usize]) {
    let values = Dense::uneven(dims, rng);
    assert_encoded(on, &on.quantize(&values, &scheme), &Encoded::dynamic(&values, &scheme));
}

/// Some scales are too small, so that values clip. The exact encoding also meets one that is zero.
fn given<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    let values = Dense::uneven(&WHOLE_BLOCKS, rng);
    let mut given = Parameters::dynamic(&values, &scheme);
    given.scales.items.iter_mut().for_each(|scale| *scale *= 0.5 + rng.f32() / 2.0);
    if let Some(second) = given.scales.items.get_mut(1).filter(|_| on.has(ExactEncoding)) {
        *second = 0.0;
    }
    let tensor = on.quantize_given(&values, &scheme, &given);
    let expected = Encoded::given(&values, &scheme, &given);
    match on.has(ExactEncoding) {
        // Under a scale of zero the values are subnormal, and a device may flush those.
        true => assert_same_bytes(on.data(&tensor).as_bytes(), expected.data.as_bytes()),
        false => assert_encoded(on, &tensor, &expected),
    }
}

fn float_type<B: Backend>(on: &Subject<B>, rng: &mut Rng, value: QuantValue, dtype: FloatDType) {
    let scheme = per_block(value, &[8]);
    let source = B::float_cast(on.floats(&Dense::uneven(&WHOLE_BLOCKS, rng)), dtype);
    let expected = Encoded::dynamic(&on.read(source.clone()), &scheme);
    on.making(&format!("quantize_dynamic from {dtype:?}"), &scheme, &WHOLE_BLOCKS);
    let tensor = B::quantize_dynamic(source, &scheme);
    assert_encoded(on, &tensor, &expected);

    on.doing_to(&format!("dequantize to {dtype:?}"), &tensor);
    let expected = on.read(B::float_cast(on.floats(&on.values(&tensor)), dtype)).items;
    let decoded = B::dequantize(tensor, dtype);
    assert_same("the type", decoded.dtype(), dtype.into());
    // The contract lets the product be taken in the narrow type.
    let share = if on.has(ExactEncoding) { 0.0 } else { 2f32.powi(-6) };
    assert_near(&on.read(decoded).items, &expected, |index| share * expected[index].abs());
}

fn views_quantize_as_their_copies<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let source = on.floats(&Dense::uneven(&[16, 24], rng));
    let stepped = [Slice::with_step(1, None, 2), Slice::with_step(0, None, -3)];
    let offset = [Slice::with_step(4, Some(12), 1), Slice::full()];
    for view in [
        B::float_transpose(source.clone()),
        B::float_slice(source.clone(), &stepped),
        B::float_slice(source, &offset),
    ] {
        on.each([per_tensor(QuantValue::Q8S), per_block(QuantValue::Q4F, &[2, 4])], |scheme| {
            on.making("quantize_dynamic of a view", &scheme, &view.shape());
            let expected = Encoded::dynamic(&on.read(view.clone()), &scheme);
            assert_encoded(on, &B::quantize_dynamic(view.clone(), &scheme), &expected);
        });
    }
}

/// Large enough that a backend splits the work, and may pad its lines.
fn long_lines_and_large_tensors<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let operands: [(_, &[usize]); 3] = [
        (per_block(QuantValue::Q4F, &[32]), &[70_016]),
        (per_block(QuantValue::Q2F, &[5, 3]), &[205, 333]),
        (per_tensor(QuantValue::Q8S), &[9_001, 7]),
    ];
    on.each(operands, |(scheme, dims)| dynamic(on, rng, scheme, dims));
}

fn ties_go_to_even_codes<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let values = Dense::new(&[8], [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 3.5, 5.0]);
    let one = Parameters { scales: Dense::new(&[1], [1.0]), global: None };
    let results = [
        (QuantValue::Q4S, [0.0, 2.0, 2.0, 0.0, -2.0, -2.0, 4.0, 5.0]),
        (QuantValue::E2M1, [0.5, 1.5, 2.0, -0.5, -1.5, -2.0, 4.0, 4.0]),
    ];
    on.each(results, |(value, expected)| {
        let tensor = on.quantize_given(&values, &per_tensor(value), &one);
        assert_near(&on.values(&tensor).items, &expected, |_| 0.0);
    });
}

fn supports_dtype_tells_the_truth<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    on.each(VALUES.into_iter().flat_map(sample), |scheme| {
        on.making("supports_dtype", &scheme, &WHOLE_BLOCKS);
        assert_same("the answer", B::supports_dtype(&on.device, DType::QFloat(scheme)), true);
    });
}

/// Each backend reads the other's data as that one does.
fn as_on_flex<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    use burn::backend::ops::QTensorOps;

    let flex = Subject::<Flex>::new(Default::default(), Vec::new(), |_| true);
    let values = Dense::uneven(&WHOLE_BLOCKS, rng);
    let (ours, theirs) = (on.quantize(&values, &scheme), flex.quantize(&values, &scheme));
    let compare = |got: Dense, expected: Dense| match on.has(ExactEncoding) {
        true => assert_same_values(&got, &expected),
        false => assert_near(&got.items, &expected.items, |at| 1e-6 * expected.items[at].abs()),
    };
    on.doing_to("q_into_data, for Flex to read", &ours);
    let (our_data, their_data) = (on.data(&ours), flex.data(&theirs));
    assert_same("the type", our_data.dtype(), their_data.dtype());
    assert_same("the shape", our_data.shape(), their_data.shape());
    if on.has(ExactEncoding) {
        assert_same_bytes(our_data.as_bytes(), their_data.as_bytes());
    }
    compare(flex.values(&Flex::q_from_data(our_data, &flex.device)), on.values(&ours));
    on.doing_to("q_from_data of Flex's data", &ours);
    compare(on.values(&B::q_from_data(their_data, &on.device)), flex.values(&theirs));
}
