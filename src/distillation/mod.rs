//! Tunes a quantized module toward the outputs of its float one.

mod adam;
mod refit;

use burn::module::Module;

use crate::nn::walk::Weights;
use crate::nn::{clone_apart, with_frozen_matrices, with_trained_scales};
use crate::{Error, Prediction, QuantizeModule, Result};
use adam::{Adam, Setter};
pub use refit::Refit;

/// One sample in so many is held out.
const HELD_OUT: usize = 8;
const MOST_HELD_OUT: usize = 32;
/// How often the held-out samples are measured after the start.
const CHECKS: usize = 4;
/// The share of the steps over which the learning rate rises. It then falls to zero.
const WARM_UP: f32 = 0.05;

/// How to tune a quantized module toward its float one, with sample inputs and no labels.
///
/// ```
/// use burn::prelude::*;
/// use burn::tensor::Distribution;
/// use burn_quant::{Distillation, Error, Format, Prediction, QuantizeModule};
///
/// let device = burn_quant::device();
/// let float = nn::LinearConfig::new(64, 10).init(&device);
/// let mut model = float.clone();
/// model.quantize(Format::TRELLIS2)?;
/// let samples: Vec<_> = (0..32).map(|_| Tensor::<2>::random([16, 64], Distribution::Default, &device)).collect();
/// let run = |model: &nn::Linear, x: &Tensor<2>| Ok::<_, Error>(Prediction::logits(model.forward(x.clone())));
/// let result = Distillation::new().tune(&mut model, &samples, |x| run(&float, x), run)?;
/// assert!(result.loss_after <= result.loss_before);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Distillation {
    /// The passes over the samples. The default is 1.
    pub epochs: usize,
    /// The most that a step changes a value, as a share of its size. The default is 0.003.
    pub learning_rate: f64,
    /// The samples whose gradients make one step. The default is 1.
    pub samples_per_step: usize,
    /// For the order of the samples, and which are held out.
    pub seed: u64,
}

/// What a [`Distillation`] reached. A loss is the mean over the held-out predictions of their [measure](Prediction).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Distilled {
    /// The loss of the module as it was given.
    pub loss_before: f64,
    /// The loss of the module as it is now, which is never higher.
    pub loss_after: f64,
}

impl Default for Distillation {
    fn default() -> Self {
        Self { epochs: 1, learning_rate: 3e-3, samples_per_step: 1, seed: 0 }
    }
}

impl Distillation {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Tunes the module so that `run` comes closer to what `expected` gives for each sample.
    ///
    /// `expected` may run the float model, or look up outputs that you kept. `run` gets a copy of the module, and
    /// must run that copy. An eighth of the samples are held out, up to 32, and the module gets the best state on those.
    ///
    /// A packed module has its scales, norms and biases tuned, and stays packed. After
    /// [`quantize_trainable`](QuantizeModule::quantize_trainable), all that is not frozen is tuned, and it stays trainable.
    ///
    /// # Errors
    ///
    /// If a closure fails, there are fewer than two samples, no layer is quantized, the two outputs differ in
    /// shape, or a loss is not finite. The module is then unchanged.
    pub fn tune<M: Module, S, E: From<Error>>(
        &self,
        module: &mut M,
        samples: &[S],
        mut expected: impl FnMut(&S) -> Result<Prediction, E>,
        mut run: impl FnMut(&M, &S) -> Result<Prediction, E>,
    ) -> Result<Distilled, E> {
        self.check(module, samples.len())?;
        let is_light = module.weights().iter().all(|(_, weight)| weight.tuning.is_none());
        let start = if is_light {
            with_trained_scales(&clone_apart(module))?.0
        } else {
            clone_apart(module)
        };
        let student = if is_light { with_frozen_matrices(&start.valid()) } else { start.valid() };
        let strategy = crate::nn::checkpointing_of(module);
        let mut adam = Adam::default();
        let mut student = adam.track(student, strategy.unwrap_or_default());

        let (mut rng, mut order) = (fastrand::Rng::with_seed(self.seed), Vec::from_iter(samples));
        rng.shuffle(&mut order);
        let (held_out, others) =
            order.split_at_mut(samples.len().div_ceil(HELD_OUT).min(MOST_HELD_OUT));
        let mut distance = |model: &M, sample: &S| {
            let expected = expected(sample)?;
            Ok::<_, E>(run(model, sample)?.distance(expected)?)
        };
        let loss_before = mean_loss(&student, held_out, &mut distance)?;
        let (mut loss_after, mut best) = (loss_before, None);
        let (mut done, total) =
            (0, self.epochs.saturating_mul(others.len().div_ceil(self.samples_per_step)));
        for _ in 0..self.epochs {
            rng.shuffle(others);
            for step in others.chunks(self.samples_per_step) {
                for sample in step {
                    let slope = distance(&student, sample)?.slope;
                    slope.into_iter().for_each(|slope| adam.add(&student, slope.backward()));
                }
                let share = (done as f32 + 0.5) / total as f32;
                student = adam.step(
                    student,
                    self.learning_rate as f32 * (share / WARM_UP).min(1.0 - share),
                )?;
                done += 1;
                if done % total.div_ceil(CHECKS) == 0 || done == total {
                    // Its codes are made here once, for the measurement and for keeping.
                    student = crate::nn::with_codes_made(&student)?;
                    let loss = mean_loss(&student, held_out, &mut distance)?;
                    if loss < loss_after {
                        (loss_after, best) = (loss, Some((adam.values.clone(), student.weights())));
                    }
                }
            }
        }
        if let Some((values, weights)) = best {
            let mut tuned = start.map(&mut Setter(&values));
            if is_light {
                tuned.finish_training()?;
            } else {
                crate::nn::share_codes(&mut tuned, weights);
            }
            *module = tuned;
        }
        Ok(Distilled { loss_before, loss_after })
    }

    fn check(&self, module: &impl Module, samples: usize) -> Result<()> {
        let is_quantized = module
            .weights()
            .iter()
            .any(|(_, weight)| weight.packed().is_some() || weight.tuning.is_some());
        let problem = if !is_quantized {
            "a module with a quantized layer"
        } else if samples < 2 {
            "two samples or more, since it holds some out"
        } else if self.samples_per_step == 0 || !(0.0..1.0).contains(&self.learning_rate) {
            "a sample or more for each step, and a learning rate between 0 and 1"
        } else {
            return Ok(());
        };
        Err(Error::InvalidData(format!("a distillation needs {problem}")))
    }
}

fn mean_loss<M: Module, S, E>(
    student: &M,
    samples: &[&S],
    distance: &mut impl FnMut(&M, &S) -> Result<crate::calibration::Distance, E>,
) -> Result<f64, E> {
    let (model, mut sum, mut rows) = (student.valid(), 0.0, 0);
    for sample in samples {
        let own = distance(&model, sample)?;
        (sum, rows) = (sum + own.sum, rows + own.rows);
    }
    Ok(sum / rows.max(1) as f64)
}
