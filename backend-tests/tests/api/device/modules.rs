//! Each of Burn's modules that holds a matrix, against itself on Flex with decoded weights.

use burn::nn::attention::{CrossAttentionConfig, MhaInput, MultiHeadAttentionConfig};
use burn::nn::conv::*;
use burn::nn::transformer::*;
use burn::nn::{LinearLayout, PaddingConfig1d, PaddingConfig2d, PaddingConfig3d};
use burn_quant::{Kept, Report};

use super::*;

/// Compares the output and the input's gradient, and that of every parameter that is still float.
#[track_caller]
fn check<M: Module, const D: usize, const E: usize>(
    init: impl Fn(&Device) -> M,
    dims: [usize; D],
    forward: impl Fn(&M, Tensor<D>) -> Tensor<E>,
) {
    for (format, compute, bound) in [
        (Format::Q4_K, Compute::Exact, 1e-9),
        (Format::NF4, Compute::Exact, 1e-9),
        // Several layers in a row each add their own.
        (Format::Q8_0, Compute::Int8, 4.0 * INT8),
    ] {
        let mut module = packed(init(&device()), format, compute);
        // Only a rule packs a depthwise convolution.
        Policy::new(format).with_rule(".*", format).apply(&mut module).unwrap();
        assert!(formats_of(&module).iter().all(|one| *one == Some(format)));
        let run = |module: M, device: Device| {
            let plain = forward(&module, on(&device, dims, 1));
            let (module, input) = (module.train(), on(&device.autodiff(), dims, 1).require_grad());
            let output = forward(&module, input.clone());
            let upstream = on(&output.device(), output.dims(), 2);
            let grads = (output * upstream).sum().backward();
            let mut all = Gradients(&grads, vec![input.grad(&grads).unwrap().flatten(0, D - 1)]);
            module.visit(&mut all);
            (plain, all.1.len(), Tensor::<1>::cat(all.1, 0))
        };
        let (expected, actual) = (run(decoded(&module), Device::flex()), run(module, device()));
        assert_close(actual.0, expected.0, bound, (format, "output"));
        assert_eq!(actual.1, expected.1);
        assert_close(actual.2, expected.2, bound, (format, "gradients"));
    }
}

struct Gradients<'a>(&'a burn::tensor::Gradients, Vec<Tensor<1>>);

impl burn::module::ModuleVisitor for Gradients<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.1.extend(param.grad(self.0).map(|grad| grad.flatten(0, D - 1)));
    }
}

#[test]
fn linear_in_both_layouts() {
    for (layout, outputs) in
        [(LinearLayout::Row, 40), (LinearLayout::Col, 40), (LinearLayout::Col, 70)]
    {
        let config = nn::LinearConfig::new(70, outputs).with_layout(layout);
        check(|device| config.init(device), [2, 3, 70], nn::Linear::forward);
        check(|device| config.init(device), [70], nn::Linear::forward);
        check(|device| config.init(device), [5, 1, 70], nn::Linear::forward);
    }
}

#[test]
fn embedding_with_a_tied_head() {
    let forward = |table: &nn::Embedding, input: Tensor<3>| {
        let hidden = table.forward(Tensor::from_data([[3, 49], [0, 3]], &input.device())) * input;
        hidden.matmul(table.weight.val().transpose().unsqueeze())
    };
    check(|device| nn::EmbeddingConfig::new(50, 64).init(device), [2, 2, 64], forward);
}

#[test]
fn a_bare_parameter_on_either_side_of_matmul() {
    let init =
        |device: &Device| -> Param<Tensor<2>> { nn::Initializer::Ones.init([64, 40], device) };
    check(init, [3, 64], |weight, input| input.matmul(weight.val()));
    check(init, [3, 40], |weight, input| input.matmul(weight.val().transpose()));
    check(init, [40, 3], |weight, input| weight.val().matmul(input));
    check(init, [2, 64, 3], |weight, input| weight.val().transpose().unsqueeze().matmul(input));
    check(init, [1, 3, 64], |weight, input| {
        input.matmul(weight.val().unsqueeze::<3>().expand([4, 64, 40]))
    });
}

#[test]
fn recurrent_layers() {
    let dims = [2, 3, 32];
    check(
        |device| nn::LstmConfig::new(32, 24, true).init(device),
        dims,
        |one, x| one.forward(x, None).0,
    );
    check(
        |device| nn::BiLstmConfig::new(32, 24, true).init(device),
        dims,
        |one, x| one.forward(x, None).0,
    );
    check(
        |device| nn::GruConfig::new(32, 24, true).init(device),
        dims,
        |one, x| one.forward(x, None),
    );
    check(
        |device| nn::BiGruConfig::new(32, 24, true).init(device),
        dims,
        |one, x| one.forward(x, None).0,
    );
    check(
        |device| nn::RnnConfig::new(32, 24, true).init(device),
        dims,
        |one, x| one.forward(x, None).0,
    );
    check(
        |device| nn::BiRnnConfig::new(32, 24, true).init(device),
        dims,
        |one, x| one.forward(x, None).0,
    );
}

