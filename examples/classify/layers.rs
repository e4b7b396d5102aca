//! What both networks are built from.

use burn::nn::PaddingConfig2d;
use burn::nn::conv::Conv2dConfig;
use burn::prelude::*;
use burn::tensor::module::adaptive_avg_pool2d;

/// It has no bias, since a norm follows.
pub fn convolution(channels: [usize; 2], kernel: usize, stride: usize) -> Conv2dConfig {
    let pad = kernel / 2;
    Conv2dConfig::new(channels, [kernel; 2])
        .with_stride([stride; 2])
        .with_padding(PaddingConfig2d::Explicit(pad, pad, pad, pad))
        .with_bias(false)
}

pub fn mean_of_pixels(images: Tensor<4>) -> Tensor<2> {
    adaptive_avg_pool2d(images, [1, 1]).flatten(1, 3)
}
