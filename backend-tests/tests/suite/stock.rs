//! Burn's own layers on `device_on` a GPU, against the same on the CPU.

use burn::module::{Param, Quantizer};
use burn::nn::PaddingConfig1d;
use burn::nn::conv::{
    Conv1d, Conv1dConfig, Conv2d, Conv2dConfig, Conv3d, Conv3dConfig, ConvTranspose2d,
    ConvTranspose2dConfig,
};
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
    conv: Conv1d,
    bare: Param<Tensor<2>>,
}

impl Model {
    fn new(device: &Device) -> Self {
        Self {
            table: nn::EmbeddingConfig::new(48, 64).init(device),
            row: nn::LinearConfig::new(64, 40).init(device),
            col: nn::LinearConfig::new(40, 32).with_layout(nn::LinearLayout::Col).init(device),
            conv: Conv1dConfig::new(32, 64, 1).init(device),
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
    model.assert_as(&on_cpu, crate::float16::BOUND);

    // Many rows of a large layer go to matrix units. Packing it again gives it a compute mode.
    let layer = nn::LinearConfig::new(256, 160).init(&device_on(gpu).unwrap());
    let mut layer = layer.quantize_weights(&mut Quantizer::new(Calibration::MinMax, scheme));
    let mut on_cpu = layer.clone();
    on_cpu.move_quantized(&device()).unwrap();
    let forward = |layer: &nn::Linear| {
        layer.forward(Tensor::<2>::from_data(
            uneven([70, 256], 3).into_data(),
            &layer.weight.device(),
        ))
    };
    assert!(relative_error(forward(&layer), forward(&on_cpu)) < crate::float16::BOUND);
    layer.quantize(Format::Scheme(scheme)).unwrap();
    layer.set_compute(Compute::Exact);
    let error = relative_error(forward(&layer), forward(&on_cpu));
    assert!(error < 1e-11, "{error}");
}

/// Under `Exact` these all run on the packed product, and the last has too many rows for one.
pub fn convolutions(gpu: &Device) {
    #[track_caller]
    fn check<M: Module, const D: usize>(
        (gpu, format): (&Device, Format),
        mut layer: M,
        dims: [usize; D],
        forward: impl Fn(&M, Tensor<D>) -> Tensor<D>,
    ) {
        layer.quantize(format).unwrap();
        layer.set_compute(Compute::Exact);
        let mut moved = layer.clone();
        let on_gpu = device_on(gpu).unwrap();
        moved.move_quantized(&on_gpu).unwrap();
        let input = uneven([1, dims.iter().product()], 2).reshape(dims).into_data();
        let expected = forward(&layer, Tensor::from_data(input.clone(), &device()));
        let error = |moved: &M| {
            relative_error(
                forward(moved, Tensor::from_data(input.clone(), &on_gpu)),
                expected.clone(),
            )
        };
        assert!(error(&moved) < 1e-11, "{dims:?}: {}", error(&moved));
        moved.set_compute(Compute::Float16);
        assert!(error(&moved) < 5e-5, "{dims:?}: {}", error(&moved));
    }
    let cpu = &device();
    let layer = Conv2dConfig::new([88, 20], [3, 2]).init(cpu);
    check((gpu, Format::Rotated8), layer, [2, 88, 5, 4], Conv2d::forward);
    let gpu = (gpu, Format::Q8_0);
    let config = Conv1dConfig::new(12, 20, 3).with_stride(2);
    let layer = config.with_padding(PaddingConfig1d::Explicit(2, 1)).init(cpu);
    check(gpu, layer, [2, 12, 51], Conv1d::forward);
    let config = Conv2dConfig::new([8, 40], [3, 2]).with_stride([2, 3]).with_dilation([2, 3]);
    check(gpu, config.init(cpu), [2, 8, 10, 9], Conv2d::forward);
    check(gpu, Conv2dConfig::new([128, 130], [3, 3]).init(cpu), [1, 128, 7, 8], Conv2d::forward);
    check(gpu, Conv3dConfig::new([4, 16], [2, 3, 2]).init(cpu), [2, 4, 3, 5, 4], Conv3d::forward);
    let config =
        ConvTranspose2dConfig::new([32, 6], [3, 2]).with_stride([2, 3]).with_dilation([1, 2]);
    let layer = config.with_padding([1, 0]).with_padding_out([0, 2]).init(cpu);
    check(gpu, layer, [2, 32, 3, 4], ConvTranspose2d::forward);
    let layer = Conv1dConfig::new(32, 2, 64).with_stride(2).init(cpu);
    check(gpu, layer, [1, 32, 17_000], Conv1d::forward);
}
