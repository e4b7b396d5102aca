//! Pooling and interpolation, on images whose channels lie last.

use burn::backend::ops::conv::calculate_pool_output_size;
use burn::backend::ops::{CoordinateTransformMode, InterpolateOptions, ModuleOps};
use burn::backend::{Dispatch, FloatDType, Shape, TensorMetadata};
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::convolution::{Axis, Mixing, Reach, Tap, mix};

use super::chain::rounded;
use crate::device::engine::{Epilogue, Kind, Lazy, Op, Threads, Value, channels_last, member};
use crate::device::float::Float;
use crate::ops::{as_f32, flex, from_flex, host_tensor};

/// With fewer channels, most of a vector would be idle.
pub(super) const FEW_CHANNELS: usize = 8;

/// Mixes images. Each reach counts its sources in places along its own axis, and there is none for the batch.
fn mixed(images: Value, mut reaches: Vec<Reach>, mixing: Mixing, steps: &Epilogue) -> Value {
    let (mut shape, order) = (images.shape(), channels_last(images.shape().num_dims()));
    let (images, channels, mut stride) = (images.in_order(&order), shape[1], shape[1]);
    for (reach, len) in reaches.iter_mut().zip(&mut shape[2..]).rev() {
        reach.iter_mut().flatten().for_each(|tap| tap.source *= stride);
        (stride, *len) = (stride * *len, reach.len());
    }
    reaches.insert(0, each_alone(shape[0], stride));
    let steps = steps.bind(&shape, &order);
    Value::filled(&shape, &order, |out| {
        mix(AnyIsa::selected(), (images.values(), channels), (&reaches, mixing), &steps, out)
    })
}

/// The reach along an axis that is left as it is.
pub(super) fn each_alone(len: usize, stride: usize) -> Reach {
    (0..len).map(|index| vec![Tap { source: index * stride, weight: 1.0 }]).collect()
}

/// The taps of each window that lie on the image.
fn windows(axis: &Axis) -> Reach {
    let tap = |window, tap| Some(Tap { source: axis.source(window, tap)?, weight: 1.0 });
    (0..axis.count)
        .map(|window| (0..axis.kernel).filter_map(|own| tap(window, own)).collect())
        .collect()
}

fn suits(images: &Lazy) -> bool {
    images.suits_kernels() && images.shape()[1] >= FEW_CHANNELS
}

fn pooled(
    images: Lazy,
    threads: Threads,
    is_largest: bool,
    reaches: impl Fn() -> Vec<Reach> + Send + Sync + 'static,
) -> Lazy {
    let dtype = images.dtype();
    let op = Op::new((Kind::Tiles, threads), vec![images], move |inputs, steps| {
        mixed(
            inputs.value(0),
            reaches(),
            if is_largest { Mixing::Largest } else { Mixing::Weighted },
            steps,
        )
    });
    if is_largest { op } else { op.with_chain(rounded([], dtype)) }.defer(Some(dtype))
}

/// From each axis's kernel, stride, padding and dilation.
fn axes<const N: usize>(
    images: &Lazy,
    [kernel, stride, before, dilation]: [[usize; N]; 4],
    is_ceil: bool,
) -> Option<[Axis; N]> {
    let shape = images.shape();
    let axis = |at: usize| {
        let (len, kernel, stride, before, dilation) =
            (shape[2 + at], kernel[at], stride[at], before[at], dilation[at]);
        let count = calculate_pool_output_size(kernel, stride, before, dilation, len, is_ceil);
        Axis { len, kernel, stride, dilation, before, count }
    };
    suits(images).then(|| core::array::from_fn(axis))
}

fn largest<const N: usize>(images: Lazy, axes: [Axis; N]) -> Lazy {
    pooled(images, Threads::Own, true, move || axes.iter().map(windows).collect())
}

fn mean<const N: usize>(images: Lazy, axes: [Axis; N], counts_padding: bool) -> Lazy {
    let reach = move |axis: &Axis| {
        let mut reach = windows(axis);
        for (window, taps) in reach.iter_mut().enumerate() {
            let padded = axis
                .kernel
                .min((axis.len + 2 * axis.before - window * axis.stride).div_ceil(axis.dilation));
            let weight = (if counts_padding { padded } else { taps.len() } as f32).recip();
            taps.iter_mut().for_each(|tap| tap.weight = weight);
        }
        reach
    };
    pooled(images, Threads::Own, false, move || axes.iter().map(reach).collect())
}

