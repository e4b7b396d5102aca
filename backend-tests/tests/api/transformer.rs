//! The fused steps of a transformer, against Burn's own ops.

use burn::nn::RotaryEncodingConfig;
use burn::prelude::*;
use burn::tensor::{DType, activation::silu, module::attention, ops::AttentionModuleOptions};
use burn_quant::transformer::{
    KvCache, KvFormat, Pairing, Rotation, project, project_gated, rms_norm,
};
use burn_quant::{Format, QLinear, QTensor};

use crate::support::{assert_refused, device, relative_error, uneven, values};

/// `[query, key, value]` for two sequences, in values that f16 holds.
fn operands(heads: usize, kv_heads: usize, tokens: usize, size: usize) -> [Tensor<4>; 3] {
    [(heads, 1), (kv_heads, 2), (kv_heads, 3)].map(|(heads, seed)| {
        (uneven([2, heads, tokens, size], seed) * 4.0).cast(DType::F16).cast(DType::F32)
    })
}

/// Burn's attention, one query at a time over the keys that it may see.
fn reference([query, key, value]: &[Tensor<4>; 3], window: usize) -> Tensor<4> {
    let [_, heads, tokens, _] = query.dims();
    let shared = Tensor::from_data(
        TensorData::new(
            Vec::from_iter((0..heads).map(|head| (head * key.dims()[1] / heads) as i32)),
            [heads],
        ),
        &device(),
    );
    let one = |token: usize| {
        let seen = |all: &Tensor<4>| {
            all.clone()
                .narrow(2, (token + 1).saturating_sub(window), window.min(token + 1))
                .select(1, shared.clone())
        };
        attention(
            query.clone().narrow(2, token, 1),
            seen(key),
            seen(value),
            None,
            None,
            AttentionModuleOptions::default(),
        )
    };
    Tensor::cat((0..tokens).map(one).collect(), 2)
}

fn in_passes(cache: &mut KvCache, operands: &[Tensor<4>; 3], passes: &[usize]) -> Tensor<4> {
    let pass = |&len: &usize| {
        let [query, key, value] = operands.clone().map(|all| all.narrow(2, cache.len(), len));
        cache.attend(query, key, value).unwrap()
    };
    Tensor::cat(passes.iter().map(pass).collect(), 2)
}

#[test]
fn attention_equals_burns_for_any_grouping_size_and_window() {
    for (heads, kv_heads, size, window) in
        [(9, 3, 64, 70), (2, 2, 20, 70), (5, 1, 96, 23), (4, 2, 128, 1)]
    {
        let operands = operands(heads, kv_heads, 70, size);
        let (expected, cache) =
            (reference(&operands, window), |format| KvCache::new(window, format).sliding());
        let whole = in_passes(&mut cache(KvFormat::F16), &operands, &[70]);
        assert!(relative_error(whole.clone(), expected.clone()) < 1e-11);
        assert_eq!(
            values(in_passes(&mut cache(KvFormat::F16), &operands, &[17, 1, 1, 46, 5])),
            values(whole)
        );
        assert!(
            relative_error(
                in_passes(&mut cache(KvFormat::Q8_0), &operands, &[69, 1]),
                expected.clone()
            ) < 2e-4
        );
        // Under autodiff it is made of Burn's ops, as on a GPU.
        let composed =
            in_passes(&mut cache(KvFormat::F16), &operands.map(Tensor::from_inner), &[17, 1, 52]);
        assert!(relative_error(composed.inner(), expected) < 1e-11);
    }
}

#[test]
fn a_later_token_cannot_spoil_an_earlier_one() {
    let [query, key, value] = operands(1, 1, 4, 32);
    let spoilt = |all: Tensor<4>| all.slice_fill(s![.., .., 3, ..], f32::NAN);
    let mixed =
        values(KvCache::new(4, KvFormat::F16).attend(query, spoilt(key), spoilt(value)).unwrap());
    assert!(mixed[..96].iter().all(|x| x.is_finite()) && mixed[96].is_nan());
}

#[test]
fn a_refused_call_leaves_the_cache_as_it_was() {
    let (mut cache, [query, key, value]) = (KvCache::new(5, KvFormat::Q8_0), operands(4, 2, 3, 32));
    cache.attend(query.clone(), key.clone(), value.clone()).unwrap();
    assert_refused(
        cache.attend(query.clone(), key.clone(), value.clone()),
        &["6 tokens", "capacity of 5"],
    );
    assert_refused(
        cache.attend(query.clone().narrow(1, 0, 3), key, value),
        &["[2, 2, 3, 32]", "query"],
    );
    assert_refused(cache.attend(query.clone(), query.clone(), query), &["those in the cache"]);
    assert_eq!(cache.len(), 3);
}

#[test]
fn a_value_that_the_cache_cannot_hold_is_refused() {
    for (format, large) in [(KvFormat::F16, 7e4), (KvFormat::Q8_0, 1e7)] {
        let (mut cache, [query, key, value]) = (KvCache::new(5, format), operands(2, 2, 3, 32));
        let beyond = |all: &Tensor<4>| all.clone().slice_fill(s![1, 0, 2, 5], large);
        assert_refused(
            cache.attend(query.clone(), beyond(&key), value.clone()),
            &["keys or values", "f16"],
        );
        assert_refused(cache.attend(query, key, beyond(&value)), &["keys or values", "f16"]);
        assert!(cache.is_empty());
    }
}

