//! A whole decode step on the GPU. It counts what the process does, so its cases run one at a time.

use backend_tests::which_gpu;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use burn::module::Param;
use burn::nn::{Embedding, Linear, RmsNorm};
use burn::prelude::*;
use burn::tensor::DType;
use burn_cubecl::cubecl::logging::{LaunchObservation, LaunchObserver};
use burn_quant::transformer::{
    KvCache, KvFormat, Pairing, Replay, Rotation, project, project_gated, rms_norm,
};
use burn_quant::{Compute, Error, Format, QEmbedding, QLinear, QuantizeModule};
use burn_quant_suite::{Trial, run};

const WIDTH: usize = 128;
const HEAD: usize = 32;

static LAUNCHES: AtomicUsize = AtomicUsize::new(0);
static READ_BACKS: AtomicUsize = AtomicUsize::new(0);
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Counter;

impl LaunchObserver for Counter {
    fn launched(&self, _: &'static str) {
        LAUNCHES.fetch_add(1, Relaxed);
    }
}

/// wgpu logs each buffer that it maps for the host.
impl log::Log for Counter {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        if record.target().starts_with("burn_quant") {
            WARNINGS.lock().unwrap().push(record.args().to_string());
        } else if record.target() == "wgpu_core::device::global"
            && record.args().to_string().starts_with("Buffer::map_async")
        {
            READ_BACKS.fetch_add(1, Relaxed);
        }
    }

    fn flush(&self) {}
}

/// The launches and the read-backs of some work.
fn count(work: impl FnOnce()) -> [usize; 2] {
    let _observation = LaunchObservation::new(Arc::new(Counter));
    let before = [&LAUNCHES, &READ_BACKS].map(|count| count.load(Relaxed));
    log::set_max_level(log::LevelFilter::Trace);
    work();
    log::set_max_level(log::LevelFilter::Warn);
    [LAUNCHES.load(Relaxed) - before[0], READ_BACKS.load(Relaxed) - before[1]]
}

fn values<const D: usize>(dims: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values = (0..dims.iter().product()).map(|_| rng.f32() - 0.5);
    Tensor::from_data(TensorData::new(values.collect(), dims), device)
}

fn assert_close<const D: usize>(actual: Tensor<D>, expected: Tensor<D>, bound: f32) {
    let [actual, expected] = [actual, expected]
        .map(|one| Tensor::<D>::from_data(one.into_data().convert::<f32>(), &Device::flex()));
    let error: f32 =
        ((actual - expected.clone()).square().sum() / expected.square().sum()).into_scalar();
    assert!(error < bound, "{error}");
}

/// Two blocks that share their weights.
struct Model {
    table: QEmbedding,
    norm: RmsNorm,
    layers: [QLinear; 7],
}

impl Model {
    fn new(device: &Device, compute: Compute) -> Self {
        let mut seed = 0;
        let mut layers = [WIDTH, 2 * HEAD, 2 * HEAD, WIDTH, WIDTH, WIDTH, WIDTH].map(|outputs| {
            seed += 1;
            let weight = Param::from_tensor(values([WIDTH, outputs], seed, device) / 2.0);
            QLinear::from(Linear { weight, bias: None }).with_compute(compute)
        });
        let weight = Param::from_tensor(values([50, WIDTH], 10, device));
        let mut table = QEmbedding::from(Embedding { weight }).with_compute(compute);
        layers.quantize(Format::Q4_0).unwrap();
        table.quantize(Format::Q4_0).unwrap();
        let gamma = Param::from_tensor(values([WIDTH], 11, device) + 1.0);
        Self { table, norm: RmsNorm { gamma, epsilon: 1e-5 }, layers }
    }

    fn logits(
        &self,
        mut x: Tensor<2>,
        rotations: &[Rotation],
        caches: &mut [KvCache],
    ) -> Result<Tensor<2>, Error> {
        let ([query, key, value, out, gate, up, down], tokens) = (&self.layers, x.dims()[0]);
        for cache in caches {
            let [query, key, value] =
                project([query, key, value], rms_norm(&self.norm, x.clone())?)?.map(|all| {
                    all.reshape([1, tokens as isize, -1, HEAD as isize]).swap_dims(1, 2)
                });
            let mixed =
                cache.attend(rotations[0].apply(query)?, rotations[0].apply(key)?, value)?;
            x = out.forward(mixed.swap_dims(1, 2).reshape([tokens, WIDTH])) + x;
            x = down.forward(project_gated(gate, up, rms_norm(&self.norm, x.clone())?)?) + x;
        }
        Ok(self.table.project(x))
    }

