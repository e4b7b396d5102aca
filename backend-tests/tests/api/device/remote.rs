//! Devices on servers, all of which the tests start on loopback.

use burn::module::Quantizer;
use burn::tensor::DType;
use burn::tensor::quantization::Calibration;
use burn_quant::remote::{Server, connect};
use burn_quant::testing::parts;
use burn_quant::testing::remote::{Request, SchemeLayout, SentLayout, Transfer, answer};
use burn_quant::{QLinear, device_across, device_on};

use super::across::{assert_adapters_train, assert_as_on_the_cpu, assert_stock_layers_run};
use super::*;
use crate::rows;
use crate::schemes::scheme;
use crate::support::{Scratch, assert_refused};

fn start() -> (Server, Device) {
    let server = Server::start("token").unwrap();
    let device = connect(&server.url(), "token").unwrap();
    (server, device)
}

fn works(device: &Device) -> bool {
    Tensor::<1>::ones([3], device).sum().try_into_data().is_ok_and(|sum| sum == [3f32].into())
}

#[test]
fn a_whole_model_runs_and_trains_on_a_server() {
    let (_server, served) = start();
    assert_as_on_the_cpu(&served);
    let ours = device_on(&served).unwrap();
    assert_stock_layers_run(&ours);
    assert_adapters_train(&ours);
}

#[test]
fn servers_and_the_cpu_share_a_weight() {
    let [(_first, one), (_second, other)] = [start(), start()];
    let members = [one, Device::flex(), other];
    let device = device_across(&members).unwrap();
    assert_as_on_the_cpu(&device);
    assert_stock_layers_run(&device);
    assert_adapters_train(&device);

    let weight = rows::packed("Q4_0", [96, 64], 1);
    let shares = parts(&weight.clone().to_device(&device));
    let share = |member: &Device| (member.clone(), weight.size_in_bytes() / 3);
    assert!(shares.len() == 3 && members.iter().all(|member| shares.contains(&share(member))));
}

#[test]
fn whole_layers_are_placed_on_servers() {
    let [(_first, one), (_second, other)] = [start(), start()];
    placement::assert_layers_stay_packed_on(&[one, other].map(|one| device_on(&one).unwrap()));
}

#[test]
fn burns_quantizer_keeps_its_weights_packed_on_a_server() {
    let (_server, served) = start();
    let run = |device: &Device| {
        let mut quantizer = Quantizer::new(Calibration::MinMax, scheme("Q4F:block=32"));
        let layer =
            seeded(nn::LinearConfig::new(64, 96).init(device)).quantize_weights(&mut quantizer);
        // Stock Flex requantizes the weight when it is unsqueezed for this input, and is 7% off.
        layer.forward(on(device, [2, 3, 64], 3))
    };
    assert_close(run(&served), run(&device()), EXACT, "the server's own backend");
    assert_close(run(&device_on(&served).unwrap()), run(&device()), EXACT, "our device on it");
}

#[test]
fn only_a_client_with_the_token_is_served() {
    let server = Server::start("open sesame").unwrap();
    let url = server.url();
    assert!(server.address().ip().is_loopback() && !url.contains("sesame"));
    for wrong in ["", "open barley"] {
        assert_refused(connect(&url, wrong), &[&url, "credential"]);
    }
    assert!(works(&connect(&url, "open sesame").unwrap()));
    assert_refused(connect(&url, ""), &["credential"]);
    assert_refused(connect(&format!("ws://{}", server.address()), "open sesame"), &["iroh://KEY@"]);
}

#[test]
fn a_server_with_another_key_is_not_taken_for_the_one_named() {
    let [named, other] = [(); 2].map(|()| Server::start("token").unwrap());
    let url = named.url().replace(&named.address().to_string(), &other.address().to_string());
    assert_refused(connect(&url, "token"), &[&url]);
}

