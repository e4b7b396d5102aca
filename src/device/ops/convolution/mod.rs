//! Convolutions of one to three axes, plain and transposed.

mod cpu;
mod filters;
mod gpu;

use burn::backend::ops::{ConvOptions, ConvTransposeOptions, FloatTensorOps, ModuleOps};
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};

use crate::device::View;
use crate::device::engine::{Lazy, member};
use crate::device::float::Float;
pub use filters::Prepared;

/// A packed weight of at most this many values keeps a copy in the form that is fastest for it.
const KEPT: usize = 160 * 1024;

/// Filters in groups are few, and too little work to hide their decoding.
fn is_kept(weight: &View, groups: usize) -> bool {
    weight.shape.num_elements() / groups.max(1) <= KEPT
}

macro_rules! convolutions {
    ($($name:ident: $kind:ident($options:ty),)*) => {$(
        pub fn $name(input: Float, weight: Float, bias: Option<Float>, options: $options) -> Lazy {
            let (input, bias) = (input.dense(), bias.map(Float::dense));
            let own = match input.is_on_flex() {
                true => cpu::$kind(&input.shape(), weight.shape(), &options)
                    .and_then(|geometry| geometry.record(&input, &weight, bias.as_ref())),
                false => (weight.view())
                    .and_then(|view| gpu::$kind(&input.clone().now(), view, &options))
                    .map(|output| with_bias(output, bias.clone()).into()),
            };
            own.unwrap_or_else(|| {
                let weight = decoded(weight, options.groups);
                member!(Rayon $name(input, weight, bias, options))
            })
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

fn decoded(weight: Float, groups: usize) -> Lazy {
    match weight.view().filter(|view| view.packed.on_host().is_none() && is_kept(view, groups)) {
        Some(view) => view.decoded.get_or_init(|| view.decode()).clone().into(),
        None => weight.dense(),
    }
}

fn with_bias(output: DispatchTensor, bias: Option<Lazy>) -> DispatchTensor {
    let Some(bias) = bias else { return output };
    let mut dims = vec![1; output.rank()];
    dims[1] = bias.len();
    Dispatch::float_add(output, Dispatch::float_reshape(bias.now(), dims.into()))
}
