//! Convolutions on a GPU's packed product, with a row for each position.

use core::array::from_fn;
use core::ops::Range;

use burn::backend::ops::{ConvOptions, ConvTransposeOptions, FloatTensorOps, PadMode};
use burn::backend::{Dispatch, DispatchTensor, Slice, TensorMetadata};
use burn_quant_kernels::format::{Compute, Product};

use super::is_kept;
use crate::device::View;

/// The most values in the rows of one product, unless one line of an image has more.
const AT_ONCE: usize = 16 << 20;

/// The weight's matrix, unless it runs in float. There Burn may round f32 for matrix units, which `Exact` forbids.
fn matrix_of(weight: &View, groups: usize, input: &DispatchTensor) -> Option<[usize; 2]> {
    let is_packed = matches!(weight.compute, Compute::Exact | Compute::Fp8) || !is_kept(weight, 1);
    let suits = is_packed && groups == 1 && weight.is_bare() && !input.shape().contains(&0);
    weight.matrix().filter(|matrix| suits && matrix[0] == weight.shape[0])
}

/// `rows` times the weight's matrix, or with `turned` its transpose.
fn multiply(weight: &View, turned: bool, rows: DispatchTensor) -> DispatchTensor {
    let sums_rows = weight.transposed == turned;
    let compute = if sums_rows { weight.compute.across() } else { weight.compute };
    weight.packed.product(rows, Product { sums_rows, compute })
}

/// Ranges of `len` items with so many values each, none of which holds too many.
fn pieces(len: usize, values: usize) -> impl Iterator<Item = Range<usize>> {
    let most = (AT_ONCE / values).max(1);
    (0..len).step_by(most).map(move |first| first..len.min(first + most))
}

/// Each range of images, and of their lines, that is multiplied at once.
fn parts(batch: usize, lines: usize, in_line: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
    let of_images = move |images: Range<usize>| {
        pieces(lines, in_line).map(move |lines| [images.clone(), lines])
    };
    pieces(batch, lines * in_line).flat_map(of_images)
}

fn place([images, lines]: [Range<usize>; 2]) -> [Slice; 3] {
    [images.into(), Slice::full(), lines.into()]
}

fn stepped(first: usize, count: usize, step: usize) -> Slice {
    Slice::with_step(first as isize, Some((first + (count - 1) * step + 1) as isize), step as isize)
}

fn padded<const N: usize>(input: DispatchTensor, padding: [(usize, usize); N]) -> DispatchTensor {
    if padding == [(0, 0); N] {
        return input;
    }
    Dispatch::float_pad(input, &[&[(0, 0); 2], &padding[..]].concat(), PadMode::Constant(0.0))
}

pub fn forward<const N: usize>(
    input: &DispatchTensor,
    weight: &View,
    options: &ConvOptions<N>,
) -> Option<DispatchTensor> {
    let ConvOptions { stride, padding, dilation, groups } = *options;
    let ([filters, window], shape) = (matrix_of(weight, groups, input)?, input.shape());
    let kernel = &weight.shape[2..];
    let reach: [_; N] = from_fn(|axis| dilation[axis] * (kernel[axis] - 1) + 1);
    let count = |axis: usize| {
        let image = padding[axis].0 + shape[2 + axis] + padding[axis].1;
        Some(image.checked_sub(reach[axis])? / stride[axis] + 1)
    };
    let counts: Vec<_> = (0..N).map(count).collect::<Option<_>>()?;
    let (input, dims) =
        (padded(input.clone(), padding), [&[shape[0], filters], &counts[..]].concat());
    let mut out = Dispatch::float_empty(dims.into(), &input.device(), input.dtype().into());

    let in_line = counts[1..].iter().product::<usize>() * window.max(filters);
    for [images, lines] in parts(shape[0], counts[0], in_line) {
        let read = lines.start * stride[0]..(lines.end - 1) * stride[0] + reach[0];
        let mut windows = Dispatch::float_slice(input.clone(), &place([images.clone(), read]));
        for axis in 0..N {
            windows = Dispatch::float_unfold(windows, 2 + axis, reach[axis], stride[axis]);
        }
        if dilation != [1; N] {
            let taps = (0..N).map(|axis| stepped(0, kernel[axis], dilation[axis]));
            let slices = Vec::from_iter(vec![Slice::full(); 2 + N].into_iter().chain(taps));
            windows = Dispatch::float_slice(windows, &slices);
        }
        // The image, the position, the channel and the tap.
        let order =
            Vec::from_iter([0].into_iter().chain(2..2 + N).chain([1]).chain(2 + N..2 + 2 * N));
        let windows = Dispatch::float_permute(windows, &order);
        let rows = Dispatch::float_reshape(
            windows.clone(),
            [&windows.shape()[..=N], &[window]].concat().into(),
        );
        let channels_first = Vec::from_iter([0, N + 1].into_iter().chain(1..=N));
        let part = Dispatch::float_permute(multiply(weight, true, rows), &channels_first);
        out = match part.shape() == out.shape() {
            true => part,
            false => Dispatch::float_slice_assign(out, &place([images, lines]), part),
        };
    }
    Some(out)
}

