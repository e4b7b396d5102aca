//! Quantizing, dequantizing and `TensorData`.

use burn::backend::quantization::{QuantMode, QuantScheme, QuantValue, ScaleDtype};
use burn::backend::{Backend, DType, Flex, FloatDType, Slice, TensorMetadata};
use fastrand::Rng;

use super::{Cases, add_all};
use crate::dense::Dense;
use crate::oracle::{Encoded, Parameters};
use crate::schemes::{
    self, SHORT_BLOCKS, STORES, VALUES, WHOLE_BLOCKS, per_block, per_tensor, sample, scalings,
};
use crate::subject::Subject;

pub fn add<B: Backend>(cases: &mut Cases<B>) {
    for value in VALUES {
        let name = schemes::name(value);
        for (scaling, scheme) in scalings(value) {
            cases.add(format!("dynamic::{name}::{scaling}"), move |on, rng| {
                dynamic(on, rng, scheme, &WHOLE_BLOCKS)
            });
        }
        cases.add(format!("short_blocks::{name}"), move |on, rng| {
            sample(value).for_each(|scheme| dynamic(on, rng, scheme, &SHORT_BLOCKS))
        });
        cases.add(format!("given_scales::{name}"), move |on, rng| {
            sample(value).for_each(|scheme| given(on, rng, scheme))
        });
        for dtype in [FloatDType::F64, FloatDType::F32, FloatDType::F16, FloatDType::BF16] {
            cases.add_in(dtype, &format!("float_types::{name}"), move |on, rng| {
                float_type(on, rng, value, dtype)
            });
        }
    }
    add_all!(cases: views_quantize_as_their_copies, long_lines_and_large_tensors, ties_go_to_even_codes, supports_dtype_tells_the_truth);
}

pub fn add_data<B: Backend>(cases: &mut Cases<B>) {
    for value in VALUES {
        for store in STORES {
            let store_name = format!("{store:?}").to_lowercase().replace('(', "_").replace(')', "");
            cases.add(
                format!("as_on_flex::{}::{store_name}", schemes::name(value)),
                move |on, rng| {
                    scalings(value)
                        .into_iter()
                        .for_each(|(_, scheme)| as_on_flex(on, rng, scheme.with_store(store)));
                },
            );
        }
    }
}

#[track_caller]
fn assert_encoded<B: Backend>(
    on: &Subject<B>,
    tensor: &B::QuantizedTensorPrimitive,
    expected: &Encoded,
) {
    assert_eq!(tensor.dtype(), expected.data.dtype());
    assert_eq!(on.data(tensor).as_bytes(), expected.data.as_bytes(), "{:?}", tensor.scheme());
    assert_eq!(on.values(tensor).bits(), expected.values.bits(), "{:?}", tensor.scheme());
}

fn dynamic<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme, dims: &[usize]) {
    let values = Dense::uneven(dims, rng);
    assert_encoded(on, &on.quantize(&values, &scheme), &Encoded::dynamic(&values, &scheme));
}

/// Some scales are too small, so that values clip, and one is zero.
fn given<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    let values = Dense::uneven(&WHOLE_BLOCKS, rng);
    let mut given = Parameters::dynamic(&values, &scheme);
    given.scales.items.iter_mut().for_each(|scale| *scale *= 0.5 + rng.f32() / 2.0);
    if let Some(second) = given.scales.items.get_mut(1) {
        *second = 0.0;
    }
    let tensor = on.quantize_given(&values, &scheme, &given);
    assert_eq!(
        on.data(&tensor).as_bytes(),
        Encoded::given(&values, &scheme, &given).data.as_bytes(),
        "{scheme:?}"
    );
}

fn float_type<B: Backend>(on: &Subject<B>, rng: &mut Rng, value: QuantValue, dtype: FloatDType) {
    let scheme = per_block(value, &[8]);
    let source = B::float_cast(on.floats(&Dense::uneven(&WHOLE_BLOCKS, rng)), dtype);
    let expected = Encoded::dynamic(&on.read(source.clone()), &scheme);
    let tensor = B::quantize_dynamic(source, &scheme);
    assert_encoded(on, &tensor, &expected);

    let decoded = B::dequantize(tensor, dtype);
    assert_eq!(decoded.dtype(), dtype.into());
    assert_eq!(on.read(decoded), on.read(B::float_cast(on.floats(&expected.values), dtype)));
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
        for scheme in [per_tensor(QuantValue::Q8S), per_block(QuantValue::Q4F, &[2, 4])] {
            assert_encoded(
                on,
                &B::quantize_dynamic(view.clone(), &scheme),
                &Encoded::dynamic(&on.read(view.clone()), &scheme),
            );
        }
    }
}

/// Large enough that a backend splits the work, and may pad its lines.
fn long_lines_and_large_tensors<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    dynamic(on, rng, per_block(QuantValue::Q4F, &[32]), &[70_016]);
    dynamic(on, rng, per_block(QuantValue::Q2F, &[5, 3]), &[205, 333]);
    dynamic(on, rng, per_tensor(QuantValue::Q8S), &[9_001, 7]);
}

fn ties_go_to_even_codes<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let values = Dense::new(&[8], [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 3.5, 5.0]);
    let one = Parameters { scales: Dense::new(&[1], [1.0]), global: None };
    let decoded = |value| on.values(&on.quantize_given(&values, &per_tensor(value), &one)).items;
    assert_eq!(decoded(QuantValue::Q4S), [0.0, 2.0, 2.0, 0.0, -2.0, -2.0, 4.0, 5.0]);
    assert_eq!(decoded(QuantValue::E2M1), [0.5, 1.5, 2.0, -0.5, -1.5, -2.0, 4.0, 4.0]);
}

fn supports_dtype_tells_the_truth<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let supports = |scheme| B::supports_dtype(&on.device, DType::QFloat(scheme));
    assert!(VALUES.into_iter().flat_map(sample).all(supports));
    let plain = per_tensor(QuantValue::Q4F);
    assert!(!supports(plain.with_mode(QuantMode::Lookup)));
    assert!(!supports(plain.per_block([16], ScaleDtype::UE4M3).per_tensor(ScaleDtype::F16)));
    assert!(!supports(plain.per_block([0], ScaleDtype::F32)));
}

fn as_on_flex<B: Backend>(on: &Subject<B>, rng: &mut Rng, scheme: QuantScheme) {
    use burn::backend::ops::QTensorOps;

    let flex = Subject::<Flex> { device: Default::default() };
    let values = Dense::uneven(&WHOLE_BLOCKS, rng);
    let (ours, theirs) = (on.quantize(&values, &scheme), flex.quantize(&values, &scheme));
    let (our_data, their_data) = (on.data(&ours), flex.data(&theirs));
    assert_eq!(
        (our_data.dtype(), our_data.shape(), our_data.as_bytes()),
        (their_data.dtype(), their_data.shape(), their_data.as_bytes())
    );

    let expected = flex.values(&theirs).bits();
    assert_eq!(on.values(&B::q_from_data(their_data, &on.device)).bits(), expected, "{scheme:?}");
    assert_eq!(
        flex.values(&Flex::q_from_data(our_data, &flex.device)).bits(),
        expected,
        "{scheme:?}"
    );
}