    /// The arguments of a step that reads tokens at these positions.
    fn tokens(&self, positions: std::ops::Range<usize>) -> (Tensor<2>, [Rotation; 1]) {
        let ids = Vec::from_iter(positions.clone().map(|position| (position * 7 % 50) as u32));
        let x = self.table.look_up(&ids).unwrap();
        let frequencies = Vec::from_iter((0..HEAD / 2).map(|pair| 0.7f32.powi(pair as i32)));
        let rotation = Rotation::new(&frequencies, positions, Pairing::Halves, &x.device());
        (x, [rotation])
    }

    fn read(&self, tokens: usize, caches: &mut [KvCache]) -> Tensor<2> {
        let (x, rotations) = self.tokens(caches[0].len()..caches[0].len() + tokens);
        self.logits(x, &rotations, caches).unwrap()
    }

    fn replay<'a>(&'a self, caches: &'a mut [KvCache]) -> Replay<'a, 2, Error> {
        // SAFETY: the step reads only the model, which it borrows.
        unsafe { Replay::new(caches, |x, rotations, caches| self.logits(x, rotations, caches)) }
    }

    fn next(&self, replay: &mut Replay<'_, 2, Error>) -> Result<Tensor<2>, Error> {
        let position = replay.caches()[0].len();
        let (x, rotations) = self.tokens(position..position + 1);
        replay.run(x, &rotations)
    }
}

fn two(cache: KvCache) -> [KvCache; 2] {
    [cache.clone(), cache]
}

fn launches_and_read_backs_do_not_grow_with_the_context(gpu: &Device) {
    let (model, mut caches) =
        (Model::new(gpu, Compute::Int8), two(KvCache::new(4096, KvFormat::F16)));
    let choose = |logits: Tensor<2>| assert!(logits.argmax(1).into_scalar::<i64>() < 50);
    let counts = [4, 300, 800].map(|tokens| {
        model.read(tokens, &mut caches);
        choose(model.read(1, &mut caches));
        let plain = count(|| choose(model.read(1, &mut caches)));
        let mut replay = model.replay(&mut caches);
        (0..2).for_each(|_| choose(model.next(&mut replay).unwrap()));
        let replayed = count(|| choose(model.next(&mut replay).unwrap()));
        // A step that read anything back could not have been recorded.
        assert!(replay.is_captured());
        [plain, replayed]
    });
    eprintln!("Launches and read-backs of a step, and of its replay: {:?}", counts[0]);
    assert_eq!(counts, [counts[0]; 3]);
    let [plain, replayed] = counts[0];
    assert!(plain[0] <= 60 && replayed[0] <= 8);
    // Only wgpu tells of its read-backs.
    let one = count(|| assert_eq!(Tensor::<1>::ones([1], gpu).into_scalar::<f32>(), 1.0))[1];
    assert!(one == 1 || cfg!(feature = "cuda"));
    // Beside the choice, a flag for values beyond f16 is read: for each cache, or once in a replay.
    assert_eq!([plain[1], replayed[1]], [3 * one, 2 * one]);
}

/// Across an enlargement of the buffers, around a sliding cache's ring, and on our own device.
fn a_replay_gives_what_the_cpu_does(gpu: &Device) {
    let ours = burn_quant::device_on(gpu).unwrap();
    for (device, cache, prompt) in [
        (gpu, KvCache::new(260, KvFormat::F16), 252),
        (&ours, KvCache::new(6, KvFormat::F16).sliding(), 3),
    ] {
        let [model, on_cpu] = [device, &Device::flex()].map(|one| Model::new(one, Compute::Exact));
        let (mut caches, mut expected) = (two(cache.clone()), two(cache));
        assert_close(model.read(prompt, &mut caches), on_cpu.read(prompt, &mut expected), 1e-5);
        let (mut fork, mut expected_fork) = (caches.clone(), expected.clone());
        let mut replay = model.replay(&mut caches);
        let logits = Vec::from_iter((0..8).map(|_| model.next(&mut replay).unwrap()));
        assert!(replay.is_captured());
        for logits in logits {
            assert_close(logits, on_cpu.read(1, &mut expected), 1e-5);
        }
        assert_eq!(model.next(&mut replay).is_err(), prompt == 252, "only one cache is full");
        assert_close(model.read(2, &mut fork), on_cpu.read(2, &mut expected_fork), 1e-5);
    }
}

