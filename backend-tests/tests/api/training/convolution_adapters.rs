use burn_quant::checkpoint::Checkpoint;
use burn_quant::{AdapterConfig, Adapters, Merge};

use super::*;

#[test]
fn a_convolutions_adapter_trains_and_has_pefts_shapes() {
    let (device, scratch) = (devices()[0].clone(), Scratch::new());
    let mut base = Net::new(&device);
    base.quantize(Format::Q4_0).unwrap();
    let mut net = base.clone();
    assert_eq!(net.attach_adapters(&AdapterConfig::new("conv", 3)).unwrap(), ["conv"]);
    let mut net = net.trained(5);
    assert!(number(net.loss()) < number(base.loss()));
    net.save_adapters(scratch.path("adapter")).unwrap();

    // In PEFT, the first factor is a convolution to three channels, and the second one with a window of one.
    let file = Checkpoint::open(scratch.path("adapter/adapter_model.safetensors")).unwrap();
    let [a, b] = ["A", "B"].map(|factor| {
        Tensor::<3>::from_data(
            file.read_floats(&format!("base_model.model.conv.lora_{factor}.weight")).unwrap(),
            &device,
        )
    });
    assert_eq!([a.dims(), b.dims()], [[3, 32, 2], [64, 3, 1]]);
    let convolve = |x, weight| {
        burn::tensor::module::conv1d(
            x,
            weight,
            None,
            burn::tensor::ops::ConvOptions::new([1], [0], [1], 1),
        )
    };
    let x = param([1, 32, 5], 9, &device).val();
    let expected = convolve(x.clone(), base.conv.weight.val() * 1.0)
        + convolve(convolve(x.clone(), a), b) * 2.0;
    assert!(relative_error(net.conv.forward(x), expected) < 1e-9);

    base.load_adapters(scratch.path("adapter")).unwrap();
    assert_eq!(values(base.run()), values(net.run()));
    net.merge_adapters(Merge::Float).unwrap();
    assert!(relative_error(net.run(), base.run()) < 1e-6);
}

#[test]
fn pefts_own_adapter_gives_pefts_output() {
    #[derive(Module, Debug)]
    struct Model {
        conv: nn::conv::Conv2d,
    }

    let device = burn_quant::device();
    let config = nn::conv::Conv2dConfig::new([4, 6], [3, 2]).with_bias(false);
    let mut model =
        Model { conv: config.with_initializer(burn::module::Initializer::Zeros).init(&device) };
    model.load_adapters(fixture("peft-conv")).unwrap();
    let file = open("peft-conv/expected.safetensors");
    let [input, output] = ["input", "output"]
        .map(|name| Tensor::<4>::from_data(file.read_floats(name).unwrap(), &device));
    assert!(relative_error(model.conv.forward(input), output) < 1e-10);
}
