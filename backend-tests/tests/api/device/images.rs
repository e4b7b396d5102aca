//! Convolutions, pooling and interpolation of seeded random shapes, against Flex.

use burn::nn::conv::{Conv1dConfig, Conv2dConfig, Conv3dConfig, ConvTranspose2dConfig};
use burn::nn::{PaddingConfig1d, PaddingConfig2d};
use burn::tensor::activation::relu;
use burn::tensor::module::{adaptive_avg_pool2d, avg_pool2d, interpolate, max_pool2d};
use burn::tensor::ops::{AvgPoolOptions, InterpolateMode, InterpolateOptions, MaxPoolOptions};
use fastrand::Rng;

use super::*;

/// The inputs, outputs and groups.
fn widths(rng: &mut Rng) -> [usize; 3] {
    let (inputs, outputs) =
        (*rng.choice(&[1, 3, 8, 20, 24, 64, 72, 136]).unwrap(), rng.usize(1..40));
    match rng.usize(..5) {
        0 => [outputs, outputs, outputs],
        1 => [3 * inputs, 3 * outputs, 3],
        2 => [2 * inputs, 64, 2],
        _ => [inputs, outputs, 1],
    }
}

/// As floats and in each way of running a packed weight, and with steps that the kernel takes on.
fn assert_layer<M: Module, const D: usize>(
    (layer, dims): (M, [usize; D]),
    forward: impl Fn(&M, Tensor<D>) -> Tensor<D>,
    what: impl std::fmt::Debug,
) {
    let ways = [
        (None, Compute::Exact, EXACT),
        (Some(Format::Q8_0), Compute::Exact, EXACT),
        (Some(Format::Q4_0), Compute::Int8, INT8),
        (Some(Format::Rotated8), Compute::Int8, INT8),
        (Some(Format::Rotated8), Compute::Exact, EXACT),
        (Some(Format::TRELLIS3), Compute::Int8, INT8),
    ];
    for (format, compute, bound) in ways {
        let mut own = seeded(layer.clone());
        if let Some(format) = format {
            Policy::new(burn_quant::Mode::None).with_rule("", format).apply(&mut own).unwrap();
            own.set_compute(compute);
        }
        let run = |layer: &M, device: &Device| {
            let output = forward(layer, on(device, dims, 1));
            relu(output.clone()) * 0.5 + output
        };
        assert_close(
            run(&own, &device()),
            run(&decoded(&own), &Device::flex()),
            bound,
            (&what, format, compute),
        );
    }
}

#[test]
fn convolutions_of_any_shape_match() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..40 {
        let ([inputs, outputs, groups], mut small) = (widths(&mut rng), |most| rng.usize(1..=most));
        let padding =
            PaddingConfig2d::Explicit(small(3) - 1, small(2) - 1, small(3) - 1, small(2) - 1);
        let config = Conv2dConfig::new([inputs, outputs], [small(3), small(4)])
            .with_stride([small(2), small(3)])
            .with_dilation([small(2), small(2)])
            .with_groups(groups)
            .with_bias(small(2) == 1)
            .with_padding(padding);
        let dims = [small(2), inputs, 4 + small(8), 6 + small(8)];
        assert_layer((config.init(&device()), dims), |layer, x| layer.forward(x), (&config, dims));
    }
    let config =
        Conv1dConfig::new(80, 48, 3).with_stride(2).with_padding(PaddingConfig1d::Explicit(1, 1));
    assert_layer((config.init(&device()), [2, 80, 101]), |layer, x| layer.forward(x), &config);
    let config = Conv3dConfig::new([16, 20], [2, 3, 1]);
    assert_layer((config.init(&device()), [1, 16, 4, 6, 5]), |layer, x| layer.forward(x), &config);
}

#[test]
fn transposed_convolutions_of_any_shape_match() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..20 {
        let ([inputs, outputs, groups], mut small) = (widths(&mut rng), |most| rng.usize(1..=most));
        let stride = [small(2), small(3)];
        let config = ConvTranspose2dConfig::new([inputs, outputs], [small(3), small(4)])
            .with_stride(stride)
            .with_dilation([small(2), 1])
            .with_groups(groups)
            .with_padding([small(2) - 1, small(2) - 1])
            .with_padding_out(stride.map(|stride| small(stride) - 1));
        let dims = [small(2), inputs, 3 + small(4), 3 + small(5)];
        assert_layer((config.init(&device()), dims), |layer, x| layer.forward(x), (&config, dims));
    }
}

#[test]
fn filters_too_large_to_copy_match() {
    for kernel in [[3, 3], [1, 1]] {
        let channels = [if kernel[0] == 1 { 900 } else { 104 }, 190];
        let layer = Conv2dConfig::new(channels, kernel).init(&device());
        assert_layer((layer, [1, channels[0], 4, 5]), |layer, x| layer.forward(x), kernel);
    }
    let layer = ConvTranspose2dConfig::new([200, 210], [2, 2]).with_stride([2, 2]).init(&device());
    assert_layer((layer, [1, 200, 2, 3]), |layer, x| layer.forward(x), "transposed");
}

#[test]
fn pooling_and_interpolation_match() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..60 {
        let (dims, [is_ceil, counts_padding]) =
            ([2, rng.usize(6..40), rng.usize(7..12), rng.usize(7..12)], [rng.bool(), rng.bool()]);
        let [kernel, stride, dilation, size] =
            [2..5, 1..4, 1..3, 1..20].map(|own| [rng.usize(own.clone()), rng.usize(own)]);
        let padding = kernel.map(|len| rng.usize(..=len / 2));
        let modes = [InterpolateMode::Nearest, InterpolateMode::Bilinear, InterpolateMode::Bicubic];
        let options =
            InterpolateOptions::new(rng.choice(modes).unwrap()).with_align_corners(is_ceil);
        let ops: [&dyn Fn(Tensor<4>) -> Tensor<4>; 4] = [
            &|x| {
                max_pool2d(
                    x,
                    MaxPoolOptions::new(kernel)
                        .with_stride(stride)
                        .with_padding(padding)
                        .with_dilation(dilation)
                        .with_ceil_mode(is_ceil),
                )
            },
            &|x| {
                let options = AvgPoolOptions::new(kernel)
                    .with_stride(stride)
                    .with_padding(padding)
                    .with_dilation(dilation);
                avg_pool2d(
                    x,
                    options.with_count_include_pad(counts_padding).with_ceil_mode(is_ceil),
                )
            },
            &|x| adaptive_avg_pool2d(x, size),
            &|x| interpolate(x, options.clone().with_output_size(size)),
        ];
        for (index, op) in ops.iter().enumerate() {
            let [own, flex] = [device(), Device::flex()].map(|device| op(on(&device, dims, 1)));
            assert_close(
                own,
                flex,
                EXACT,
                (index, dims, kernel, stride, padding, dilation, is_ceil, size),
            );
        }
    }
}
