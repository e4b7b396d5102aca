//! Normalizations.

use burn::backend::ops::ModuleOps;
use burn::backend::{DType, Shape, TensorMetadata};
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::dense::{self, Step};

use super::chain::{apply, rounded};
use crate::device::engine::{Kind, Lazy, Op, Threads, Value, in_rows, member};
use crate::device::float::Float;

fn is_vector(tensor: &Lazy, len: usize) -> bool {
    tensor.suits_kernels() && tensor.shape()[..] == [len]
}

pub fn layer_norm(tensor: Float, gamma: Float, beta: Option<Float>, epsilon: f64) -> Lazy {
    let (tensor, gamma, beta) = (tensor.dense(), gamma.dense(), beta.map(Float::dense));
    let (shape, dtype, has_beta) = (tensor.shape(), tensor.dtype(), beta.is_some());
    let cols = shape[shape.num_dims() - 1];
    if !tensor.suits_kernels() || ![&gamma].into_iter().chain(&beta).all(|one| is_vector(one, cols))
    {
        return member!(layer_norm(tensor, gamma, beta, epsilon));
    }
    let inputs = [tensor, gamma].into_iter().chain(beta).collect();
    let op = Op::new((Kind::Tiles, Threads::Own), inputs, move |inputs, steps| {
        let [mut value, gamma] = [0, 1].map(|at| inputs.value(at).in_rows());
        let beta = has_beta.then(|| inputs.value(2).in_rows());
        let normalize = |source: Option<&[f32]>, out: &mut [f32]| {
            let vectors = (gamma.values(), beta.as_ref().map(Value::values));
            dense::layer_norm(AnyIsa::selected(), source, vectors, epsilon as f32, out);
        };
        match value.values_mut() {
            Some(values) => normalize(None, values),
            None => {
                value = Value::filled(&shape, &in_rows(shape.num_dims()), |out| {
                    normalize(Some(value.values()), out)
                })
            }
        }
        steps.after(value, &shape)
    });
    op.with_chain(rounded([], dtype)).defer(Some(dtype))
}

/// A scale and a shift for each channel, which the kernel before it applies.
pub fn batch_norm(
    tensor: Float,
    gamma: Float,
    beta: Float,
    mean: Float,
    variance: Float,
    epsilon: f64,
) -> Lazy {
    let [tensor, gamma, beta, mean, variance] =
        [tensor, gamma, beta, mean, variance].map(Float::dense);
    let mut shape = Shape::from(vec![1; tensor.rank()]);
    shape[1] = tensor.shape()[1];
    if !tensor.suits_kernels()
        || ![&gamma, &beta, &mean, &variance].into_iter().all(|one| is_vector(one, shape[1]))
    {
        return member!(Rayon batch_norm(tensor, gamma, beta, mean, variance, epsilon));
    }
    let scale = per_channel(&shape, [gamma, variance], move |[gamma, variance]| {
        gamma / (variance + epsilon as f32).sqrt()
    });
    let shift =
        per_channel(&shape, [beta, mean, scale.clone()], |[beta, mean, scale]| beta - mean * scale);
    apply(tensor, [Step::Affine(scale, shift)])
}

fn per_channel<const N: usize>(
    shape: &Shape,
    vectors: [Lazy; N],
    make: impl Fn([f32; N]) -> f32 + Send + Sync + 'static,
) -> Lazy {
    let own = shape.clone();
    let op = Op::new((Kind::Closed, Threads::Own), vectors.into(), move |inputs, _| {
        let vectors: [_; N] = core::array::from_fn(|at| inputs.value(at).in_rows());
        Value::filled(&own, &in_rows(own.num_dims()), |out| {
            let vectors = vectors.each_ref().map(|vector| &vector.values()[..out.len()]);
            for (channel, out) in out.iter_mut().enumerate() {
                *out = make(vectors.map(|vector| vector[channel]));
            }
        })
    });
    op.soon(Some(DType::F32)).with_shape(shape.clone())
}
