//! Seeded random programs, which must give on the device what they give on Flex.

use burn::tensor::activation::{gelu, log_sigmoid, relu, sigmoid, silu, softmax};
use burn::tensor::module::{avg_pool2d, conv2d, layer_norm, max_pool2d};
use burn::tensor::ops::{AvgPoolOptions, ConvOptions, MaxPoolOptions};
use burn::tensor::{DType, s};
use fastrand::Rng;

use super::*;
use crate::support::values;

const OPS: usize = 30;

/// One more tensor from those that there are. Values stay near one, so that errors do not grow.
fn step(rng: &mut Rng, pool: &mut Vec<Tensor<4>>) -> Tensor<4> {
    let index = rng.usize(pool.len().saturating_sub(4)..pool.len());
    // The last holder of a tensor lets its op be extended, and its memory be reused.
    let x = if pool.len() > 2 && rng.bool() { pool.remove(index) } else { pool[index].clone() };
    let (dims @ [batch, channels, height, width], device) = (x.dims(), x.device());
    let (axis, other, seed) = (rng.usize(..4), rng.usize(..4), rng.u64(..));
    let fresh = |dims| on(&device, dims, seed).cast(x.dtype());
    let broadcast = dims.map(|len| if rng.bool() { len } else { 1 });
    let twins = Vec::from_iter(pool.iter().filter(|one| one.dims() == dims));
    let y =
        rng.choice(twins).filter(|_| rng.bool()).map_or_else(|| fresh(broadcast), Tensor::clone);
    let is_small = dims.iter().product::<usize>() < 20_000;
    match rng.usize(..30) {
        0 => x + y,
        1 => y - x,
        2 => x * y.tanh(),
        3 => x / (y.abs() + 1.0),
        4 => x * 0.7 + 0.1,
        5 => relu(x),
        6 => x.clamp(-0.3, 0.6),
        7 => gelu(x),
        8 => silu(x),
        9 => sigmoid(x).log(),
        10 => log_sigmoid(x),
        11 => softmax(x, axis),
        12 => x.swap_dims(axis, other),
        13 => x.permute([0, 2, 3, 1]),
        14 => x.reshape([batch, height, channels, width]),
        15 => x.narrow(axis, dims[axis] / 3, dims[axis].div_ceil(2)),
        16 => x.flip([axis as isize]),
        17 if is_small => Tensor::cat(vec![x, y.expand(dims)], axis),
        18 => x.clone() - x.mean_dim(axis),
        19 => x.mask_fill(on(&device, broadcast, seed).greater_elem(0.1), 0.5),
        20 => x.clone().matmul(fresh([1, 1, width, rng.usize(1..40)])) / width as f32,
        21 if height < 60 => {
            let scores = x.clone().matmul(x.clone().transpose()) / width as f32;
            softmax(scores, 3).matmul(x)
        }
        22 => {
            let weight = fresh([rng.usize(1..24), channels, 3, 1]) / channels as f32;
            conv2d(x, weight, None, ConvOptions::new([1, 2], [1, 0], [1, 1], 1))
        }
        23 => max_pool2d(x, MaxPoolOptions::new([3, 3]).with_stride([2, 1]).with_padding([1, 1])),
        24 => avg_pool2d(x, AvgPoolOptions::new([2, 2]).with_stride([1, 1]).with_padding([1, 1])),
        25 => layer_norm(x.clone(), fresh([1, 1, 1, width]).reshape([width]), None, 0.1),
        26 => x.slice_assign(s![..1], y.expand(dims).narrow(0, 0, 1)),
        27 => (x.powi_scalar(2) + 1.0).sqrt().recip(),
        28 => x.mean_dim(axis).expand(dims),
        _ => -x,
    }
}

/// The tensors that a program leaves, and its input's gradient. `reads` picks some to read on the way.
fn run(device: &Device, dtype: DType, seed: u64, reads: Option<u64>) -> Vec<Tensor<4>> {
    let (mut rng, mut reads) = (Rng::with_seed(seed), reads.map(Rng::with_seed));
    let dims = [rng.usize(1..3), rng.usize(1..40), rng.usize(1..20), rng.usize(1..36)];
    let input = on(device, dims, seed).cast(dtype);
    let input = if device.is_autodiff() { input.require_grad() } else { input };
    let mut pool = vec![input.clone()];
    for _ in 0..OPS {
        let next = step(&mut rng, &mut pool);
        pool.push(next);
        if let Some(one) = reads.as_mut().and_then(|reads| pool.get(reads.usize(..2 * pool.len())))
        {
            one.to_data();
        }
    }
    if device.is_autodiff() {
        let loss =
            pool.iter().map(|one| one.clone().sin().sum()).fold(input.clone().sum(), Tensor::add);
        return vec![input.grad(&loss.backward()).unwrap()];
    }
    pool
}