/// The graph goes on to write over every slot of the ring.
fn a_clone_taken_during_a_replay_is_its_own(gpu: &Device) {
    let [model, on_cpu] = [gpu, &Device::flex()].map(|one| Model::new(one, Compute::Exact));
    let cache = KvCache::new(4, KvFormat::F16).sliding();
    let (mut caches, mut expected) = (two(cache.clone()), two(cache));
    model.read(3, &mut caches);
    on_cpu.read(6, &mut expected);
    let mut replay = model.replay(&mut caches);
    (0..3).for_each(|_| drop(model.next(&mut replay).unwrap()));
    assert!(replay.is_captured());
    let mut fork = replay.caches().to_vec();
    (0..6).for_each(|_| drop(model.next(&mut replay).unwrap()));
    assert!(replay.is_captured());
    assert_close(model.read(1, &mut fork), on_cpu.read(1, &mut expected), 1e-5);
}

fn a_step_that_clones_a_cache_runs_without_a_graph_and_says_so(gpu: &Device) {
    let [model, on_cpu] = [gpu, &Device::flex()].map(|one| Model::new(one, Compute::Exact));
    let [mut caches, mut expected] = [(); 2].map(|()| two(KvCache::new(16, KvFormat::F16)));
    model.read(3, &mut caches);
    on_cpu.read(3, &mut expected);
    let step = |x: Tensor<2>, rotations: &[Rotation], caches: &mut [KvCache]| {
        drop(caches.to_vec());
        model.logits(x, rotations, caches)
    };
    // SAFETY: the step reads only the model, which it borrows.
    let mut replay = unsafe { Replay::new(&mut caches, step) };
    for _ in 0..4 {
        assert_close(model.next(&mut replay).unwrap(), on_cpu.read(1, &mut expected), 1e-5);
    }
    let warnings = core::mem::take(&mut *WARNINGS.lock().unwrap());
    assert!(
        !replay.is_captured() && matches!(&warnings[..], [one] if one.contains("clones a cache"))
    );
}

/// From a worker, our device hands some ops to other threads.
fn a_replay_in_a_rayon_job_keeps_to_one_stream(gpu: &Device) {
    let ours = burn_quant::device_on(gpu).unwrap();
    rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap().install(|| {
        let [model, on_cpu] = [&ours, &Device::flex()].map(|one| Model::new(one, Compute::Exact));
        let [mut caches, mut expected] = [(); 2].map(|()| two(KvCache::new(16, KvFormat::F16)));
        model.read(3, &mut caches);
        on_cpu.read(3, &mut expected);
        let step = |x: Tensor<2>, rotations: &[Rotation], caches: &mut [KvCache]| {
            let large = x.expand([512, WIDTH]) * 1.0;
            model.logits(large.mean_dim(0), rotations, caches)
        };
        // SAFETY: the step reads only the model, which it borrows.
        let mut replay = unsafe { Replay::new(&mut caches, step) };
        for _ in 0..4 {
            assert_close(model.next(&mut replay).unwrap(), on_cpu.read(1, &mut expected), 1e-5);
        }
        assert!(replay.is_captured());
    });
}

fn forgotten_tokens_leave_no_trace(gpu: &Device) {
    let run = |device: &Device| {
        let (mut cache, mut mixed) = (KvCache::new(64, KvFormat::F16).with_scale(0.9), Vec::new());
        let heads = |tokens, seed| values([2, 3, tokens, 24], seed, device) * 4.0;
        cache.attend_padded(heads(5, 1), heads(5, 2), heads(5, 3), &[5, 2]).unwrap();
        cache.attend(heads(9, 4), heads(9, 5) * f32::NAN, heads(9, 6) * f32::NAN).unwrap();
        cache.truncate_sequence(0, 5).unwrap();
        cache.truncate_sequence(1, 2).unwrap();
        for tokens in [1, 3] {
            mixed.push(cache.attend(heads(tokens, 7), heads(tokens, 8), heads(tokens, 9)).unwrap());
        }
        Tensor::cat(mixed, 2)
    };
    assert_close(run(gpu), run(&Device::flex()), 1e-5);
}

fn a_value_beyond_f16_is_refused_as_on_the_cpu(gpu: &Device) {
    let heads = |seed| values([2, 2, 3, 16], seed, gpu);
    let large = || heads(1).slice_fill([1..2, 0..1, 2..3, 5..6], -7e4);
    let mut cache = KvCache::new(8, KvFormat::F16);
    for [query, key, value] in [
        [large(), heads(2), heads(3)],
        [heads(1), large(), heads(3)],
        [heads(1), heads(2), large()],
    ] {
        assert!(cache.attend(query, key, value).unwrap_err().to_string().contains("65504"));
        assert_eq!((cache.len(), cache.size_in_bytes()), (0, 0));
    }
    cache.attend_padded(heads(1), large(), heads(3), &[3, 2]).expect("padding is not looked at");

    let mut caches = [KvCache::new(4, KvFormat::F16).sliding()];
    let step = |x: Tensor<4>, _: &[Rotation], caches: &mut [KvCache]| {
        caches[0].attend(x.clone(), x.clone(), x)
    };
    let mut expected = caches.clone();
    // SAFETY: the step reads only its arguments.
    let mut replay = unsafe { Replay::new(&mut caches, step) };
    for seed in 0..9 {
        let token = |device: &Device| values([1, 2, 1, 16], seed, device);
        if seed == 6 {
            assert!(replay.is_captured());
            assert!(replay.run(token(gpu) * 1e6, &[]).is_err() && replay.caches()[0].len() == 6);
        }
        let on_cpu = step(token(&Device::flex()), &[], &mut expected).unwrap();
        assert_close(replay.run(token(gpu), &[]).unwrap(), on_cpu, 1e-5);
    }
}

