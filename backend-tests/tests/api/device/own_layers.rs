//! This crate's own types on the device, against themselves on Flex.

use burn_quant::transformer::{
    KvCache, KvFormat, Pairing, Rotation, project, project_gated, rms_norm,
};
use burn_quant::{QEmbeddingConfig, QLinearConfig, QTensor};

use super::*;
use crate::support::{assert_refused, values};

#[track_caller]
fn assert_as_on_flex<const D: usize>(op: impl Fn(&Device) -> Tensor<D>) {
    let output = op(&device());
    assert_eq!(output.device(), device());
    assert_eq!(values(output), values(op(&Device::flex())));
}

#[test]
fn packed_tensors_and_layers_give_the_same_bits() {
    for name in ["Q4_K", "NF4", "Q4S:block=32"] {
        let format = name.parse().unwrap();
        let weight = |device: &Device| QTensor::quantize(on(device, [40, 96], 1), format).unwrap();
        assert_eq!(
            (weight(&device()).device(), weight(&device()).to_bytes()),
            (device(), weight(&Device::flex()).to_bytes())
        );
        assert_as_on_flex(|device| weight(device).dequantize());
        assert_as_on_flex(|device| weight(&private_device()).to_device(device).dequantize());
        for compute in [Compute::Exact, Compute::Int8, Compute::Fp8] {
            assert_as_on_flex(|device| {
                let table = packed(QEmbeddingConfig::new(50, 96).init(device), format, compute);
                let layer = packed(QLinearConfig::new(96, 96).init(device), format, compute);
                table.project(layer.forward(table.forward(Tensor::from_data([[3, 49]], device))))
            });
        }
        assert_as_on_flex(|device| {
            let input = on(&device.clone().autodiff(), [3, 96], 2).require_grad();
            input
                .grad(
                    &weight(device)
                        .linear(input.clone(), Compute::Int8)
                        .unwrap()
                        .square()
                        .sum()
                        .backward(),
                )
                .unwrap()
        });
    }
}

#[test]
fn transformer_steps_take_the_same_kernels() {
    for format in [KvFormat::F16, KvFormat::Q8_0] {
        assert_as_on_flex(|device| {
            let layers = [(); 3].map(|()| QLinearConfig::new(64, 64).with_bias(false).init(device));
            let layers = packed(layers, Format::Q4_0, Compute::Int8);
            let norm = seeded(nn::RmsNormConfig::new(64).init(device));
            let input = rms_norm(&norm, on(device, [1, 5, 64], 1)).unwrap();
            let input = project_gated(&layers[0], &layers[1], input).unwrap();
            let by_head = |x: Tensor<3>| x.reshape([1, 5, 2, 32]).swap_dims(1, 2);
            let [query, key, value] = project(layers.each_ref(), input).unwrap().map(by_head);
            let rotation = Rotation::new(&[0.1; 16], 0..5, Pairing::Halves, device);
            KvCache::new(16, format).attend(rotation.apply(query).unwrap(), key, value).unwrap()
        });
    }
}

#[test]
fn an_input_on_another_device_is_refused() {
    let layer = packed(QLinearConfig::new(64, 64).init(&device()), Format::Q4_0, Compute::Int8);
    assert_refused(layer.try_forward(uneven([1, 64], 1)), &["Group", "Flex"]);
    assert_refused(project([&layer], uneven([1, 64], 1)), &["Group", "Flex"]);
}
