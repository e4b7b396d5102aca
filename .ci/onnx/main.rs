//! Quantizes the model that burn-onnx has written beside this file.

#[allow(dead_code)]
mod model;

use burn::prelude::*;
use burn_quant::{Format, QuantizeModule};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (ids, expected): (Vec<i64>, Vec<f32>) =
        serde_json::from_slice(&std::fs::read("reference.json")?)?;
    let device = burn_quant::device();
    let mut model = model::Model::from_file("src/model.bpk", &device);
    let report = model.quantize(Format::Q8_0)?;
    println!("{report}");
    // Six blocks of six linear layers, and three tables.
    assert_eq!(report.layers.iter().filter(|layer| layer.format.is_some()).count(), 39);
    assert!(report.bits_per_weight() < 8.6);

    let ids = Tensor::<1, Int>::from_data(&ids[..], &device).unsqueeze();
    let states = model.forward(ids.clone(), ids.ones_like(), ids.zeros_like()).flatten::<1>(0, 2);
    let expected = Tensor::<1>::from_data(&expected[..], &device);
    let norms = (states.clone().square().sum() * expected.clone().square().sum()).sqrt();
    let cosine: f32 = ((states * expected).sum() / norms).into_scalar();
    println!("cosine with ONNX Runtime's float model: {cosine}");
    assert!(cosine >= 0.999);
    Ok(())
}