/// Heads that are not whole chunks, in groups, with one cube for a query and with several.
fn attention_over_many_keys_gives_what_the_cpu_does(gpu: &Device) {
    for size in [24, 80] {
        let run = |device: &Device| {
            let mut cache = KvCache::new(700, KvFormat::F16);
            let mixed = [200, 1, 70, 1].map(|tokens| {
                let heads = |heads, seed| {
                    values([2, heads, tokens, size], seed + cache.len() as u64, device) * 4.0
                };
                let (query, key, value) = (heads(6, 1), heads(2, 2), heads(2, 3));
                cache.attend(query, key, value).unwrap()
            });
            Tensor::cat(mixed.into(), 2)
        };
        assert_close(run(gpu), run(&Device::flex()), 1e-5);
    }
}

fn the_kernel_for_a_large_product_is_measured_once(gpu: &Device) {
    let weight = burn_quant::QTensor::quantize(values([512, 256], 1, gpu), Format::Q4_0).unwrap();
    let input = values([2, 256], 2, gpu);
    let multiply = || weight.linear(input.clone(), Compute::Int8).unwrap();
    log::set_max_level(log::LevelFilter::Debug);
    let outputs = [multiply(), multiply()];
    log::set_max_level(log::LevelFilter::Warn);
    let told = core::mem::take(&mut *WARNINGS.lock().unwrap());
    assert!(matches!(&told[..], [one] if one.contains("is the fastest of")), "{told:?}");
    for output in outputs {
        assert_close(output, weight.linear(input.clone(), Compute::Exact).unwrap(), 1e-3);
    }
}

fn steps_keep_a_half_type_and_take_views(gpu: &Device) {
    for dtype in [DType::F32, DType::F16].into_iter().filter(|&dtype| gpu.supports_dtype(dtype)) {
        let run = |device: &Device| {
            let gamma = Param::from_tensor(values([300], 1, device));
            let x = (values([2, 3, 4, 310], 2, device) * 1e3).cast(dtype).narrow(3, 7, 300);
            let x = rms_norm(&RmsNorm { gamma, epsilon: 1e-5 }, x).unwrap().narrow(3, 1, 4);
            let rotation =
                Rotation::for_batch(&[1.0, 0.2], &[0, 9], 4, Pairing::Neighbours, device);
            rotation.apply(x).unwrap()
        };
        let actual = run(gpu);
        assert_eq!(actual.dtype(), dtype);
        assert_close(actual, run(&Device::flex()), if dtype == DType::F32 { 1e-12 } else { 1e-6 });
    }
}

fn main() {
    static ALONE: Mutex<()> = Mutex::new(());
    log::set_logger(&Counter).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    let is_absent = std::panic::catch_unwind(|| which_gpu::device().sync()).is_err();
    macro_rules! trials {
        ($($case:ident),*) => { vec![$(
            Trial::test(concat!("gpu::decode::", stringify!($case)), || {
                let _alone = ALONE.lock();
                $case(&which_gpu::device());
                assert_eq!(*WARNINGS.lock().unwrap(), [""; 0], "a kernel failed its first check");
                Ok(())
            })
            .with_ignored_flag(is_absent && std::env::var_os("CI").is_none())
        ),*] };
    }
    run([trials![
        launches_and_read_backs_do_not_grow_with_the_context,
        a_replay_gives_what_the_cpu_does,
        a_clone_taken_during_a_replay_is_its_own,
        a_step_that_clones_a_cache_runs_without_a_graph_and_says_so,
        a_replay_in_a_rayon_job_keeps_to_one_stream,
        forgotten_tokens_leave_no_trace,
        a_value_beyond_f16_is_refused_as_on_the_cpu,
        attention_over_many_keys_gives_what_the_cpu_does,
        the_kernel_for_a_large_product_is_measured_once,
        steps_keep_a_half_type_and_take_views
    ]]);
}
