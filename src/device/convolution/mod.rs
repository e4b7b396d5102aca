//! Convolutions with a packed weight: on the packed product where that is faster, and else in float.

mod cpu;
mod gpu;

use burn::backend::ops::{ConvOptions, ConvTransposeOptions, FloatTensorOps, ModuleOps};
use burn::backend::{Dispatch, DispatchTensor, Shape, TensorMetadata};
use burn_std::PadMode;

use super::float::Float;
use super::shield::member;
use super::{View, tuned};

/// A weight of at most this many values stays decoded once it has run in float.
const KEPT_DECODED: usize = 128 * 1024;

/// Filters in groups are few, and too little work to hide their decoding.
fn stays_decoded(weight: &View, groups: usize) -> bool {
    weight.shape.num_elements() / groups <= KEPT_DECODED
}

macro_rules! convolutions {
    ($($name:ident: $packed:ident($options:ty),)*) => {$(
        pub fn $name(input: Float, weight: Float, bias: Option<Float>, options: $options) -> Float {
            let (input, bias) = (input.dense(), bias.map(Float::dense));
            let packed = weight.view().and_then(|view| match view.packed.on_host() {
                Some(_) => cpu::$packed(&input, view, &options),
                None => gpu::$packed(&input, view, &options),
            });
            if let Some(output) = packed {
                return add_bias(output, bias).into();
            }
            let weight = decoded(weight, options.groups);
            member!(always $name(input, weight, bias, options)).into()
        }
    )*};
}

convolutions! {
    conv1d: forward(ConvOptions<1>),
    conv2d: forward(ConvOptions<2>),
    conv3d: forward(ConvOptions<3>),
    conv_transpose1d: transposed(ConvTransposeOptions<1>),
    conv_transpose2d: transposed(ConvTransposeOptions<2>),
    conv_transpose3d: transposed(ConvTransposeOptions<3>),
}

fn decoded(weight: Float, groups: usize) -> DispatchTensor {
    match weight.view().filter(|view| stays_decoded(view, groups)) {
        Some(view) => view.decoded.get_or_init(|| tuned::contiguous(view.decode())).clone(),
        None => weight.dense(),
    }
}

fn add_bias(output: DispatchTensor, bias: Option<DispatchTensor>) -> DispatchTensor {
    let (Some(bias), shape) = (bias, output.shape()) else { return output };
    let planes = Shape::new([shape[0], shape[1], shape[2..].iter().product()]);
    let bias = tuned::reshape(bias, Shape::new([1, shape[1], 1]));
    Dispatch::float_reshape(tuned::add(tuned::reshape(output, planes), bias), shape)
}

fn padded<const N: usize>(input: DispatchTensor, padding: [(usize, usize); N]) -> DispatchTensor {
    if padding == [(0, 0); N] {
        return input;
    }
    let (padding, zeros) = (&[&[(0, 0); 2], &padding[..]].concat()[..], PadMode::Constant(0.0));
    member!(float_pad(input, padding, zeros))
}
