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
fn the_8_bit_cache_bears_a_large_channel() {
    for size in [64, 96, 256] {
        let [query, key, value] = operands(4, 2, 40, size);
        let at = s![.., .., .., 5];
        let operands = [query.slice_fill(at, 0.0), key.slice_fill(at, 300.0), value];
        let actual = in_passes(&mut KvCache::new(40, KvFormat::Q8_0), &operands, &[39, 1]);
        let mut plain = operands.clone();
        plain[1] = QTensor::quantize(plain[1].clone(), Format::Q8_0).unwrap().dequantize();
        let [rotated, plain] = [actual, reference(&plain, 40)]
            .map(|mixed| relative_error(mixed, reference(&operands, 40)));
        assert!(rotated < plain / 4.0, "{size}: {rotated} against {plain}");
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
    for (format, large) in [(KvFormat::F16, 7e4), (KvFormat::Q8_0, 1e8)] {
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

/// The CPU's kernel, and Burn's own ops, which autodiff takes as a GPU does.
fn on_both_paths(test: impl Fn([Tensor<4>; 3])) {
    test(operands(4, 2, 12, 32));
    test(operands(4, 2, 12, 32).map(Tensor::from_inner));
}

#[test]
fn a_truncated_cache_goes_on_as_if_it_had_read_no_more() {
    on_both_paths(|all| {
        let fresh = || KvCache::new(12, KvFormat::F16);
        let (expected, mut cache) = (in_passes(&mut fresh(), &all, &[12]), fresh());
        for len in [7, 0] {
            cache.clear();
            let spoilt = all.clone().map(|one| one.slice_fill(s![.., .., len.., ..], f32::NAN));
            in_passes(&mut cache, &spoilt, &[10]);
            cache.truncate(len).unwrap();
            cache.truncate(99).unwrap();
            let rest = in_passes(&mut cache, &all, &[1, 11 - len]);
            assert!(relative_error(rest, expected.clone().narrow(2, len, 12 - len)) < 1e-11);
        }
        cache.clear();
        assert_eq!((cache.len(), cache.size_in_bytes()), (0, 0));
        in_passes(&mut cache, &operands(1, 1, 2, 16), &[2]);
    });
}

#[test]
fn a_sliding_cache_goes_back_only_as_far_as_it_has_the_tokens() {
    on_both_paths(|all| {
        let fresh = || KvCache::new(4, KvFormat::F16).sliding();
        let (expected, mut cache) = (in_passes(&mut fresh(), &all, &[12]), fresh());
        in_passes(&mut cache, &all, &[9]);
        cache.truncate(8).unwrap();
        assert_refused(cache.truncate(7), &["sliding", "go back to 7"]);
        assert!(
            relative_error(in_passes(&mut cache, &all, &[4]), expected.clone().narrow(2, 8, 4))
                < 1e-11
        );
        cache.truncate(0).unwrap();
        assert!(relative_error(in_passes(&mut cache, &all, &[12]), expected) < 1e-11);
    });
}

#[test]
fn an_attention_scale_replaces_the_usual_one() {
    on_both_paths(|all| {
        let scaled =
            in_passes(&mut KvCache::new(12, KvFormat::F16).with_scale(0.5), &all, &[11, 1]);
        let [query, key, value] = all;
        let expected =
            KvCache::new(12, KvFormat::F16).attend(query * 0.5 * 32f32.sqrt(), key, value);
        assert!(relative_error(scaled, expected.unwrap()) < 1e-11);
    });
}

#[test]
fn sequences_of_different_lengths_attend_as_each_would_alone() {
    on_both_paths(|all| {
        for capacity in [12, 5] {
            let fresh = || KvCache::new(capacity, KvFormat::F16).sliding();
            let (expected, mut cache) = (in_passes(&mut fresh(), &all, &[12]), fresh());
            let pass = |cache: &mut KvCache, counts: [usize; 2]| {
                let starts = [0, 1].map(|at| cache.lengths().get(at).copied().unwrap_or(0));
                let padded = |all: &Tensor<4>, padding: f32| {
                    let mut out =
                        all.clone().narrow(2, 0, counts[0].max(counts[1])).full_like(padding);
                    for at in (0..2).filter(|&at| counts[at] > 0) {
                        let own = all.clone().narrow(0, at, 1).narrow(2, starts[at], counts[at]);
                        out = out.slice_assign(s![at..at + 1, .., 0..counts[at], ..], own);
                    }
                    out
                };
                let [query, key, value] = all.each_ref().map(|all| padded(all, f32::NAN));
                let mixed = cache.attend_padded(query, key, value, &counts).unwrap();
                assert!(relative_error(mixed, padded(&expected, 0.0)) < 1e-11, "{counts:?}");
            };
            [[2, 2], [6, 1], [1, 1], [0, 3]]
                .into_iter()
                .for_each(|counts| pass(&mut cache, counts));
            cache.truncate_sequence(0, 0).unwrap();
            assert_eq!(cache.lengths(), [0, 7]);
            pass(&mut cache, [4, 4]);

            let [query, key, value] = all.clone();
            assert_refused(cache.attend_padded(query, key, value, &[13, 1]), &["counts"]);
            assert_refused(cache.truncate_sequence(2, 0), &["2"]);
        }
    });
}

#[test]
fn each_sequence_turns_from_its_own_position() {
    on_both_paths(|[input, ..]| {
        let (frequencies, device) = ([0.3; 16], input.device());
        let alone = [(0, 5), (1, 40)].map(|(sequence, start)| {
            let rotation = Rotation::new(&frequencies, start..start + 12, Pairing::Halves, &device);
            rotation.apply(input.clone().narrow(0, sequence, 1)).unwrap()
        });
        let both = Rotation::for_batch(&frequencies, &[5, 40], 12, Pairing::Halves, &device);
        assert_eq!(
            values(both.apply(input.clone()).unwrap()),
            values(Tensor::cat(alone.into(), 0))
        );
        assert_refused(both.apply(input.narrow(0, 0, 1)), &["sequences"]);
    });
}
