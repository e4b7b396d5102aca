//! Small inputs that one backend or another has got wrong, with the right values written out.

use burn::backend::quantization::{QuantScheme, QuantValue};
use burn::backend::{Backend, Slice, TensorPrimitive};
use fastrand::Rng;

use super::matmul::{assert_product, tolerance};
use super::{Cases, add_all};
use crate::Extension::{ExactProducts, KeptBlocks, ShortBlocks};
use crate::compare::{assert_near, assert_same_values};
use crate::dense::Dense;
use crate::schemes::{per_block, per_tensor};
use crate::subject::Subject;

pub fn add<B: Backend>(cases: &mut Cases<'_, B>) {
    add_all!(cases.add(&[]):
        a_transposed_tensor_reshapes_in_its_new_order,
        a_transposed_row_flattens,
        each_tile_has_its_own_scale,
    );
    add_all!(cases.add(&[ExactProducts, KeptBlocks]): linear_uses_the_decoded_weight);
    add_all!(cases.add_only(&[KeptBlocks]):
        transposing_twenty_times_changes_nothing,
        full_range_values_do_not_shrink,
    );
    add_all!(cases.add_only(&[ExactProducts, ShortBlocks]):
        reshaping_across_blocks_keeps_each_size,
        parts_of_a_single_block_are_its_values,
        a_layer_of_ten_outputs_takes_blocks_of_32,
    );
}

fn q8(block: &[u8]) -> QuantScheme {
    per_block(QuantValue::Q8S, block)
}

fn transposing_twenty_times_changes_nothing<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let mut tensor =
        on.quantize(&Dense::new(&[4, 4], [7.5; 16]), &per_block(QuantValue::Q4F, &[4]));
    for _ in 0..20 {
        on.doing_to("q_transpose", &tensor);
        tensor = B::q_transpose(tensor);
        assert_near(&on.values(&tensor).items, &[7.0; 16], |_| 0.0);
    }
}

/// As Burn's `linear` does it: the weight is unsqueezed to the input's rank.
fn linear_uses_the_decoded_weight<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let weight = on.quantize(&Dense::uneven(&[256, 32], rng), &per_block(QuantValue::Q4F, &[32]));
    on.doing_to("q_reshape to [1, 256, 32], then q_matmul", &weight);
    let (before, weight) = (on.values(&weight), B::q_reshape(weight, [1, 256, 32].into()));
    let (decoded, input) = (on.values(&weight), Dense::uneven(&[2, 1, 256], rng));
    if on.has(KeptBlocks) {
        assert_near(&decoded.items, &before.items, |_| 0.0);
    }
    let weight = TensorPrimitive::QFloat(weight);
    let output = B::q_matmul(TensorPrimitive::Float(on.floats(&input)), weight).tensor();
    assert_product(&on.read(output), &input, &decoded, tolerance(on));
}

fn full_range_values_do_not_shrink<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    on.each([QuantValue::Q4F, QuantValue::Q8F], |value| {
        let tensor = on.quantize(&Dense::uneven(&[3, 8], rng), &per_block(value, &[4]));
        let (values, second_half) = (on.values(&tensor), [4, 5, 6, 7]);
        let operand = |op: &str| {
            on.doing_to(op, &tensor);
            tensor.clone()
        };
        let check = |result, expected| assert_same_values(&on.values(&result), &expected);
        check(B::q_cat(vec![operand("q_cat"); 2], 1), values.cat(&values, 1));
        check(B::q_repeat_dim(operand("q_repeat_dim"), 0, 2), values.cat(&values, 0));
        let slices = [Slice::full(), Slice::with_step(4, None, 1)];
        check(B::q_slice(operand("q_slice"), &slices), values.take(1, &second_half));
        for (axis, positions) in [(0, &[2, 0][..]), (1, &second_half)] {
            let indices = on.indices(&Dense::new(&[positions.len()], positions));
            check(B::q_select(operand("q_select"), axis, indices), values.take(axis, positions));
        }
    });
}

