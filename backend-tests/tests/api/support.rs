use burn::prelude::*;
use burn::tensor::DType;
use burn_quant::{Format, QEmbedding, QEmbeddingConfig, QLinear, QLinearConfig};
use fastrand::Rng;

pub fn device() -> Device {
    Device::flex()
}

pub fn fixture(name: &str) -> String {
    format!("{}/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn formats() -> impl Iterator<Item = Format> {
    Format::NAMED.iter().copied()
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
