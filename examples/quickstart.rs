//! Quantizes a small model with one call, and compares its output with the float model's.

use burn::prelude::*;
use burn::tensor::{Distribution, activation::gelu};
use burn_quant::{Format, QLinear, QLinearConfig, QuantizeModule};

#[derive(Module, Debug)]
struct Mlp {
    up: QLinear,
    down: QLinear,
}

impl Mlp {
    fn forward(&self, input: Tensor<2>) -> Tensor<2> {
        self.down.forward(gelu(self.up.forward(input)))
    }
}

fn main() -> Result<(), burn_quant::Error> {
    let device = Device::flex();
    let mut model = Mlp {
        up: QLinearConfig::new(256, 1024).init(&device),
        down: QLinearConfig::new(1024, 256).init(&device),
    };
    let input = Tensor::random([4, 256], Distribution::Normal(0.0, 1.0), &device);
    let float = model.forward(input.clone());

    let report = model.quantize(Format::Q4_K)?;
    let packed = model.forward(input);

    let error = (packed - float.clone()).square().sum() / float.square().sum();
    println!("{report}\nrelative squared error: {:.4}", error.into_scalar::<f32>());
    Ok(())
}
