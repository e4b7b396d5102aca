use super::*;

const FORMATS: [&str; 11] = [
    "q4_0",
    "q2_k",
    "q3_k",
    "iq4_nl",
    "nvfp4",
    "nf4",
    "int2:group=32:zero",
    "rotated8",
    "trellis2",
    "trellis3:graded",
    "Q4S:block=16",
];

fn trainable(device: &Device, format: Format) -> Net {
    let mut net = Net::new(device);
    net.quantize_trainable(format).unwrap();
    net
}

#[test]
fn it_computes_as_packed_and_learns_and_quantize_keeps_its_codes() {
    for (name, device) in FORMATS
        .iter()
        .zip(devices().iter().cycle())
        .chain(FORMATS.iter().zip(devices().iter().cycle().skip(1)).take(3))
    {
        let (net, mut packed) = (trainable(device, format(name)), Net::new(device));
        packed.quantize(format(name)).unwrap();
        assert_eq!(values(net.run()), values(packed.run()), "{name}");
        let mut net = net.trained_at(1e-2, 20);
        assert!(number(net.loss()) < 0.3 * number(packed.loss()), "{name}");
        let (output, codes) = (values(net.valid().run()), net.own.packed().unwrap().to_bytes());
        assert_ne!(codes, packed.own.packed().unwrap().to_bytes(), "{name}");
        net.quantize(format(name)).unwrap();
        assert_eq!(
            (values(net.valid().run()), net.own.packed().unwrap().to_bytes()),
            (output, codes),
            "{name}"
        );
        assert_eq!(net.parameters().len(), packed.parameters().len(), "{name}");
    }
}

#[test]
fn gradients_are_those_of_the_decoded_weights() {
    for device in devices() {
        let mut net = trainable(&device, Format::Q4_0);
        net.set_compute(Compute::Exact);
        let leaf = |tensor: Tensor<2>| Param::from_data(tensor.into_data(), &device);
        let mut plain = Net::new(&device);
        plain.table.weight = leaf(net.table.weight.val());
        plain.conv.weight = Param::from_data(net.conv.weight.val().into_data(), &device);
        plain.linear.weight = leaf(net.linear.weight.val());
        plain.own_table =
            nn::Embedding { weight: leaf(net.own_table.packed().unwrap().dequantize()) }.into();
        plain.own = nn::Linear {
            weight: leaf(net.own.packed().unwrap().dequantize().transpose()),
            bias: plain.own.bias,
        }
        .into();
        assert_eq!(net.parameters().len(), 7);
        for (own, expected) in net.parameters().into_iter().zip(plain.parameters()) {
            assert_close(&own.2, &expected.2, 1e-8, &own.0);
        }
    }
}

#[test]
fn codes_under_kept_scales_stay_near_floats_that_move() {
    for (name, bound) in [
        ("q4_0", 2.0),
        ("q4_k", 2.0),
        ("mxfp4", 2.0),
        ("int3:group=32:bias", 2.0),
        ("trellis2", 4.0),
        ("trellis5", 7.0),
    ] {
        let error = |net: &Net| {
            relative_error(
                net.own.packed().unwrap().dequantize(),
                net.own.float_weight().transpose(),
            )
        };
        let net = trainable(&devices()[2], format(name));
        let (start, floats) = (error(&net), net.own.float_weight());
        let net = net.trained(1);
        assert_ne!(values(net.own.float_weight()), values(floats));
        assert!(error(&net) < bound * start, "{name}: {} from {start}", error(&net));
    }
}

#[test]
fn worn_scales_are_searched_again_and_a_trellis_code_keeps_its_path() {
    // The first row's scale, and for a trellis its first path after the checksum.
    // At its rate, the trellis's floats move without outgrowing their codes.
    for (name, rate, start, is_kept) in
        [("q4_0", 0.1, 0..2, false), ("trellis2", 0.02, 4..10, true)]
    {
        let net = trainable(&devices()[2], format(name));
        let [old, new] =
            [net.clone(), net.trained_at(rate, 17)].map(|net| net.own.packed().unwrap().to_bytes());
        assert_ne!(old, new, "{name}");
        assert_eq!(old[start.clone()] == new[start], is_kept, "{name}");
    }
}

#[test]
fn a_run_is_resumed_exactly() {
    for (name, device) in ["q4_0", "trellis2", "nf4"].into_iter().zip(devices()) {
        assert_resumes(|| trainable(&device, format(name)));
    }
}

/// The file is of an untrained layer, so its codes are those that the test makes.
#[test]
fn a_kept_run_opens() {
    let new = |seed| {
        let mut layer =
            QLinear::from(nn::Linear { weight: param([32, 4], seed, &device()), bias: None });
        layer.quantize_trainable(Format::Q4_0).unwrap();
        layer
    };
    let mut layers = [new(2), new(2)];
    layers[1].train_scales().unwrap();
    layers.load_quantized(&mut BurnpackStore::from_file(fixture("training-1.bpk"))).unwrap();
    for layer in layers {
        assert!(
            relative_error(layer.packed().unwrap().dequantize().transpose(), new(1).float_weight())
                < 0.01
        );
    }
}

#[test]
fn a_budget_keeps_the_formats_and_codes_that_were_trained() {
    let (mut net, policy) = (Net::new(&devices()[0]), Policy::with_budget(5.0));
    let planned = policy.apply_trainable(&mut net).unwrap();
    let mut net = net.trained(5);
    let output = values(net.run());
    let report = policy.apply(&mut net).unwrap();
    assert_eq!((values(net.run()), report.bytes_after()), (output, planned.bytes_after()));
    assert_eq!(net.parameters().len(), 2);
}

#[test]
fn a_packed_model_can_be_made_trainable_and_moved() {
    let mut net = Net::new(&burn_quant::device());
    net.quantize(Format::Q3_K).unwrap();
    let output = values(net.run());
    net.quantize_trainable(Format::Q3_K).unwrap();
    assert_eq!(values(net.run()), output);
    assert_close(&values(net.clone().fork(&Device::flex()).run()), &output, 1e-3, "on Flex");
    let net = net.train();
    assert!(
        net.parameters()
            .iter()
            .filter(|(_, _, gradient)| gradient.iter().any(|&own| own != 0.0))
            .count()
            == 7
    );
}

#[test]
fn floats_that_are_not_finite_are_refused_by_their_layer() {
    let net = trainable(&devices()[0], Format::Q4_0);
    let gradients = GradientsParams::from_grads((net.loss() * f32::NAN).backward(), &net);
    let mut net = SgdConfig::new().init().step(1.0, net, gradients);
    assert_refused(net.quantize(Format::Q4_0), &["table", "NaN"]);
}

#[test]
fn floats_that_outgrow_a_trellis_codes_scales_get_new_ones() {
    struct Grow;
    impl burn::module::ModuleMapper for Grow {
        fn map_float<const D: usize>(
            &mut self,
            param: burn::module::Param<Tensor<D>>,
        ) -> burn::module::Param<Tensor<D>> {
            param.map(|weight| weight * 1.2)
        }
    }
    let (mut layer, input) =
        (crate::support::bare_layer(128, 32), crate::support::uneven([4, 128], 1));
    let expected = layer.forward(input.clone()) * 1.2f32.powi(16);
    layer.quantize_trainable(Format::TRELLIS4).unwrap();
    for _ in 0..16 {
        layer = layer.map(&mut Grow);
        layer.forward(input.clone());
    }
    assert!(crate::support::relative_error(layer.forward(input), expected) < 0.02);
}
