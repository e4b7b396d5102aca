//! Burn's placement of whole layers on devices.

use burn::module::parallel::{
    DistributedLayer, DistributedLayeredModel, LayerParallelism, LayerPlacement, LayerSequence,
};

use super::*;

#[derive(Module, Debug)]
struct Layer {
    linear: nn::Linear,
}

impl DistributedLayer for Layer {
    type Input = Tensor<2>;
    type Output = Tensor<2>;

    fn forward(&self, input: Tensor<2>) -> Tensor<2> {
        self.linear.forward(input).tanh()
    }
}

#[derive(Module, Debug)]
struct Stack {
    input: Layer,
    hidden: Vec<Layer>,
    output: Layer,
}

impl LayerParallelism for Stack {
    type InputLayer = Layer;
    type HiddenLayer = Layer;
    type OutputLayer = Layer;

    fn layer_input(&self) -> &Layer {
        &self.input
    }

    fn layers_hidden(&self) -> impl Iterator<Item = &Layer> {
        self.hidden.iter()
    }

    fn layer_output(&self) -> &Layer {
        &self.output
    }

    fn into_layers(self) -> LayerSequence<Self> {
        LayerSequence { input: self.input, hidden: self.hidden, output: self.output }
    }
}

pub fn assert_layers_stay_packed_on(devices: &[Device]) {
    let run = |devices: &[Device]| {
        let placement = LayerPlacement::even(devices, 4);
        let layer = |device| Layer { linear: nn::LinearConfig::new(64, 64).init(device) };
        let hidden = placement.hidden.iter().map(layer).collect();
        let stack =
            Stack { input: layer(&placement.input), hidden, output: layer(&placement.output) };
        let model =
            packed(DistributedLayeredModel::new(stack, &placement), Format::Q4_0, Compute::Exact);
        assert_eq!(formats_of(&model), [Some(Format::Q4_0); 6]);
        assert_eq!(model.devices(), devices);
        model.forward(uneven([3, 64], 1))
    };
    assert_close(run(devices), run(&[device()]), EXACT, devices);
}

#[test]
fn layers_on_two_devices_stay_packed_and_give_what_one_device_does() {
    let split = burn_quant::device_across(&[Device::flex(), Device::flex()]).unwrap();
    assert_layers_stay_packed_on(&[device(), split]);
}
