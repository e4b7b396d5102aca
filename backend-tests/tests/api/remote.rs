//! Stock Burn models on `Packed<Flex>`, through a server on loopback.

use burn::backend::Flex;
use burn::module::{Param, Quantizer};
use burn::prelude::*;
use burn::tensor::quantization::Calibration;
use burn::tensor::{activation::relu, module::linear};
use burn_quant::Packed;
use burn_quant::remote::{self, Server};

use crate::schemes::scheme;
use crate::support::{device, relative_error, uneven};

fn moved<const D: usize>(tensor: Tensor<D>, device: &Device) -> Tensor<D> {
    let data = tensor.into_data();
    let dtype = data.dtype();
    Tensor::from_data(data, (device, dtype))
}

#[test]
fn stock_layers_quantized_by_the_stock_quantizer_match_the_decoded_reference() {
    let server = Server::start("token").unwrap();
    let served = server.device().unwrap();
    let layer = |dims: [usize; 2]| nn::Linear {
        weight: Param::from_tensor(moved(uneven(dims, 1), &served)),
        bias: Some(Param::from_tensor(moved(uneven([dims[1]], 2), &served))),
    };
    let mut quantizer = Quantizer::new(Calibration::MinMax, scheme("Q4F:block=32"));
    let model = vec![layer([64, 96]), layer([96, 32])].quantize_weights(&mut quantizer);

    // Stock Flex requantizes the weight when it is unsqueezed for this input, and is 7% off.
    let input = uneven([2, 3, 64], 3);
    let output =
        model.iter().fold(moved(input.clone(), &served), |x, layer| relu(layer.forward(x)));
    let expected = model.iter().fold(input, |x, layer| {
        let bias = moved(layer.bias.as_ref().unwrap().val(), &device()).dequantize();
        relu(linear(x, moved(layer.weight.val(), &device()).dequantize(), Some(bias)))
    });
    assert!(relative_error(moved(output, &device()), expected) < 1e-11);
}

#[test]
fn only_a_client_with_the_token_is_served() {
    let server = Server::start("open sesame").unwrap();
    assert!(server.address().ip().is_loopback());
    let url = format!("ws://{}", server.address());
    for wrong in ["", "open barley"] {
        assert!(remote::connect(&url, wrong).unwrap_err().to_string().contains(&url));
    }
    let served = remote::connect(&url, "open sesame").unwrap();
    assert_eq!(Tensor::<1>::ones([3], &served).sum().into_scalar::<f32>(), 3.0);
    assert!(remote::connect(&url, "").is_err());
}

#[test]
fn a_server_needs_a_token_and_a_free_address() {
    assert!(Server::start("").unwrap_err().to_string().contains("token"));
    let first = Server::start("token").unwrap();
    let error =
        Server::start_on::<Packed<Flex>>(first.address(), "token", Default::default()).unwrap_err();
    assert!(error.to_string().contains(&first.address().to_string()), "{error}");
}