fn reshaping_across_blocks_keeps_each_size<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let values = [[1.0; 8], [10.0; 8], [100.0; 8]].concat();
    let tensor = on.quantize(&Dense::new(&[24], values.clone()), &q8(&[8]));
    on.doing_to("q_reshape to [2, 12]", &tensor);
    let reshaped = B::q_reshape(tensor, [2, 12].into());
    assert_near(&on.values(&reshaped).items, &values, |_| 100.0 / 127.0 / 2.0);
}

fn a_transposed_tensor_reshapes_in_its_new_order<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let counting = Dense::from_fn(&[4, 8], |at| (8 * at[0] + at[1] + 1) as f32);
    let tensor = on.quantize(&counting, &per_tensor(QuantValue::Q8S));
    on.doing_to("q_transpose, then q_reshape to [4, 8]", &tensor);
    let moved = B::q_reshape(B::q_transpose(tensor), [4, 8].into());
    assert_near(&on.values(&moved).items[..4], &[1.0, 9.0, 17.0, 25.0], |_| 32.0 / 127.0 / 2.0);
}

fn parts_of_a_single_block_are_its_values<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let tensor = on.quantize(&Dense::new(&[4], [10.0, 127.0, -30.0, 50.0]), &q8(&[4]));
    let operand = |op: &str| {
        on.doing_to(op, &tensor);
        tensor.clone()
    };
    let near = |result, expected: &[f32]| assert_near(&on.values(&result).items, expected, |_| 0.5);
    near(B::q_slice(operand("q_slice"), &[Slice::with_step(0, Some(3), 1)]), &[10.0, 127.0, -30.0]);
    near(B::q_max(operand("q_max")), &[127.0]);
    near(B::q_topk(operand("q_topk"), 0, 2), &[127.0, 50.0]);
    near(B::q_sort(operand("q_sort"), 0, false), &[-30.0, 10.0, 50.0, 127.0]);
    near(B::q_gather(0, operand("q_gather"), on.indices(&Dense::new(&[1], [2]))), &[-30.0]);
    near(B::q_flip(operand("q_flip"), &[0]), &[50.0, -30.0, 127.0, 10.0]);
}

fn a_transposed_row_flattens<B: Backend>(on: &Subject<B>, _: &mut Rng) {
    let values = [10.0, 127.0, -30.0, 50.0];
    let tensor = on.quantize(&Dense::new(&[1, 4], values), &q8(&[4]));
    on.doing_to("q_transpose, then q_reshape to [4]", &tensor);
    let flat = B::q_reshape(B::q_transpose(tensor), [4].into());
    assert_near(&on.values(&flat).items, &values, |_| 0.5);
    on.assert_survives_its_data(&flat);
}

fn each_tile_has_its_own_scale<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let size = |at: &[usize]| [[1e-3, 1.0], [1e3, 1e-6]][at[0] / 2][at[1] / 4];
    let values = Dense::from_fn(&[4, 8], |at| size(&at) * (0.5 + rng.f32() / 2.0));
    let decoded = on.values(&on.quantize(&values, &q8(&[2, 4])));
    let errors = Dense::from_fn(&[4, 8], |at| (decoded.at(&at) - values.at(&at)) / size(&at));
    assert_near(&errors.items, &[0.0; 32], |_| 1.0 / 127.0 / 2.0);
}

fn a_layer_of_ten_outputs_takes_blocks_of_32<B: Backend>(on: &Subject<B>, rng: &mut Rng) {
    let (weight, input) =
        (on.quantize(&Dense::uneven(&[64, 10], rng), &q8(&[32])), Dense::uneven(&[2, 64], rng));
    on.doing_to("q_matmul", &weight);
    let output = B::q_matmul(
        TensorPrimitive::Float(on.floats(&input)),
        TensorPrimitive::QFloat(weight.clone()),
    );
    assert_product(&on.read(output.tensor()), &input, &on.values(&weight), tolerance(on));
}
