//! Trains a small network for two or three bits, and prints its accuracy as float, rounded, calibrated and trained.
//!
//! The task is made up, so that nothing is downloaded: to tell noisy copies of some random patterns apart.

use std::time::Instant;

use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::{Distribution, activation::relu};
use burn_quant::{Calibration, Error, Format, Policy, Prediction, QuantizeModule};

const CLASSES: usize = 64;
const LENGTH: usize = 8;
const WIDTH: usize = 64;
const BATCH: usize = 64;
const NOISE: f64 = 3.0;

#[derive(clap::Parser)]
struct Args {
    #[arg(long, default_value = "int2:group=64:zero")]
    format: Format,
    /// In place of convolutions.
    #[arg(long)]
    transformer: bool,
    /// For the float network. Half as many follow for the format.
    #[arg(long, default_value_t = 600)]
    steps: usize,
}

#[derive(Module, Debug)]
struct Network {
    convolutions: Vec<Conv1d>,
    encoder: Option<TransformerEncoder>,
    last: nn::Linear,
}

impl Network {
    fn new(transformer: bool, device: &Device) -> Self {
        let convolution = || {
            Conv1dConfig::new(WIDTH, WIDTH, 3).with_padding(nn::PaddingConfig1d::Same).init(device)
        };
        Self {
            convolutions: if transformer { Vec::new() } else { vec![convolution(), convolution()] },
            encoder: transformer.then(|| {
                TransformerEncoderConfig::new(WIDTH, 2 * WIDTH, 2, 2).with_dropout(0.0).init(device)
            }),
            last: nn::LinearConfig::new(WIDTH, CLASSES).init(device),
        }
    }

    fn forward(&self, x: Tensor<3>) -> Tensor<2> {
        let x = self
            .convolutions
            .iter()
            .fold(x.transpose(), |x, layer| relu(layer.forward(x)))
            .transpose();
        let x = self
            .encoder
            .iter()
            .fold(x, |x, encoder| encoder.forward(TransformerEncoderInput::new(x)));
        self.last.forward(x.mean_dim(1).squeeze_dim(1))
    }
}

fn batch(patterns: &Tensor<3>, size: usize) -> (Tensor<3>, Tensor<1, Int>) {
    let labels =
        Tensor::random([size], Distribution::Uniform(0.0, CLASSES as f64), &patterns.device());
    let clean = patterns.clone().select(0, labels.clone());
    let noisy = clean.random_like(Distribution::Normal(0.0, NOISE)) + clean;
    (noisy / NOISE, labels)
}

/// Also gives the median time of a step, in milliseconds.
fn train(mut model: Network, patterns: &Tensor<3>, steps: usize, rate: f64) -> (Network, f64) {
    let (mut optimizer, mut times) = (AdamConfig::new().init(), Vec::new());
    for step in 0..steps {
        let ((x, labels), start) = (batch(patterns, BATCH), Instant::now());
        let loss =
            CrossEntropyLossConfig::new().init(&x.device()).forward(model.forward(x), labels);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(rate * (1.0 - step as f64 / steps as f64), model, gradients);
        patterns.device().sync().expect("the device works");
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    (model, times.get(steps / 2).copied().unwrap_or_default())
}

fn main() -> std::process::ExitCode {
    burn_quant_cli::exit::run(|Args { format, transformer, steps }| {
        let device = burn_quant::device().autodiff();
        device.seed(0);
        let patterns =
            Tensor::random([CLASSES, LENGTH, WIDTH], Distribution::Normal(0.0, 1.0), &device);
        let (x, labels) = batch(&patterns.clone().without_autodiff(), 4096);
        let accuracy = |model: &Network| {
            let guesses = model.valid().forward(x.clone()).argmax(1).squeeze_dim(1);
            guesses.equal(labels.clone()).float().mean().into_scalar::<f32>()
        };
        let (float, float_millis) =
            train(Network::new(transformer, &device), &patterns, steps, 3e-3);

        let mut rounded = float.clone();
        rounded.quantize(format)?;

        let (mut calibrated, samples) = (float.valid(), (0..16).map(|_| batch(&patterns, BATCH).0));
        let predict = |model: &Network, x| Ok::<_, Error>(Prediction::logits(model.forward(x)));
        let statistics =
            Calibration::new().collect_with_gradients(&calibrated, samples, predict)?;
        Policy::new(format).with_statistics(statistics).apply(&mut calibrated)?;

        let mut trained = float.clone();
        trained.quantize_trainable(format)?;
        let (mut trained, trainable_millis) = train(trained, &patterns, steps / 2, 1e-3);
        trained.quantize(format)?;

        let [float, rounded, calibrated, trained] =
            [float, rounded, calibrated, trained].each_ref().map(accuracy);
        println!(
            "float={float:.3} rounded={rounded:.3} calibrated={calibrated:.3} trained={trained:.3} \
             float_millis={float_millis:.2} trainable_millis={trainable_millis:.2}"
        );
        Ok(())
    })
}