#[test]
fn attention_layers() {
    let dims = [2, 5, 32];
    let padding = |x: &Tensor<3>| {
        Tensor::from_data([[false; 5], [false, false, false, true, true]], &x.device())
    };
    let config = MultiHeadAttentionConfig::new(32, 4).with_dropout(0.0);
    check(
        |device| config.init(device),
        dims,
        |one, x| one.forward(MhaInput::self_attn(x.clone()).mask_pad(padding(&x))).context,
    );
    let config = CrossAttentionConfig::new(32, 32, 4, 2, 8).with_dropout(0.0);
    check(
        |device| config.init(device),
        dims,
        |one, x| one.forward(x.clone(), x.clone().flip([1]), Some(padding(&x))),
    );
}

#[test]
fn transformers() {
    let dims = [2, 5, 32];
    let config = TransformerEncoderConfig::new(32, 48, 4, 1).with_dropout(0.0);
    check(
        |device| config.init(device),
        dims,
        |one, x| one.forward(TransformerEncoderInput::new(x)),
    );
    let config = TransformerDecoderConfig::new(32, 48, 4, 1).with_dropout(0.0);
    check(
        |device| config.init(device),
        dims,
        |one, x| one.forward(TransformerDecoderInput::new(x.clone(), x.flip([1]))),
    );
    let config = PositionWiseFeedForwardConfig::new(32, 48).with_dropout(0.0);
    check(|device| config.init(device), dims, PositionWiseFeedForward::forward);
    check(|device| nn::SwiGluConfig::new(32, 48).init(device), dims, nn::SwiGlu::forward);
}

#[test]
fn convolutions() {
    let config =
        Conv1dConfig::new(12, 20, 3).with_stride(2).with_padding(PaddingConfig1d::Explicit(2, 1));
    check(|device| config.init(device), [2, 12, 451], Conv1d::forward);
    let config =
        Conv3dConfig::new([4, 16], [2, 3, 2]).with_padding(PaddingConfig3d::Explicit(1, 0, 1));
    check(|device| config.init(device), [1, 4, 3, 5, 4], Conv3d::forward);
    // The inputs, outputs and groups: whole, in groups that split a tile, depthwise, and too few.
    for [inputs, outputs, groups] in [[8, 40, 1], [24, 72, 3], [8, 8, 8], [2, 3, 1]] {
        let config = Conv2dConfig::new([inputs, outputs], [3, 2])
            .with_groups(groups)
            .with_stride([1, 2])
            .with_dilation([2, 1])
            .with_padding(PaddingConfig2d::Explicit(1, 0, 2, 1));
        check(|device| config.init(device), [2, inputs, 7, 6], Conv2d::forward);
    }
    let config = Conv2dConfig::new([40, 32], [1, 1]).with_bias(false);
    check(|device| config.init(device), [1, 40, 3, 3], Conv2d::forward);
}

/// Only the integer kernels round activations.
#[test]
fn wide_convolutions_run_on_the_packed_product() {
    #[track_caller]
    fn check<M: Module, const D: usize>(
        module: M,
        dims: [usize; D],
        forward: impl Fn(&M, Tensor<D>) -> Tensor<D>,
    ) {
        let mut module = packed(module, Format::Q8_0, Compute::Int8);
        let expected = forward(&decoded(&module), on(&Device::flex(), dims, 1));
        let error = relative_error(forward(&module, on(&device(), dims, 1)), expected.clone());
        assert!((1e-7..INT8).contains(&error), "{error}");
        module.set_compute(Compute::Exact);
        assert_close(forward(&module, on(&device(), dims, 1)), expected, EXACT, "exact");
    }
    let device = &device();
    let config =
        Conv1dConfig::new(36, 96, 3).with_stride(2).with_padding(PaddingConfig1d::Explicit(2, 1));
    check(config.init(device), [2, 36, 451], Conv1d::forward);
    let config =
        Conv3dConfig::new([9, 96], [2, 3, 2]).with_padding(PaddingConfig3d::Explicit(1, 0, 1));
    check(config.init(device), [1, 9, 3, 5, 4], Conv3d::forward);
    for [inputs, outputs, groups] in [[18, 104, 1], [72, 288, 3]] {
        let config = Conv2dConfig::new([inputs, outputs], [3, 2])
            .with_groups(groups)
            .with_stride([1, 2])
            .with_dilation([2, 1]);
        check(config.init(device), [2, inputs, 7, 6], Conv2d::forward);
    }
    check(Conv2dConfig::new([384, 360], [1, 1]).init(device), [1, 384, 3, 3], Conv2d::forward);

    let config = ConvTranspose1dConfig::new([320, 110], 3).with_stride(2).with_padding(1);
    check(config.with_padding_out(1).init(device), [1, 320, 390], ConvTranspose1d::forward);
    let config = ConvTranspose2dConfig::new([320, 70], [3, 2]).with_stride([2, 3]);
    let layer = config.with_dilation([1, 2]).with_padding([1, 0]).init(device);
    check(layer, [2, 320, 3, 4], ConvTranspose2d::forward);
    let config = ConvTranspose3dConfig::new([320, 41], [2, 2, 2]).with_stride([2, 1, 2]);
    check(config.init(device), [1, 320, 2, 3, 2], ConvTranspose3d::forward);
}

