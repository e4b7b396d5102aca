//! The device's own float kernels, against Flex's.

use burn::tensor::FloatDType;
use burn::tensor::activation::{gelu, sigmoid, softmax};
use burn::tensor::module::{attention, layer_norm};
use burn::tensor::ops::AttentionModuleOptions;

use super::*;
use crate::support::values;

/// Each value is within `relative` of Flex's, or within `floor`.
#[track_caller]
fn assert_as_on_flex<const D: usize>(
    [relative, floor]: [f32; 2],
    op: impl Fn(&Device) -> Tensor<D>,
) {
    let (actual, expected) = (op(&device()), op(&Device::flex()));
    assert_eq!(actual.dims(), expected.dims());
    for (index, (a, e)) in values(actual).into_iter().zip(values(expected)).enumerate() {
        let is_close = (a - e).abs() <= floor.max(relative * e.abs());
        assert!(
            a == e || is_close || a.is_nan() && e.is_nan(),
            "value {index} is {a}, and {e} on Flex"
        );
    }
}

const SAME: [f32; 2] = [0.0; 2];

#[test]
fn curves_match_at_every_size_of_input() {
    let steps = (-12_000..=12_000).map(|step| step as f32 / 1000.0);
    let sizes = (-37..38).flat_map(|power| [10f32.powi(power), -(10f32.powi(power))]);
    let inputs: Vec<_> = steps.chain(sizes).chain([f32::NAN, f32::INFINITY]).collect();
    let input = |device: &Device| Tensor::<1>::from_data(&inputs[..], device);
    // Flex's own GELU loses the digits of a negative tail to `1 + erf`.
    assert_as_on_flex([4e-7, 3e-7], |device| gelu(input(device)));
    assert_as_on_flex([6e-7, 1e-37], |device| sigmoid(input(device)));
    assert_as_on_flex([4e-7, 0.0], |device| input(device).tanh());
    assert_as_on_flex([4e-7, 0.0], |device| input(device).erf());
}

#[test]
fn softmax_and_layer_norm_match_for_any_row_length() {
    for dims in [[1, 1], [3, 7], [700, 35], [2, 16], [3, 5000]] {
        // Flex adds a row up value by value, so in f32 it is itself off by 1e-5 on a long one.
        let input = |device: &Device, factor: f32| {
            let input = on(device, dims, 1) * factor;
            if *device == Device::flex() { input.cast(FloatDType::F64) } else { input }
        };
        let softmax = |input: Tensor<2>, axis| softmax(input, axis).cast(FloatDType::F32);
        assert_as_on_flex([4e-6, 1e-37], |device| softmax(input(device, 20.0), 1));
        assert_as_on_flex([4e-6, 1e-37], |device| softmax(input(device, 1.0).transpose(), 1));
        assert_as_on_flex([4e-6, 1e-37], |device| softmax(input(device, 1.0), 0));
        for has_beta in [false, true] {
            assert_as_on_flex([1e-5, 4e-6], |device| {
                let beta = has_beta.then(|| on(device, [dims[1]], 3));
                layer_norm(on(device, dims, 1) + 0.5, on(device, [dims[1]], 2), beta, 1e-5)
            });
        }
    }
    let hidden = f32::NEG_INFINITY;
    let rows = [[hidden, 1.0, hidden], [hidden; 3], [f32::NAN, 0.0, 1.0], [1e30, -1e30, 0.0]];
    assert_as_on_flex([1e-6, 0.0], |device| softmax(Tensor::<2>::from_data(rows, device), 1));
}

#[test]
fn arithmetic_is_the_same_under_any_broadcast_and_changes_no_operand() {
    let dims = [3, 70, 50];
    for other in [dims, [1, 1, 50], [3, 70, 1], [1, 70, 50], [1, 1, 1]] {
        assert_as_on_flex(SAME, |device| {
            let (a, b) = (on(device, dims, 1), on(device, other, 2));
            let masked = a.clone().mask_fill(b.clone().greater_elem(0.0), -3.0);
            let masked = masked.mask_fill(b.clone().greater_elem(1e9), 5.0);
            let results = [
                a.clone() + b.clone(),
                b.clone() + a.clone(),
                a.clone() - b.clone(),
                a.clone() * b.clone(),
            ];
            Tensor::cat(
                [&results[..], &[a.clone() / b, masked, a.clone() * 0.3, a.clone() / 0.3, a]]
                    .concat(),
                0,
            )
        });
    }
    assert_as_on_flex(SAME, |device| on(device, [9, 9], 1) + on(device, [9, 9], 2).transpose());
    assert_as_on_flex(SAME, |device| {
        on(device, [9, 9], 1).narrow(0, 2, 4) - on(device, [4, 9], 2).flip([1])
    });
    assert_as_on_flex(SAME, |device| {
        on(device, [1, 9], 1).expand([4, 9]) * 2.0 + on(device, [4, 9], 2)
    });
}

