//! ResNet, from Burn's own layers and with timm's names. Nothing here knows of quantization.

use burn::nn::conv::Conv2d;
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::relu;

use crate::layers::{convolution, mean_of_pixels};

#[derive(Module, Debug)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    /// Only a bottleneck has these two.
    conv3: Option<Conv2d>,
    bn3: Option<BatchNorm>,
    downsample: Option<(Conv2d, BatchNorm)>,
}

impl Block {
    fn new([inputs, width, outputs]: [usize; 3], stride: usize, device: &Device) -> Self {
        let norm = |channels| BatchNormConfig::new(channels).init(device);
        let conv = |channels, kernel, stride| convolution(channels, kernel, stride).init(device);
        let is_bottleneck = width != outputs;
        let (conv1, conv2) = match is_bottleneck {
            true => (conv([inputs, width], 1, 1), conv([width, width], 3, stride)),
            false => (conv([inputs, width], 3, stride), conv([width, width], 3, 1)),
        };
        Self {
            conv1,
            bn1: norm(width),
            conv2,
            bn2: norm(width),
            conv3: is_bottleneck.then(|| conv([width, outputs], 1, 1)),
            bn3: is_bottleneck.then(|| norm(outputs)),
            downsample: (inputs != outputs)
                .then(|| (conv([inputs, outputs], 1, stride), norm(outputs))),
        }
    }

    fn forward(&self, input: Tensor<4>) -> Tensor<4> {
        let hidden = relu(self.bn1.forward(self.conv1.forward(input.clone())));
        let mut hidden = self.bn2.forward(self.conv2.forward(hidden));
        if let Some((conv, norm)) = self.conv3.as_ref().zip(self.bn3.as_ref()) {
            hidden = norm.forward(conv.forward(relu(hidden)));
        }
        let shortcut = match &self.downsample {
            Some((conv, norm)) => norm.forward(conv.forward(input)),
            None => input,
        };
        relu(hidden + shortcut)
    }
}

#[derive(Module, Debug)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    pool: MaxPool2d,
    stages: Vec<Vec<Block>>,
    fc: Linear,
}

impl ResNet {
    /// A block's outputs are `expansion` times its width.
    pub fn new(depths: [usize; 4], expansion: usize, classes: usize, device: &Device) -> Self {
        let mut channels = 64;
        let mut stage = |index: usize| {
            let width = 64 << index;
            let block = |number| {
                let inputs = core::mem::replace(&mut channels, expansion * width);
                Block::new(
                    [inputs, width, channels],
                    if index > 0 && number == 0 { 2 } else { 1 },
                    device,
                )
            };
            (0..depths[index]).map(block).collect()
        };
        let pool = MaxPool2dConfig::new([3, 3]).with_strides([2, 2]);
        Self {
            conv1: convolution([3, 64], 7, 2).init(device),
            bn1: BatchNormConfig::new(64).init(device),
            pool: pool.with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1)).init(),
            stages: (0..4).map(&mut stage).collect(),
            fc: LinearConfig::new(channels, classes).init(device),
        }
    }

    pub fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let hidden = self.pool.forward(relu(self.bn1.forward(self.conv1.forward(images))));
        let hidden =
            self.stages.iter().flatten().fold(hidden, |hidden, block| block.forward(hidden));
        self.fc.forward(mean_of_pixels(hidden))
    }
}
