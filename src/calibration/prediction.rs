//! A model's output, and the random gradient that measures what a layer does to it.

use burn::tensor::{Tensor, TensorData};
use fastrand::Rng;

use super::record::floats;
use crate::tensor::with_dims;
use crate::{Error, Result};

/// A model's output for one batch, with the measure by which a change to it counts.
#[derive(Clone, Debug)]
pub struct Prediction {
    rows: Tensor<2>,
    are_logits: bool,
}

impl Prediction {
    /// Scores along the last axis, before their softmax. A change counts as its KL divergence.
    pub fn logits<const D: usize>(logits: Tensor<D>) -> Self {
        Self { are_logits: true, ..Self::values(logits) }
    }

    /// Any other output, such as an embedding. A change counts as its squared error.
    pub fn values<const D: usize>(values: Tensor<D>) -> Self {
        let dims = values.dims();
        let dims = [dims[..D - 1].iter().product(), dims[D - 1]];
        Self { rows: with_dims(values, dims), are_logits: false }
    }

    /// A sum whose gradient is random, with the measure's Hessian as its covariance. There is none
    /// for an output that is empty or depends on no layer.
    pub(super) fn random_sum(self, rng: &mut Rng) -> Result<Option<Tensor<1>>> {
        let (dims, device, dtype) = (self.rows.dims(), self.rows.device(), self.rows.dtype());
        if dims.contains(&0) || !self.rows.is_tracked() {
            return Ok(None);
        }
        let mut gradient = floats(self.rows.clone());
        for row in gradient.chunks_exact_mut(dims[1]) {
            // Minus infinity is how models rule out a choice.
            let is_sound = |x: &f32| x.is_finite() || self.are_logits && *x == f32::NEG_INFINITY;
            if !row.iter().all(is_sound) {
                return Err(Error::Statistics("the model's output is not finite".to_owned()));
            }
            let signs = std::iter::repeat_with(|| if rng.bool() { 1.0 } else { -1.0 });
            match self.are_logits {
                true => softmax_noise(row, signs),
                false => row.iter_mut().zip(signs).for_each(|(value, sign)| *value = sign),
            }
        }
        let gradient = Tensor::from_data(TensorData::new(gradient, dims), (&device, dtype));
        Ok(Some((self.rows * gradient).sum()))
    }
}

/// Turns logits into `√p s - p (√p · s)` for random signs `s`, whose covariance is `diag(p) - ppᵀ`.
/// The gradient for a sampled label has the same, and far more noise.
fn softmax_noise(logits: &mut [f32], signs: impl Iterator<Item = f32>) {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    let (mut total, mut signed) = (f32::MIN_POSITIVE, 0.0);
    for (logit, sign) in logits.iter_mut().zip(signs) {
        *logit = sign * (0.5 * (*logit - most)).exp();
        (total, signed) = (total + *logit * *logit, signed + *logit);
    }
    let unit = total.sqrt().recip();
    for value in logits {
        let root = *value * unit;
        *value = root - root * root * signed * unit;
    }
}
