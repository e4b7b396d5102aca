//! Burn's own quantization on the device.

use burn::module::Quantizer;
use burn::store::{BurnpackStore, ModuleSnapshot};
use burn::tensor::DType;
use burn::tensor::quantization::Calibration;

use super::*;
use crate::schemes::scheme;
use crate::support::values;

fn quantizer(name: &str) -> Quantizer {
    Quantizer::new(Calibration::MinMax, scheme(name))
}

struct Dequantize;

impl ModuleMapper for Dequantize {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(Tensor::dequantize)
    }
}

#[test]
fn burns_quantizer_gives_the_data_that_it_gives_on_flex() {
    for name in ["Q8S", "Q4S:block=2", "Q8F:block=2:scale=f16"] {
        let [model, on_flex] = [device(), Device::flex()]
            .map(|device| seeded(Stock::new(&device)).quantize_weights(&mut quantizer(name)));
        assert_eq!(model.row.weight.to_data(), on_flex.row.weight.to_data());
        assert_eq!(model.conv.weight.to_data(), on_flex.conv.weight.to_data());
        assert_close(model.run(), on_flex.map(&mut Dequantize).run(), EXACT, name);
    }
}

#[test]
fn quantized_data_and_burnpack_files_come_and_go_unchanged() {
    let on_flex = seeded(Stock::new(&Device::flex())).quantize_weights(&mut quantizer("Q8S"));
    let (mut store, mut again) = (BurnpackStore::from_bytes(None), BurnpackStore::from_bytes(None));
    let (mut model, mut back) = (Stock::new(&device()), Stock::new(&Device::flex()));
    on_flex.save_into(&mut store).unwrap();
    model.load_from(&mut store).unwrap();
    assert_eq!(model.table.weight.dtype(), DType::QFloat(scheme("Q8S")));
    assert_close(model.run(), on_flex.clone().map(&mut Dequantize).run(), EXACT, "the model");
    model.save_into(&mut again).unwrap();
    back.load_from(&mut again).unwrap();
    for other in [back, model.to_device(&Device::flex()), on_flex.clone().to_device(&device())] {
        assert_eq!(other.table.weight.to_data(), on_flex.table.weight.to_data());
        assert_eq!(
            values(other.col.weight.val().dequantize()),
            values(on_flex.col.weight.val().dequantize())
        );
    }
}

#[test]
fn they_stay_packed_in_lookups_and_under_autodiff() {
    let device = private_device();
    let model = (
        nn::EmbeddingConfig::new(1024, 1024).init(&device),
        nn::LinearConfig::new(1024, 1024).init(&device),
    );
    let (table, layer) = seeded(model).quantize_weights(&mut quantizer("Q4S:block=32"));
    let (trained, input) =
        (layer.clone().train(), on(&device.clone().autodiff(), [1, 2, 1024], 1).require_grad());
    let (peak, _) = allocated(|| {
        layer.forward(table.forward(Tensor::from_data([[5, 900]], &device)));
        let grads = trained.forward(input.clone()).sum().backward();
        assert!(input.grad(&grads).is_some());
    });
    assert!((8 * 1024..512 * 1024).contains(&peak), "{peak} bytes");
}
