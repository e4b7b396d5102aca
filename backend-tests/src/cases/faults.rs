//! Small inputs that one backend or another has got wrong, with the right values written out.

use burn::backend::quantization::{QuantScheme, QuantValue};
use burn::backend::{Backend, Slice, TensorPrimitive};
use fastrand::Rng;

use super::matmul::assert_product;
use super::{Cases, add_all};
use crate::dense::Dense;
use crate::schemes::{per_block, per_tensor};
use crate::subject::Subject;

pub fn add<B: Backend>(cases: &mut Cases<B>) {
    add_all!(cases:
        transposing_twenty_times_changes_nothing,
        linear_uses_the_decoded_weight,
        full_range_values_do_not_shrink,
        reshaping_across_blocks_keeps_each_size,
        a_transposed_tensor_reshapes_in_its_new_order,
        parts_of_a_single_block_are_its_values,
        a_transposed_row_flattens,
        each_tile_has_its_own_scale,
        a_layer_of_ten_outputs_takes_blocks_of_32,
    );
}

#[track_caller]
fn assert_near(actual: &[f32], expected: &[f32], allowed: f32) {
    assert!(
        actual.len() == expected.len()
            && actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= allowed),
        "{actual:?} for {expected:?}"
    );
}

fn q8(block: &[u8]) -> QuantScheme {
    per_block(QuantValue::Q8S, block)
}

fn transposing_twenty_times_changes_nothing<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let mut tensor =
        on.quantize(&Dense::new(&[4, 4], [7.5; 16]), &per_block(QuantValue::Q4F, &[4]));
    for _ in 0..20 {
        tensor = B::q_transpose(tensor);
        assert_eq!(on.values(&tensor).items, [7.0; 16]);
    }
}

/// As Burn's `linear` does it: the weight is unsqueezed to the input's rank.
fn linear_uses_the_decoded_weight<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let weight = on.quantize(&Dense::uneven(&[256, 32], rng), &per_block(QuantValue::Q4F, &[32]));
    let (decoded, input) =
        (Dense::new(&[1, 256, 32], on.values(&weight).items), Dense::uneven(&[2, 1, 256], rng));
    let weight = TensorPrimitive::QFloat(B::q_reshape(weight, [1, 256, 32].into()));
    let output = B::q_matmul(TensorPrimitive::Float(on.floats(&input)), weight).tensor();
    assert_product(&on.read(output), &input, &decoded, 1e-5, "linear");
}

fn full_range_values_do_not_shrink<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    for value in [QuantValue::Q4F, QuantValue::Q8F] {
        let tensor = on.quantize(&Dense::uneven(&[3, 8], rng), &per_block(value, &[4]));
        let (values, second_half) = (on.values(&tensor), [4, 5, 6, 7]);
        let select = |axis, positions: &[usize]| {
            B::q_select(
                tensor.clone(),
                axis,
                on.indices(&Dense::new(&[positions.len()], positions)),
            )
        };
        for (result, expected) in [
            (B::q_cat(vec![tensor.clone(); 2], 1), values.cat(&values, 1)),
            (B::q_repeat_dim(tensor.clone(), 0, 2), values.cat(&values, 0)),
            (
                B::q_slice(tensor.clone(), &[Slice::full(), Slice::with_step(4, None, 1)]),
                values.take(1, &second_half),
            ),
            (select(0, &[2, 0]), values.take(0, &[2, 0])),
            (select(1, &second_half), values.take(1, &second_half)),
        ] {
            assert_eq!(on.values(&result).bits(), expected.bits());
        }
    }
}

fn reshaping_across_blocks_keeps_each_size<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let values = [[1.0; 8], [10.0; 8], [100.0; 8]].concat();
    let reshaped =
        B::q_reshape(on.quantize(&Dense::new(&[24], values.clone()), &q8(&[8])), [2, 12].into());
    assert_near(&on.values(&reshaped).items, &values, 100.0 / 127.0 / 2.0);
}

fn a_transposed_tensor_reshapes_in_its_new_order<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let counting = Dense::from_fn(&[4, 8], |at| (8 * at[0] + at[1] + 1) as f32);
    let moved = B::q_reshape(
        B::q_transpose(on.quantize(&counting, &per_tensor(QuantValue::Q8S))),
        [4, 8].into(),
    );
    assert_near(&on.values(&moved).items[..4], &[1.0, 9.0, 17.0, 25.0], 32.0 / 127.0 / 2.0);
}

fn parts_of_a_single_block_are_its_values<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let tensor = on.quantize(&Dense::new(&[4], [10.0, 127.0, -30.0, 50.0]), &q8(&[4]));
    let near = |result, expected: &[f32]| assert_near(&on.values(&result).items, expected, 0.5);
    near(B::q_slice(tensor.clone(), &[Slice::with_step(0, Some(3), 1)]), &[10.0, 127.0, -30.0]);
    near(B::q_max(tensor.clone()), &[127.0]);
    near(B::q_topk(tensor.clone(), 0, 2), &[127.0, 50.0]);
    near(B::q_sort(tensor.clone(), 0, false), &[-30.0, 10.0, 50.0, 127.0]);
    near(B::q_gather(0, tensor.clone(), on.indices(&Dense::new(&[1], [2]))), &[-30.0]);
    near(B::q_flip(tensor, &[0]), &[50.0, -30.0, 127.0, 10.0]);
}

fn a_transposed_row_flattens<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let values = [10.0, 127.0, -30.0, 50.0];
    let flat = B::q_reshape(
        B::q_transpose(on.quantize(&Dense::new(&[1, 4], values), &q8(&[4]))),
        [4].into(),
    );
    assert_near(&on.values(&flat).items, &values, 0.5);
    on.assert_survives_its_data(&flat);
}

fn each_tile_has_its_own_scale<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let size = |at: &[usize]| [[1e-3, 1.0], [1e3, 1e-6]][at[0] / 2][at[1] / 4];
    let values = Dense::from_fn(&[4, 8], |at| size(&at) * (0.5 + rng.f32() / 2.0));
    let decoded = on.values(&on.quantize(&values, &q8(&[2, 4])));
    let errors = Dense::from_fn(&[4, 8], |at| (decoded.at(&at) - values.at(&at)) / size(&at));
    assert_near(&errors.items, &[0.0; 32], 1.0 / 127.0 / 2.0);
}

fn a_layer_of_ten_outputs_takes_blocks_of_32<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let (weight, input) =
        (on.quantize(&Dense::uneven(&[64, 10], rng), &q8(&[32])), Dense::uneven(&[2, 64], rng));
    let output = B::q_matmul(
        TensorPrimitive::Float(on.floats(&input)),
        TensorPrimitive::QFloat(weight.clone()),
    );
    assert_product(&on.read(output.tensor()), &input, &on.values(&weight), 1e-5, "a short block");
}
