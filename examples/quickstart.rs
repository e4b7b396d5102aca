//! Quantizes one of Burn's own models with one call, and compares its output with the float model's.

use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_quant::{Format, QuantizeModule};

fn main() -> Result<(), burn_quant::Error> {
    let device = burn_quant::device(); // in place of Device::flex()
    let mut model = TransformerEncoderConfig::new(256, 1024, 8, 1).init(&device);
    let tokens = Tensor::random([1, 4, 256], Distribution::Normal(0.0, 1.0), &device);
    let float = model.forward(TransformerEncoderInput::new(tokens.clone()));

    let report = model.quantize(Format::Q4_K)?;
    let packed = model.forward(TransformerEncoderInput::new(tokens));

    let error = (packed - float.clone()).square().sum() / float.square().sum();
    println!("{report}\nrelative squared error: {:.4}", error.into_scalar::<f32>());
    Ok(())
}
