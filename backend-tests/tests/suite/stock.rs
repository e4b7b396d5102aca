//! Burn's own layers on `device_on` a GPU, against the same on the CPU.

use burn::module::{Param, Quantizer};
use burn::prelude::*;
use burn::store::BurnpackStore;
use burn::tensor::quantization::Calibration;
use burn_quant::{Compute, Format, Policy, QuantizeModule, device, device_on};

use crate::gpu::relative_error;
use crate::kernels::uneven;

/// One of each kind of weight, with a head that is tied to the table.
#[derive(Module, Debug)]
struct Model {
    table: nn::Embedding,
    row: nn::Linear,
    col: nn::Linear,
    conv: nn::conv::Conv1d,
    bare: Param<Tensor<2>>,
}

impl Model {
    fn new(device: &Device) -> Self {
        Self {
            table: nn::EmbeddingConfig::new(48, 64).init(device),
            row: nn::LinearConfig::new(64, 40).init(device),
            col: nn::LinearConfig::new(40, 32).with_layout(nn::LinearLayout::Col).init(device),
            conv: nn::conv::Conv1dConfig::new(32, 64, 1).init(device),
            bare: Param::from_tensor(uneven([64, 64], 1).to_device(device)),
        }
    }

    fn input(&self) -> Tensor<3> {
        let tokens = Tensor::from_data([[3, 47, 0]], &self.bare.device());
        // A bare matrix is packed along its columns, so this lookup crosses its blocks.
        let rows = self.bare.val().select(0, tokens.clone().squeeze_dim(0));
        self.table.forward(tokens) + rows.unsqueeze()
    }

    fn forward(&self, input: Tensor<3>) -> Tensor<3> {
        let hidden = burn::tensor::activation::gelu(self.col.forward(self.row.forward(input)));
        let hidden = self.conv.forward(hidden.swap_dims(1, 2)).swap_dims(1, 2);
        hidden
            .matmul(self.bare.val().unsqueeze())
            .matmul(self.table.weight.val().transpose().unsqueeze())
    }

    fn gradient(&self) -> Tensor<3> {
        let model = self.clone().train();
        let input = model.input().detach().require_grad();
        input.grad(&model.forward(input.clone()).square().sum().backward()).unwrap()
    }

    fn formats(&self) -> Vec<Option<Format>> {
        Policy::default().dry_run(self).unwrap().layers.iter().map(|layer| layer.format).collect()
    }

    #[track_caller]
    fn assert_as(&self, other: &Self, bound: f32) {
        let error = relative_error(self.forward(self.input()), other.forward(other.input()));
        assert!(error <= bound, "{error}");
    }
}

pub fn layers(gpu: &Device, format: Format) {
    let on_gpu = device_on(gpu).unwrap();
    assert_eq!(on_gpu, device_on(gpu).unwrap());
    let mut model = Model::new(&on_gpu);
    model.quantize(format).unwrap();
    assert_eq!(model.formats(), [Some(format); 5]);

    let mut on_cpu = model.clone();
    on_cpu.move_quantized(&device()).unwrap();
    assert_eq!((on_cpu.devices(), on_cpu.formats()), (vec![device()], model.formats()));
    on_cpu.set_compute(Compute::Exact);
    model.assert_as(&on_cpu, 2e-3);
    model.set_compute(Compute::Exact);
    model.assert_as(&on_cpu, 1e-9);
    assert!(relative_error(model.gradient(), on_cpu.gradient()) <= 1e-9);

    let (mut store, mut loaded) = (BurnpackStore::from_bytes(None), Model::new(&on_gpu));
    model.save_quantized(&mut store).unwrap();
    loaded.load_quantized(&mut store).unwrap();
    loaded.set_compute(Compute::Exact);
    assert_eq!((loaded.devices(), loaded.formats()), (vec![on_gpu], model.formats()));
    loaded.assert_as(&model, 0.0);
}

pub fn quantizer(gpu: &Device) {
    let Ok(Format::Scheme(scheme)) = "Q8S".parse() else { unreachable!("it is a scheme") };
    let model = Model::new(&device_on(gpu).unwrap());
    let model = model.quantize_weights(&mut Quantizer::new(Calibration::MinMax, scheme));
    let mut on_cpu = model.clone();
    on_cpu.move_quantized(&device()).unwrap();
    assert_eq!(on_cpu.table.weight.to_data(), model.table.weight.to_data());
    model.assert_as(&on_cpu, 1e-9);
}
