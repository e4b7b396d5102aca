//! What a model does for one token of each sequence.

use burn::tensor::Tensor;

use super::{KvCache, Rotation};

pub type Step<'a, const D: usize, E> =
    dyn Fn(Tensor<D>, &[Rotation], &mut [KvCache]) -> Result<Tensor<D>, E> + 'a;