#[test]
fn gradients_through_the_cache_follow_any_loss_scale() {
    let gradients = |scale: f32| {
        let all = operands(2, 1, 6, 16).map(|one| Tensor::from_inner(one).require_grad());
        let mixed = in_passes(&mut KvCache::new(6, KvFormat::F16), &all, &[4, 2]);
        let gradients = (mixed.square().sum() * scale).backward();
        all.map(|one| one.grad(&gradients).unwrap() / scale)
    };
    for scale in [1e-6, 65536.0] {
        for (actual, expected) in gradients(scale).into_iter().zip(gradients(1.0)) {
            assert!(relative_error(actual, expected) < 1e-10, "{scale}");
        }
    }
}

fn layer(outputs: usize, format: Format, bias: bool) -> QLinear {
    QLinear::from_packed(
        QTensor::quantize(uneven([outputs, 288], outputs as u64), format).unwrap(),
        bias.then(|| uneven([outputs], 4)),
    )
    .unwrap()
}

#[test]
fn projections_equal_each_layer_alone() {
    for (rows, last) in [(1, Format::Q6_K), (37, Format::Q4_K), (5, Format::NF4), (3, Format::F16)]
    {
        let (input, layers) = (
            uneven([2, rows, 288], 5),
            [
                layer(200, Format::Q4_0, false),
                layer(33, Format::Q4_0, true),
                layer(200, last, false),
            ],
        );
        for (together, layer) in
            project(layers.each_ref(), input.clone()).unwrap().into_iter().zip(&layers)
        {
            assert_eq!(together.into_data(), layer.forward(input.clone()).into_data());
        }
        for [gate, up] in [[&layers[0], &layers[2]], [&layers[1], &layers[1]]] {
            let expected =
                silu(gate.forward(input.clone() * 9.0)) * up.forward(input.clone() * 9.0);
            assert!(
                relative_error(project_gated(gate, up, input.clone() * 9.0).unwrap(), expected)
                    < 1e-12
            );
        }
        assert_refused(project_gated(&layers[0], &layers[1], input), &["200", "33"]);
        assert_refused(project(layers.each_ref(), uneven([1, 32], 6)), &["288"]);
    }
}

#[test]
fn norm_and_rotation_equal_burns() {
    let (input, mut norm) = (uneven([2, 3, 9, 20], 7), nn::RmsNormConfig::new(20).init(&device()));
    norm.gamma = burn::module::Param::from_tensor(uneven([20], 8));
    assert!(
        relative_error(rms_norm(&norm, input.clone()).unwrap(), norm.forward(input.clone()))
            < 1e-13
    );

    let burns = |x: Tensor<4>| RotaryEncodingConfig::new(20, 20).init(&device()).apply(x, 5);
    let frequencies = Vec::from_iter((0..10).map(|pair| 1e4f32.powf(-0.1 * pair as f32)));
    let turn = |x: Tensor<4>, first: usize| {
        x.reshape([2, 3, 9, first, 20 / first]).swap_dims(3, 4).reshape([2, 3, 9, 20])
    };
    for (pairing, expected) in [
        (Pairing::Neighbours, burns(input.clone())),
        (Pairing::Halves, turn(burns(turn(input.clone(), 2)), 10)),
    ] {
        let rotation = |device| Rotation::new(&frequencies, 5..14, pairing, &device);
        assert!(
            relative_error(rotation(device()).apply(input.clone()).unwrap(), expected.clone())
                < 1e-11
        );
        assert!(
            relative_error(
                rotation(device().autodiff())
                    .apply(Tensor::from_inner(input.clone()))
                    .unwrap()
                    .inner(),
                expected
            ) < 1e-11
        );
        assert_refused(rotation(device()).apply(input.clone().narrow(2, 0, 8)), &["tokens"]);
    }
}

/// Reads tokens through one attention layer, and gives the last output.
fn step(layers: &[QLinear; 3], cache: &mut KvCache, input: Tensor<3>) -> Tensor<4> {
    let by_head = |x: Tensor<3>| {
        let tokens = x.dims()[1];
        x.reshape([1, tokens as isize, -1, 32]).swap_dims(1, 2)
    };
    let [query, key, value] = project(layers.each_ref(), input).unwrap().map(by_head);
    cache.attend(query, key, value).unwrap()
}

#[test]
fn results_depend_neither_on_the_threads_nor_on_other_callers() {
    let layers = [256, 64, 64].map(|outputs| layer(outputs, Format::Q5_K, false));
    let run = |layers: &[QLinear; 3]| {
        let mut cache = KvCache::new(100, KvFormat::F16);
        [90, 1].map(|tokens| values(step(layers, &mut cache, uneven([1, tokens, 288], 9))))
    };
    let with_threads = |count| {
        rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap().install(|| run(&layers))
    };
    let alone = with_threads(1);
    assert!(with_threads(5) == alone);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..10).for_each(|_| assert!(run(&layers) == alone)));
        }
    });
}

#[test]
fn memory_stays_flat_over_ten_thousand_steps_with_a_bounded_cache() {
    let (layers, mut cache) = (
        [64, 32, 32].map(|outputs| layer(outputs, Format::Q4_0, false)),
        KvCache::new(100, KvFormat::Q8_0).sliding(),
    );
    let input = uneven([1, 1, 288], 10);
    let mut steps = |count| (0..count).for_each(|_| drop(step(&layers, &mut cache, input.clone())));
    steps(100);
    assert_eq!(allocation_counter::measure(|| steps(10_000)).bytes_current, 0);
    assert_eq!((cache.len(), cache.size_in_bytes()), (10_100, 2 * 128 * 34));
}
