//! Convolutions on the CPU's packed product, where that is faster than Flex's float one.

use core::array::from_fn;

use burn::backend::ops::{ConvOptions, ConvTransposeOptions, FloatTensorOps};
use burn::backend::{Dispatch, DispatchTensor, FloatDType, Shape, Slice, TensorMetadata};
use burn::tensor::Tensor;
use burn_quant_kernels::cpu::convolution::{Windows, convolve, convolve_transposed};
use burn_quant_kernels::cpu::{self, AnyIsa, Multiplier, Projection};
use burn_quant_kernels::format::{Compute, Product};

use super::{padded, stays_decoded};
use crate::device::View;
use crate::device::tuned::{self, filled, floats};
use crate::ops::{as_f32, flex};

/// Up to this many positions, decoding a weight costs more than Flex's product saves over ours.
const FEW_POSITIONS: usize = 64;
/// The multiplications for each value gathered or written, from which integers make up for that.
const WORK_PER_VALUE: usize = 48;
/// The same where Flex gathers nothing: for a kernel of one value, and when transposed.
const WORK_PER_VALUE_IN_PLACE: usize = 160;

/// A convolution as the product of a row for each position with a matrix.
struct Work {
    positions: usize,
    matrix: [usize; 2],
    in_integers: bool,
    in_place: bool,
}

impl Work {
    fn is_faster_packed(&self, weight: &View) -> bool {
        let [rows, cols] = self.matrix;
        let enough = if self.in_place { WORK_PER_VALUE_IN_PLACE } else { WORK_PER_VALUE };
        self.in_integers && rows * cols >= enough * (rows + cols)
            || !stays_decoded(weight, 1) && self.positions <= FEW_POSITIONS
    }
}

/// A weight on the CPU whose first axis is the first of its matrix.
fn on_host<'a>(weight: &'a View, input: &DispatchTensor) -> Option<cpu::Matrix<'a>> {
    let suits = weight.is_bare()
        && weight.matrix()?[0] == weight.shape[0]
        && weight.compute != Compute::Fp8
        && floats(input).is_some();
    weight.packed.on_host().filter(|_| suits)
}

pub fn forward<const N: usize>(
    input: &DispatchTensor,
    weight: &View,
    options: &ConvOptions<N>,
) -> Option<DispatchTensor> {
    let (matrix, [filters, window]) = (on_host(weight, input)?, weight.matrix()?);
    let (isa, shape, kernel) = (AnyIsa::selected(), input.shape(), &weight.shape[2..]);
    let ConvOptions { stride, padding, dilation, groups } = *options;
    let (outputs, product) = (filters / groups, Product::forward(weight.compute));
    let multiplier = || matrix.multiplier(isa, product, usize::MAX);
    // Only the integer kernel can take a group's filters alone.
    let in_integers = multiplier().is_some();
    if weight.transposed {
        return None;
    }
    let image: [_; N] = from_fn(|axis| padding[axis].0 + shape[2 + axis] + padding[axis].1);
    let count = |axis: usize| {
        Some(image[axis].checked_sub(dilation[axis] * (kernel[axis] - 1) + 1)? / stride[axis] + 1)
    };
    let counts: Vec<_> = (0..N).map(count).collect::<Option<_>>()?;
    let positions = shape[0] * counts.iter().product::<usize>();
    let in_place = kernel.iter().all(|&len| len == 1);
    let windows = || Windows::new(&image, &counts, &stride, kernel, &dilation);
    let padded = || tuned::contiguous(padded(input.clone(), padding));
    if let Some(watcher) = &weight.watcher {
        let rows = windows().rows(&as_f32(flex(&padded())?), weight.shape[1]);
        let shape = Shape::new([groups * positions, window]);
        watcher.note_inputs(Tensor::from_dispatch(tuned::from_values(rows, shape)));
    }
    let work = Work { positions, matrix: [outputs, window], in_integers, in_place };
    if groups > 1 && !in_integers || !work.is_faster_packed(weight) {
        return None;
    }

    let multiply = |group: usize, rows: &[f32]| {
        let Some(all) = (groups > 1).then(multiplier).flatten() else {
            let rows = (rows.len() / window, rows);
            return matrix.linear(isa, product, rows);
        };
        let (first, end) = (group * outputs, (group + 1) * outputs);
        let weight = all.with_outputs(first - first % Multiplier::ALIGN..end);
        cpu::products(isa, &[Projection { weight, gate: None }], rows).remove(0)
    };
    let (padded, windows) = (padded(), windows());
    let (values, channels) = (as_f32(flex(&padded)?), [groups, weight.shape[1], outputs]);
    let shape = [&[shape[0], filters], &counts[..]].concat();
    Some(filled(shape.into(), FloatDType::F32, |out| {
        convolve(&values, channels, &windows, &multiply, out)
    }))
}

pub fn transposed<const N: usize>(
    input: &DispatchTensor,
    weight: &View,
    options: &ConvTransposeOptions<N>,
) -> Option<DispatchTensor> {
    let (matrix, [inputs, width]) = (on_host(weight, input)?, weight.matrix()?);
    let (shape, outputs, kernel) = (input.shape(), weight.shape[1], &weight.shape[2..]);
    let ConvTransposeOptions { stride, padding, padding_out, dilation, groups } = *options;
    let image: [_; N] = from_fn(|axis| {
        (shape[2 + axis] - 1) * stride[axis]
            + dilation[axis] * (kernel[axis] - 1)
            + 1
            + padding_out[axis]
    });
    if let Some(watcher) = weight.watcher.as_ref().filter(|_| weight.transposed) {
        let channels_last = Dispatch::float_swap_dims(input.clone(), 1, N + 1);
        watcher.note_inputs(Tensor::from_dispatch(tuned::as_rows(channels_last)));
    }
    let product = Product { sums_rows: !weight.transposed, compute: weight.compute };
    let positions = shape.num_elements() / shape[1];
    let in_integers = matrix.multiplier(AnyIsa::selected(), product, positions).is_some();
    let work = Work { positions, matrix: [inputs, width], in_integers, in_place: true };
    if groups > 1
        || !work.is_faster_packed(weight)
        || (0..N).any(|axis| image[axis] <= 2 * padding[axis])
    {
        return None;
    }
    let multiply = |_, rows: &[f32]| {
        let rows = (rows.len() / inputs, rows);
        matrix.linear(AnyIsa::selected(), product, rows)
    };
    let input = tuned::contiguous(input.clone());
    let values = as_f32(flex(&input)?);
    let windows = Windows::new(&image, &shape[2..], &stride, kernel, &dilation);
    let whole =
        filled([&[shape[0], outputs], &image[..]].concat().into(), FloatDType::F32, |out| {
            convolve_transposed(&values, [inputs, outputs], &windows, &multiply, out);
        });
    let inner = (0..N).map(|axis| Slice::from(padding[axis]..image[axis] - padding[axis]));
    let slices: Vec<_> = [Slice::full(); 2].into_iter().chain(inner).collect();
    Some(tuned::contiguous(Dispatch::float_slice(whole, &slices)))
}