#[track_caller]
fn assert_as_on_flex(own: Vec<Tensor<4>>, flex: Vec<Tensor<4>>, bound: f32, seed: u64) {
    for (index, (own, flex)) in own.into_iter().zip(flex).enumerate() {
        assert_eq!((own.dims(), own.dtype()), (flex.dims(), flex.dtype()), "program {seed}");
        let (own, flex) = (values(own), values(flex));
        let size = flex.iter().fold(1f32, |size, value| size.max(value.abs()));
        let far =
            own.iter().zip(&flex).find(|(a, b)| (*a - *b).abs().total_cmp(&(bound * size)).is_gt());
        assert!(far.is_none(), "program {seed}, tensor {index}: {far:?}");
    }
}

#[test]
fn programs_give_what_flex_gives() {
    for (dtype, bound, seeds) in [
        (DType::F32, 2e-5, 0..60),
        (DType::F16, 2e-2, 60..75),
        (DType::BF16, 1e-1, 75..90),
        (DType::F64, 1e-9, 90..93),
    ] {
        for seed in seeds {
            let [own, flex] = [device(), Device::flex()].map(|on| run(&on, dtype, seed, None));
            assert_as_on_flex(own, flex, bound, seed);
        }
    }
}

#[test]
fn a_result_does_not_depend_on_when_anything_is_read() {
    for (seed, dtype) in (100..140).zip([DType::F32, DType::F32, DType::F16].into_iter().cycle()) {
        let [late, early] = [None, Some(seed)].map(|reads| {
            Vec::from_iter(run(&device(), dtype, seed, reads).into_iter().map(values))
        });
        assert!(late == early, "program {seed}");
    }
}

#[test]
fn gradients_of_programs_are_those_of_flex() {
    for seed in 200..212 {
        let [own, flex] =
            [device(), Device::flex()].map(|on| run(&on.autodiff(), DType::F32, seed, Some(seed)));
        assert_as_on_flex(own, flex, 1e-4, seed);
    }
}

#[test]
fn threads_may_read_the_same_waiting_tensors() {
    for seed in 300..310 {
        let expected =
            Vec::from_iter(run(&device(), DType::F32, seed, None).into_iter().map(values));
        let tensors = run(&device(), DType::F32, seed, None);
        std::thread::scope(|scope| {
            for first in 0..3 {
                let (tensors, expected) = (&tensors, &expected);
                scope.spawn(move || {
                    for index in
                        (0..tensors.len()).rev().cycle().skip(3 * first).take(tensors.len())
                    {
                        assert!(
                            values(tensors[index].clone()) == expected[index],
                            "program {seed}"
                        );
                    }
                });
            }
        });
    }
}

#[test]
fn a_panic_spoils_only_what_needs_its_result() {
    let device = private_device();
    let table = on(&device, [300, 300], 1).exp();
    let bad = table.clone().select(0, Tensor::from_data([0, 300], &device)) + 1.0;
    for _ in 0..2 {
        let read = std::panic::AssertUnwindSafe(|| values(bad.clone()));
        assert!(std::panic::catch_unwind(read).is_err());
    }
    assert_close(table, on(&Device::flex(), [300, 300], 1).exp(), EXACT, "its input");
}

#[test]
fn a_loop_that_never_reads_keeps_little() {
    let device = private_device();
    let peak = |steps: usize, len: usize| {
        let work = || {
            let mut total = Tensor::<1>::zeros([len], &device);
            for step in 0..steps {
                total = total * 0.5 + Tensor::from_data(&vec![step as f32; len][..], &device).sin();
            }
        };
        allocated(work).0
    };
    assert!(peak(300, 1 << 18) < 100 << 20);
    assert!(peak(12_000, 8) < 16 << 20);
}

#[test]
fn extreme_values_give_what_flex_gives() {
    let tails =
        |device: &Device| sigmoid(Tensor::<1>::from_data([-90.0, -100.0, 90.0], device)).log();
    assert_close(tails(&device()), tails(&Device::flex()), 1e-6, "the tails");
    let thin = |device: &Device| {
        let full =
            |dims: [usize; 2], value: f32| Tensor::<2>::full(dims, value, (device, DType::F16));
        full([4, 64], 200.0).matmul(full([64, 2], 200.0).matmul(full([2, 64], 1e-4)))
    };
    assert_close(thin(&device()), thin(&Device::flex()), 1e-5, "thin factors");
}