pub fn transposed<const N: usize>(
    input: &DispatchTensor,
    weight: &View,
    options: &ConvTransposeOptions<N>,
) -> Option<DispatchTensor> {
    let ConvTransposeOptions { stride, padding, padding_out, dilation, groups } = *options;
    let ([inputs, width], shape) = (matrix_of(weight, groups, input)?, input.shape());
    let (outputs, kernel) = (weight.shape[1], &weight.shape[2..]);
    let image: [_; N] = from_fn(|axis| {
        (shape[2 + axis] - 1) * stride[axis]
            + dilation[axis] * (kernel[axis] - 1)
            + 1
            + padding_out[axis]
    });
    if (0..N).any(|axis| image[axis] <= 2 * padding[axis]) {
        return None;
    }
    let dims = [&[shape[0], outputs], &image[..]].concat();
    let mut whole = Dispatch::float_zeros(dims.into(), &input.device(), input.dtype().into());

    let (taps, in_line) =
        (width / outputs, shape[3..].iter().product::<usize>() * width.max(inputs));
    for [images, lines] in parts(shape[0], shape[2], in_line) {
        let part = Dispatch::float_slice(input.clone(), &place([images.clone(), lines.clone()]));
        let channels_last = Vec::from_iter([0].into_iter().chain(2..2 + N).chain([1]));
        let spread = multiply(weight, false, Dispatch::float_permute(part, &channels_last));
        let positions = spread.shape()[..=N].to_vec();
        let spread =
            Dispatch::float_reshape(spread, [&positions[..], &[outputs, taps]].concat().into());
        let taps_first = Vec::from_iter([N + 2, 0, N + 1].into_iter().chain(1..=N));
        let spread = Dispatch::float_permute(spread, &taps_first);
        // No two values of one tap land in the same place.
        for tap in 0..taps {
            let along = |axis: usize| {
                let offset = tap / kernel[axis + 1..].iter().product::<usize>() % kernel[axis];
                let first = if axis == 0 { lines.start * stride[0] } else { 0 };
                stepped(first + offset * dilation[axis], positions[1 + axis], stride[axis])
            };
            let slices = Vec::from_iter(
                [images.clone().into(), Slice::full()].into_iter().chain((0..N).map(along)),
            );
            let before = Dispatch::float_slice(whole.clone(), &slices);
            let own = Dispatch::float_slice(spread.clone(), &[(tap..tap + 1).into()]);
            let own = Dispatch::float_reshape(own, before.shape());
            whole = Dispatch::float_slice_assign(whole, &slices, Dispatch::float_add(before, own));
        }
    }
    let inner = (0..N).map(|axis| Slice::from(padding[axis]..image[axis] - padding[axis]));
    Some(Dispatch::float_slice(whole, &Vec::from_iter([Slice::full(); 2].into_iter().chain(inner))))
}