#[test]
fn a_few_rows_by_a_large_matrix_match_in_either_layout() {
    for rows in [2, 7, 16] {
        let input = |device: &Device| on(device, [1, rows, 301], 1) / 16.0;
        assert_as_on_flex([1e-5, 1e-5], |device| {
            input(device).matmul(on(device, [1, 303, 250], 2).narrow(1, 2, 301))
        });
        assert_as_on_flex([1e-5, 1e-5], |device| {
            input(device).matmul(on(device, [1, 250, 301], 2).transpose())
        });
    }
}

#[test]
fn batches_of_small_products_match() {
    for [rows, depth, cols] in [[4, 1, 1], [7, 32, 7], [35, 35, 32], [13, 9, 50]] {
        let bound = [1e-5, 1e-5];
        assert_as_on_flex(bound, |device| {
            on(device, [2, 3, rows, depth], 1).matmul(on(device, [2, 3, depth, cols], 2))
        });
        assert_as_on_flex(bound, |device| {
            on(device, [2, 1, rows, depth], 1).matmul(on(device, [1, 3, depth, cols], 2))
        });
        assert_as_on_flex(bound, |device| {
            let by_head = |tokens, seed| on(device, [2, tokens, 3, depth], seed).swap_dims(1, 2);
            by_head(rows, 1).matmul(by_head(cols, 2).transpose())
        });
    }
}

#[test]
fn products_of_thin_matrices_match_however_they_are_used() {
    let thin = |device: &Device| on(device, [60, 3], 1).matmul(on(device, [3, 50], 2));
    let bound = [1e-5, 1e-6];
    assert_as_on_flex(bound, |device| thin(device) * 2.0 + thin(device).exp());
    assert_as_on_flex(bound, |device| {
        on(device, [4, 60], 3).matmul(thin(device)).matmul(thin(device).transpose())
    });
    assert_as_on_flex(bound, |device| {
        let shared = thin(device);
        (shared.clone() - 1.0).matmul(on(device, [50, 2], 4))
            + shared.matmul(on(device, [50, 2], 5))
    });
}

#[test]
fn attention_matches_with_masks_biases_and_shared_heads() {
    for (masked, biased, kv_heads, scale) in
        [(false, false, 4, None), (true, false, 2, Some(0.7)), (true, true, 1, None)]
    {
        assert_as_on_flex([1e-5, 1e-6], |device| {
            let query = on(device, [2, 13, 4, 20], 1).swap_dims(1, 2) * 4.0;
            let (key, value) =
                (on(device, [2, kv_heads, 19, 20], 2), on(device, [2, kv_heads, 19, 33], 3));
            // The first query sees nothing.
            let mask =
                on(device, [2, 1, 13, 19], 4).slice_fill([0..1, 0..1, 0..1], 1.0).greater_elem(0.1);
            let bias = biased.then(|| on(device, [1, 4, 1, 19], 5));
            let options = AttentionModuleOptions { scale, ..Default::default() };
            attention(query, key, value, masked.then_some(mask), bias, options)
        });
    }
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let config = nn::transformer::TransformerEncoderConfig::new(64, 256, 4, 1);
    let model = packed(config.init(&device()), Format::Q8_0, Compute::Int8);
    let run = |threads| {
        let input = nn::transformer::TransformerEncoderInput::new(on(&device(), [8, 50, 64], 1));
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .unwrap()
            .install(|| values(model.forward(input)))
    };
    assert!(run(1) == run(3));
}

#[test]
fn long_attention_holds_no_scores_even_if_it_is_spelled_out() {
    let layer = seeded(nn::attention::MultiHeadAttentionConfig::new(16, 2).init(&private_device()));
    let run = |layer: &nn::attention::MultiHeadAttention, tokens: usize| {
        let device = layer.devices().remove(0);
        let input = nn::attention::MhaInput::self_attn(on(&device, [1, tokens, 16], 1));
        layer.forward(input.mask_pad(on(&device, [1, tokens], 2).greater_elem(0.2))).context
    };
    assert_close(run(&layer, 1100), run(&decoded(&layer), 1100), EXACT, "the layer");
    let (peak, _) = allocated(|| drop(values(run(&layer, 4000))));
    assert!(peak < 4000 * 4000, "{peak} bytes");
}

#[test]
fn any_reshape_of_any_permutation_matches() {
    let orders = [[0, 1, 2, 3], [0, 2, 3, 1], [3, 2, 1, 0], [1, 0, 2, 3], [2, 3, 0, 1]];
    let shapes = [
        [1, 6, 4, 10],
        [6, 40, 1, 1],
        [4, 10, 6, 1],
        [2, 3, 4, 10],
        [240, 1, 1, 1],
        [4, 2, 5, 6],
        [10, 4, 3, 2],
    ];
    for (order, shape) in orders.into_iter().flat_map(|order| shapes.map(|shape| (order, shape))) {
        assert_as_on_flex(SAME, |device| {
            on(device, [1, 6, 4, 10], 1).permute(order).reshape(shape) * 2.0
        });
    }
}