#[test]
fn transposed_and_deformable_convolutions() {
    let config =
        ConvTranspose1dConfig::new([32, 5], 3).with_stride(2).with_padding(1).with_padding_out(1);
    check(|device| config.init(device), [2, 32, 400], ConvTranspose1d::forward);
    for groups in [1, 2] {
        let config = ConvTranspose2dConfig::new([32, 6], [3, 2])
            .with_groups(groups)
            .with_stride([2, 3])
            .with_dilation([1, 2])
            .with_padding([1, 0])
            .with_padding_out([0, 2]);
        check(|device| config.init(device), [2, 32, 3, 4], ConvTranspose2d::forward);
    }
    let config = ConvTranspose3dConfig::new([32, 3], [2, 2, 2]).with_stride([2, 1, 2]);
    check(|device| config.init(device), [1, 32, 2, 3, 2], ConvTranspose3d::forward);
    check(
        |device| DeformConv2dConfig::new([4, 6], [2, 2]).init(device),
        [1, 4, 4, 4],
        |one, x| {
            let offsets = on(&x.device(), [1, 8, 3, 3], 9);
            one.forward(x, offsets, None)
        },
    );
}

#[test]
fn filters_of_one_channel_stay_float_unless_a_rule_names_them() {
    let mut model = (
        Conv2dConfig::new([32, 32], [7, 7]).with_groups(32).init(&device()),
        Conv1dConfig::new(1, 402, 400).init(&device()),
        ConvTranspose1dConfig::new([402, 1], 400).init(&device()),
        Conv1dConfig::new(2, 32, 32).init(&device()),
    );
    let kept = |report: Report| Vec::from_iter(report.layers.into_iter().map(|layer| layer.kept));
    let spared = Some(Kept::Depthwise);
    let report = model.quantize(Format::Q4_0).unwrap();
    assert_eq!(kept(report), [spared.clone(), spared.clone(), spared.clone(), None]);
    let report = Policy::new(Format::Q4_0).with_rule("^0", Format::Q8_0).apply(&mut model).unwrap();
    assert_eq!(kept(report), [None, spared.clone(), spared, None]);
}

#[test]
fn fixed_transforms_stay_float_unless_a_rule_names_them() {
    #[derive(Module, Debug)]
    struct Front {
        fourier: Param<Tensor<2>>,
        mel: nn::Linear,
        mix: Param<Tensor<2>>,
        patterned: nn::Linear,
    }
    let matrix = |[rows, cols]: [usize; 2], value: &dyn Fn(f32, f32) -> f32| {
        let values = Vec::from_iter(
            (0..rows * cols).map(|at| value((at / cols) as f32, (at % cols) as f32)),
        );
        Param::from_tensor(Tensor::from_data(TensorData::new(values, [rows, cols]), &device()))
    };
    let turn = std::f32::consts::TAU / 400.0;
    let windowed = |time: f32, bin: f32| (1.0 - (turn * time).cos()) * (turn * time * bin).cos();
    let triangle = |bin: f32, mel: f32| (1.0 - ((bin + 1.0).ln() * 7.5 - mel).abs()).max(0.0);
    let mut model = Front {
        fourier: matrix([400, 201], &windowed),
        mel: nn::Linear { weight: matrix([201, 40], &triangle), bias: None },
        mix: Param::from_tensor(on(&device(), [40, 64], 1)),
        patterned: nn::Linear {
            weight: matrix([64, 64], &|row, col| (0.37 * (64.0 * row + col)).sin()),
            bias: None,
        },
    };
    let kept = |report: Report| Vec::from_iter(report.layers.into_iter().map(|layer| layer.kept));
    let spared = Some(Kept::Transform);
    assert_eq!(
        kept(model.quantize(Format::Q4_0).unwrap()),
        [spared.clone(), spared.clone(), None, None]
    );
    let report =
        Policy::new(Format::Q4_0).with_rule("mel", Format::Q8_0).apply(&mut model).unwrap();
    assert_eq!(kept(report), [spared, None, None, None]);
}