#[test]
fn a_server_needs_a_token_and_a_free_address_and_may_keep_its_key() {
    assert_refused(Server::start(""), &["token"]);
    let (scratch, any) = (Scratch::new(), "127.0.0.1:0".parse().unwrap());
    let start = |address| Server::start_with_key(address, "token", &device(), scratch.path("key"));
    let first = start(any).unwrap();
    assert_refused(start(first.address()), &[&first.address().to_string()]);
    let key = |server: &Server| server.url().split('@').next().unwrap().to_owned();
    assert_eq!(key(&start(any).unwrap()), key(&first));
    scratch.put("key", "short");
    assert_refused(start(any), &["key"]);
}

#[test]
fn a_layout_that_does_not_fit_its_buffer_is_refused() {
    let refused =
        |request, buffers: &[usize], words| assert_refused(answer(&request, buffers), &[words]);
    let decode = |layout| Request::Decode(layout, Some(DType::F32));
    let matrix = |dims, rows| SentLayout::Matrix(Format::Q4_0, dims, rows);
    answer(&decode(matrix([16, 32], [0, 16])), &[72]).unwrap();
    refused(decode(matrix([16, 32], [0, 16])), &[71], "needs 72 words");
    refused(Request::Hold(matrix([32, 32], [0, 32]), None), &[72], "needs 144 words");
    refused(decode(matrix([16, 32], [16, 16])), &[72], "rows that its buffer does not have");
    refused(decode(matrix([usize::MAX, 32], [0, 1])), &[72], "too large");
    refused(decode(matrix([16, 32], [0, 16])), &[], "other tensors");

    let layout = SchemeLayout::new(&scheme("Q4S:block=32"), &[4, 64]).unwrap();
    let (words, changed) = (layout.words(), |change: fn(&mut SchemeLayout)| {
        let mut layout = layout.clone();
        change(&mut layout);
        decode(SentLayout::Scheme(layout))
    });
    answer(&changed(|_| {}), &[words]).unwrap();
    refused(changed(|layout| layout.axes[0].len += 1), &[words], "beyond its buffer");
    refused(changed(|layout| layout.origin.scale += 1), &[words], "beyond its buffer");
    refused(
        changed(|layout| layout.axes[1].code_stride = usize::MAX),
        &[words],
        "beyond its buffer",
    );
    refused(changed(|layout| layout.axes[1].block = 0), &[words], "malformed");
    let endless = changed(|layout| {
        (layout.axes[0].len, layout.axes[0].code_stride, layout.axes[0].scale_stride) =
            (1 << 40, 0, 0);
    });
    refused(endless, &[words], "free");

    let mut transfer = Transfer::of_all(layout.clone());
    answer(&Request::Transfer(transfer.clone().into()), &[words; 3]).unwrap();
    transfer.at[0] = 1;
    refused(Request::Transfer(transfer.into()), &[words; 3], "does not hold");
}

#[test]
fn a_tensor_beyond_the_servers_memory_ends_only_that_session() {
    let (server, served) = start();
    let oversized: [fn(&Device) -> Tensor<2>; 2] = [
        |device| Tensor::ones([1 << 22, 1 << 22], device),
        |device| Tensor::ones([1 << 22, 1], device) + Tensor::ones([1, 1 << 22], device),
    ];
    assert!(works(&served));
    for make in oversized {
        assert!(make(&server.device().unwrap()).sum().try_into_data().is_err());
        assert!(works(&server.device().unwrap()));
    }
}

#[test]
fn a_server_that_stops_is_named() {
    let [(_kept, one), (stopped, other)] = [start(), start()];
    let (device, address) = (device_across(&[one.clone(), other]).unwrap(), stopped.address());
    let layer =
        QLinear::from_packed(rows::packed("Q4_0", [64, 32], 1).to_device(&device), None).unwrap();
    layer.try_forward(on(&device, [1, 32], 2)).unwrap();
    drop(stopped);
    assert_refused(
        layer.try_forward(on(&device, [1, 32], 2)),
        &[&address.to_string(), "part of a weight"],
    );
    let refused = burn_quant::QTensor::quantize(on(&device, [64, 32], 1), Format::Q4_0);
    assert_refused(refused, &[&address.to_string()]);
    assert!(works(&one));
}
