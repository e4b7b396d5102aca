use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::DType;
use burn_quant::checkpoint::{Checkpoint, Entry, Value, Writer};
use burn_quant::{Format, QEmbedding, QEmbeddingConfig, QLinear, QLinearConfig};
use fastrand::Rng;

pub fn device() -> Device {
    Device::flex()
}

pub fn fixture(name: &str) -> String {
    format!("{}/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn formats() -> impl Iterator<Item = Format> {
    Format::GGUF.iter().copied().filter(|format| format.can_encode())
}

pub fn block_formats() -> impl Iterator<Item = Format> {
    formats().filter(|format| format.bits_per_weight() < 16.0)
}

/// Values whose size differs from one run of sixteen to the next.
pub fn uneven<const D: usize>(dims: [usize; D], seed: u64) -> Tensor<D> {
    let mut rng = Rng::with_seed(seed);
    let mut values = vec![0.0; dims.iter().product()];
    for run in values.chunks_mut(16) {
        let size = (2.0 * rng.f32()).exp() / 8.0;
        run.fill_with(|| size * (rng.f32() + rng.f32() - 1.0));
    }
    Tensor::from_data(TensorData::new(values, dims), &device())
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.cast(DType::F32).into_data().try_into_vec().unwrap()
}

/// The squared error as a share of the squared reference.
pub fn relative_error<const D: usize>(actual: Tensor<D>, expected: Tensor<D>) -> f64 {
    assert_eq!(actual.dims(), expected.dims());
    let pairs =
        values(actual).into_iter().map(f64::from).zip(values(expected).into_iter().map(f64::from));
    let (error, size) =
        pairs.fold((0.0, 0.0), |(error, size), (a, e)| (error + (a - e).powi(2), size + e * e));
    error / size
}

#[derive(Module, Debug)]
pub struct Model {
    pub table: QEmbedding,
    pub norm: nn::LayerNorm,
    pub layers: Vec<QLinear>,
}

impl Model {
    pub fn new() -> Self {
        let device = &device();
        let second = QLinearConfig::new(40, 64).with_bias(false).with_layout(nn::LinearLayout::Col);
        Self {
            table: QEmbeddingConfig::new(50, 64).init(device),
            norm: nn::LayerNormConfig::new(64).init(device),
            layers: vec![QLinearConfig::new(64, 40).init(device), second.init(device)],
        }
    }

    pub fn run(&self) -> Tensor<3> {
        let hidden =
            self.norm.forward(self.table.forward(Tensor::from_data([[3, 49, 0]], &device())));
        self.table.project(self.layers.iter().fold(hidden, |x, layer| layer.forward(x)))
    }

    pub fn formats(&self) -> [Option<Format>; 3] {
        [self.table.format(), self.layers[0].format(), self.layers[1].format()]
    }
}

/// The module with values in the adapters' second factors, which start as zeros.
pub fn with_factors_set<M: Module>(module: M) -> M {
    struct Fill;
    impl ModuleMapper for Fill {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|old| {
                if D == 2 && values(old.clone()).iter().all(|&x| x == 0.0) {
                    uneven(old.dims(), 1)
                } else {
                    old
                }
            })
        }
    }
    module.map(&mut Fill)
}

pub fn open(name: &str) -> Checkpoint {
    Checkpoint::open(fixture(name)).unwrap()
}

pub fn bits(data: TensorData) -> Vec<u32> {
    data.iter().map(f32::to_bits).collect()
}

/// A folder that goes when it is dropped.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) -> std::path::PathBuf {
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    pub fn names(&self) -> Vec<String> {
        self.0
            .path()
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    /// Writes tensors as GGUF or safetensors, whichever the name says, and opens them.
    pub fn checkpoint(&self, name: &str, tensors: Vec<(Entry, Vec<u8>)>) -> Checkpoint {
        self.checkpoint_with(name, &[], tensors)
    }

    pub fn checkpoint_with(
        &self,
        name: &str,
        keys: &[(&str, &str)],
        tensors: Vec<(Entry, Vec<u8>)>,
    ) -> Checkpoint {
        let metadata =
            keys.iter().map(|&(key, text)| (key.into(), Value::String(text.into()))).collect();
        let (path, entries) =
            (self.path(name), tensors.iter().map(|(entry, _)| entry.clone()).collect());
        let mut writer = if name.ends_with(".gguf") {
            Writer::gguf(&path, &metadata, entries)
        } else {
            Writer::safetensors_with(&path, &metadata, entries)
        }
        .unwrap();
        tensors.iter().for_each(|(_, bytes)| writer.write(bytes).unwrap());
        writer.finish().unwrap();
        Checkpoint::open(path).unwrap()
    }
}

pub fn stored<const D: usize>(name: &str, values: Tensor<D>, format: Format) -> (Entry, Vec<u8>) {
    (
        Entry::new(name, values.dims().to_vec(), format),
        burn_quant::QTensor::quantize(values, format).unwrap().to_bytes(),
    )
}

pub fn float<const D: usize>(name: &str, dims: [usize; D]) -> (Entry, Vec<u8>) {
    stored(name, uneven(dims, 3), Format::F32)
}

/// The counter sees one thread, so the work gets no other.
pub fn allocations(work: impl FnOnce() + Send) -> allocation_counter::AllocationInfo {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    pool.install(|| allocation_counter::measure(work))
}

/// Asserts that there is an error, and that its message has all of `words`.
#[track_caller]
pub fn assert_refused<T>(result: burn_quant::Result<T>, words: &[&str]) {
    let message = result.err().unwrap_or_else(|| panic!("no error has {words:?}")).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} should have {words:?}");
}

pub fn bare_layer(inputs: usize, outputs: usize) -> QLinear {
    QLinearConfig::new(inputs, outputs).with_bias(false).init(&device())
}
