//! Calibration. Errors are measured by running the layers, apart from the library's own sums.

mod files;
mod gradients;
mod hard_inputs;
mod rounding;
mod trellis;

use burn::prelude::*;
use burn_quant::{
    Calibration, Compute, Error, Format, Policy, QLinear, QuantizeModule, Statistics,
};
use fastrand::Rng;

use crate::support::*;

fn noise(dims: [usize; 2], seed: u64) -> Tensor<2> {
    let mut rng = Rng::with_seed(seed);
    let values = (0..dims[0] * dims[1]).map(|_| rng.f32() + rng.f32() + rng.f32() - 1.5).collect();
    Tensor::from_data(TensorData::new(values, dims), &device())
}

/// Rows that lie near a few directions, with channels of many sizes, as activations do.
fn activations(rows: usize, cols: usize, seed: u64) -> Tensor<2> {
    let near = noise([rows, 8], seed).matmul(noise([8, cols], 100));
    (near + noise([rows, cols], seed + 1) * 0.3) * (noise([1, cols], 101) * 1.5).exp()
}

fn ran<T>(_output: T) -> Result<(), Error> {
    Ok(())
}

fn layer_of(weight: Tensor<2>) -> QLinear {
    nn::Linear { weight: burn::module::Param::from_tensor(weight.transpose()), bias: None }.into()
}

fn layer(inputs: usize, outputs: usize) -> QLinear {
    layer_of(noise([outputs, inputs], 7))
}

fn try_collect(
    settings: &Calibration,
    layer: &QLinear,
    x: &Tensor<2>,
) -> Result<Statistics, Error> {
    settings.collect(layer, x.clone().split(100, 0), |layer, x| layer.try_forward(x).map(drop))
}

fn collect(layer: &QLinear, x: &Tensor<2>, feedback: bool) -> Statistics {
    let mut settings = Calibration::new();
    settings.feedback = feedback;
    try_collect(&settings, layer, x).unwrap()
}

fn packed(layer: &QLinear, format: Format, statistics: Option<&Statistics>) -> QLinear {
    let (mut layer, mut policy) = (layer.clone(), Policy::new(format));
    policy.statistics = statistics.cloned();
    policy.apply(&mut layer).unwrap();
    layer.set_compute(Compute::Exact);
    layer
}

fn bytes(layer: &QLinear, format: Format, statistics: &Statistics) -> Vec<u8> {
    packed(layer, format, Some(statistics)).packed().unwrap().to_bytes()
}

fn output_error(
    layer: &QLinear,
    x: &Tensor<2>,
    format: Format,
    statistics: Option<&Statistics>,
) -> f64 {
    relative_error(packed(layer, format, statistics).forward(x.clone()), layer.forward(x.clone()))
}
