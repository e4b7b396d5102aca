//! A model's output, and the random gradient that measures what a layer does to it.

use burn::tensor::{Tensor, TensorData};
use fastrand::Rng;
use rayon::prelude::*;

use crate::tensor::floats;
use crate::tensor::with_dims;
use crate::{Error, Result};

/// A model's output for one batch, with the measure by which a change to it counts.
#[derive(Clone, Debug)]
pub struct Prediction {
    rows: Tensor<2>,
    are_logits: bool,
}

/// The sum of a measure over some rows.
pub(crate) struct Distance {
    pub sum: f64,
    pub rows: usize,
    /// A number with the sum's gradient, if the output has one.
    pub slope: Option<Tensor<1>>,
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

    /// How far it is from the `expected` one, by its own measure.
    pub(crate) fn distance(self, expected: Self) -> Result<Distance> {
        let (dims, device, dtype) = (self.rows.dims(), self.rows.device(), self.rows.dtype());
        if (dims, self.are_logits) != (expected.rows.dims(), expected.are_logits) {
            let problem = format!(
                "the output is {dims:?}, and the expected one is {:?} or of another kind",
                expected.rows.dims()
            );
            return Err(Error::InvalidData(problem));
        }
        let (mut own, mut expected) = (floats(self.rows.clone()), floats(expected.rows));
        let rows = own
            .par_chunks_exact_mut(dims[1].max(1))
            .zip(expected.par_chunks_exact_mut(dims[1].max(1)));
        let measure = if self.are_logits { divergence } else { squared_error };
        let sum: f64 =
            rows.map(|(own, expected)| measure(own, expected)).collect::<Vec<_>>().iter().sum();
        if !sum.is_finite() {
            return Err(Error::InvalidData("the loss is not finite".to_owned()));
        }
        let slope = (!dims.contains(&0) && self.rows.is_tracked()).then(|| {
            (self.rows * Tensor::from_data(TensorData::new(own, dims), (&device, dtype))).sum()
        });
        Ok(Distance { sum, rows: dims[0], slope })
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

/// Gives the squared error, and leaves its gradient in `own`.
fn squared_error(own: &mut [f32], expected: &mut [f32]) -> f64 {
    own.iter_mut().zip(expected).for_each(|(own, expected)| *own = 2.0 * (*own - *expected));
    own.iter().map(|&twice| f64::from(twice).powi(2) / 4.0).sum()
}

/// The same for the KL divergence, from logits.
fn divergence(own: &mut [f32], expected: &mut [f32]) -> f64 {
    for logits in [&mut *own, &mut *expected] {
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        let total =
            logits.iter().map(|logit| f64::from((logit - most).exp())).sum::<f64>().ln() as f32;
        logits.iter_mut().for_each(|logit| *logit = *logit - most - total);
    }
    let term = |(own, expected): (&mut f32, &mut f32)| {
        let share = expected.exp();
        // Minus infinity is how models rule out a choice.
        let term = if share == 0.0 { 0.0 } else { share * (*expected - *own) };
        *own = own.exp() - share;
        f64::from(term)
    };
    own.iter_mut().zip(expected).map(term).sum()
}