fn adaptive<const N: usize>(images: Lazy, counts: [usize; N]) -> Lazy {
    let shape = images.shape();
    let reach = |(&len, count): (&usize, usize)| {
        let bin = |index: usize| {
            let places = index * len / count..((index + 1) * len).div_ceil(count);
            let weight = (places.len() as f32).recip();
            places.map(|source| Tap { source, weight }).collect()
        };
        (0..count).map(bin).collect()
    };
    pooled(images, Threads::Own, false, move || shape[2..].iter().zip(counts).map(reach).collect())
}

pub fn max_pool1d(
    images: Float,
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    is_ceil: bool,
) -> Lazy {
    let images = images.dense();
    match axes(&images, [kernel, stride, padding, dilation].map(|one| [one]), is_ceil) {
        Some(axes) => largest(images, axes),
        None => member!(Rayon max_pool1d(images, kernel, stride, padding, dilation, is_ceil)),
    }
}

pub fn max_pool2d(
    images: Float,
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    is_ceil: bool,
) -> Lazy {
    let images = images.dense();
    match axes(&images, [kernel, stride, padding, dilation], is_ceil) {
        Some(axes) => largest(images, axes),
        None => member!(Rayon max_pool2d(images, kernel, stride, padding, dilation, is_ceil)),
    }
}

pub fn avg_pool1d(
    images: Float,
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    counts_padding: bool,
    is_ceil: bool,
) -> Lazy {
    let images = images.dense();
    match axes(&images, [kernel, stride, padding, dilation].map(|one| [one]), is_ceil) {
        Some(axes) => mean(images, axes, counts_padding),
        None => {
            member!(Rayon avg_pool1d(images, kernel, stride, padding, dilation, counts_padding, is_ceil))
        }
    }
}

pub fn avg_pool2d(
    images: Float,
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    counts_padding: bool,
    is_ceil: bool,
) -> Lazy {
    let images = images.dense();
    match axes(&images, [kernel, stride, padding, dilation], is_ceil) {
        Some(axes) => mean(images, axes, counts_padding),
        None => {
            member!(Rayon avg_pool2d(images, kernel, stride, padding, dilation, counts_padding, is_ceil))
        }
    }
}

pub fn adaptive_avg_pool1d(images: Float, count: usize) -> Lazy {
    let images = images.dense();
    if suits(&images) && count > 0 {
        adaptive(images, [count])
    } else {
        member!(Rayon adaptive_avg_pool1d(images, count))
    }
}

pub fn adaptive_avg_pool2d(images: Float, counts: [usize; 2]) -> Lazy {
    let images = images.dense();
    if suits(&images) && !counts.contains(&0) {
        adaptive(images, counts)
    } else {
        member!(Rayon adaptive_avg_pool2d(images, counts))
    }
}

/// What the member's interpolation does along one axis, found by giving it each place alone.
fn resampling(axis: usize, [len, count]: [usize; 2], options: &InterpolateOptions) -> Reach {
    let (mut shape, mut size, mut options) = (Shape::new([1, len, 1, 1]), [1, 1], options.clone());
    (shape[2 + axis], size[axis]) = (len, count);
    options.output_size.iter_mut().for_each(|own| *own = size);
    options.scale_factor.iter_mut().for_each(|own| own[1 - axis] = 1.0);
    let ones = (0..len * len).map(|at| f32::from(at % (len + 1) == 0)).collect();
    let weights =
        Dispatch::interpolate(from_flex(host_tensor(ones, shape, FloatDType::F32)), size, options);
    let weights = as_f32(flex(&weights).expect("it is on the CPU"));
    let tap =
        |source: usize, output: usize| Tap { source, weight: weights[source * count + output] };
    (0..count)
        .map(|output| {
            (0..len).map(|source| tap(source, output)).filter(|tap| tap.weight != 0.0).collect()
        })
        .collect()
}

pub fn interpolate(images: Float, size: [usize; 2], options: InterpolateOptions) -> Lazy {
    let (shape, images) = (images.shape(), images.dense());
    // Finding the weights must be little beside the work itself.
    let pays = |axis: usize| shape[2 + axis] * 8 <= shape[0] * shape[1] * size[1 - axis];
    let extrapolates =
        matches!(options.coordinate_transform, CoordinateTransformMode::TfCropAndResize { .. });
    if !suits(&images) || size.contains(&0) || !pays(0) || !pays(1) || extrapolates {
        return member!(Rayon interpolate(images, size, options));
    }
    pooled(images, Threads::Rayon, false, move || {
        (0..2).map(|axis| resampling(axis, [shape[2 + axis], size[axis]], &options)).collect()
    })
}
