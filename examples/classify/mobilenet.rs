//! MobileNetV2, from Burn's own layers and with timm's names. Nothing here knows of quantization.

use burn::nn::conv::Conv2d;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::prelude::*;

use crate::layers::{convolution, mean_of_pixels};

/// The outputs, the blocks and the first block's stride.
const STAGES: [[usize; 3]; 7] =
    [[16, 1, 1], [24, 2, 2], [32, 3, 2], [64, 4, 2], [96, 3, 1], [160, 3, 2], [320, 1, 1]];
const EXPANSION: usize = 6;
const FEATURES: usize = 1280;

fn relu6(values: Tensor<4>) -> Tensor<4> {
    values.clamp(0.0, 6.0)
}

#[derive(Module, Debug)]
struct Block {
    /// The first block has neither.
    conv_pw: Option<Conv2d>,
    bn1: Option<BatchNorm>,
    conv_dw: Conv2d,
    bn2: BatchNorm,
    conv_pwl: Conv2d,
    bn3: BatchNorm,
}

impl Block {
    fn new([inputs, width, outputs]: [usize; 3], stride: usize, device: &Device) -> Self {
        let norm = |channels| BatchNormConfig::new(channels).init(device);
        Self {
            conv_pw: (width > inputs).then(|| convolution([inputs, width], 1, 1).init(device)),
            bn1: (width > inputs).then(|| norm(width)),
            conv_dw: convolution([width; 2], 3, stride).with_groups(width).init(device),
            bn2: norm(width),
            conv_pwl: convolution([width, outputs], 1, 1).init(device),
            bn3: norm(outputs),
        }
    }

    fn forward(&self, input: Tensor<4>) -> Tensor<4> {
        let hidden = match self.conv_pw.as_ref().zip(self.bn1.as_ref()) {
            Some((conv, norm)) => relu6(norm.forward(conv.forward(input.clone()))),
            None => input.clone(),
        };
        let hidden = relu6(self.bn2.forward(self.conv_dw.forward(hidden)));
        let output = self.bn3.forward(self.conv_pwl.forward(hidden));
        if output.dims() == input.dims() { output + input } else { output }
    }
}

#[derive(Module, Debug)]
pub struct MobileNet {
    conv_stem: Conv2d,
    bn1: BatchNorm,
    blocks: Vec<Vec<Block>>,
    conv_head: Conv2d,
    bn2: BatchNorm,
    classifier: Linear,
}

impl MobileNet {
    pub fn new(classes: usize, device: &Device) -> Self {
        let mut channels = 32;
        let stage = |(index, [outputs, count, stride]): (usize, [usize; 3])| {
            let block = |number| {
                let inputs = core::mem::replace(&mut channels, outputs);
                let width = if index == 0 { inputs } else { EXPANSION * inputs };
                Block::new([inputs, width, outputs], if number == 0 { stride } else { 1 }, device)
            };
            (0..count).map(block).collect()
        };
        Self {
            conv_stem: convolution([3, 32], 3, 2).init(device),
            bn1: BatchNormConfig::new(32).init(device),
            blocks: STAGES.into_iter().enumerate().map(stage).collect(),
            conv_head: convolution([channels, FEATURES], 1, 1).init(device),
            bn2: BatchNormConfig::new(FEATURES).init(device),
            classifier: LinearConfig::new(FEATURES, classes).init(device),
        }
    }

    pub fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let hidden = relu6(self.bn1.forward(self.conv_stem.forward(images)));
        let hidden =
            self.blocks.iter().flatten().fold(hidden, |hidden, block| block.forward(hidden));
        self.classifier
            .forward(mean_of_pixels(relu6(self.bn2.forward(self.conv_head.forward(hidden)))))
    }
}
