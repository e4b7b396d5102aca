//! Measures what quantization does to a model's output.

use core::fmt;

use burn::module::Module;
use burn::tensor::{Tensor, TensorData};
use burn_quant_kernels::calibration::ErrorSum;

use crate::nn::walk::Weights;
use crate::{Error, Format, Result};

/// How far a quantized model's output is from its float one's. It prints as a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The squared error of the output, as a share of the float output's square.
    pub error: f64,
    /// The packed layers, the most harmful first.
    pub layers: Vec<LayerComparison>,
}

/// What one layer adds to a [`Comparison`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerComparison {
    /// The layer's path, such as `blocks.0.up`.
    pub path: String,
    /// The format that it is packed in.
    pub format: Format,
    /// The error of the model's output when this layer alone is packed.
    pub error: f64,
}

type Run<'a, M> = dyn FnMut(&M) -> Vec<TensorData> + 'a;

/// Sample inputs, with the float model's outputs for them.
pub(super) struct Judge<'a, M> {
    float: M,
    run: Box<Run<'a, M>>,
    expected: Vec<Vec<f32>>,
}

fn floats(output: TensorData) -> Vec<f32> {
    output.iter().collect()
}

impl<'a, M: Module> Judge<'a, M> {
    pub fn new<B: Clone + 'a, const D: usize>(
        float: &M,
        batches: impl IntoIterator<Item = B>,
        mut run: impl FnMut(&M, B) -> Tensor<D> + 'a,
    ) -> Result<Self> {
        let (float, batches) = (float.valid(), Vec::from_iter(batches));
        let mut run = move |model: &M| {
            Vec::from_iter(batches.iter().map(|batch| run(model, batch.clone()).into_data()))
        };
        let expected = Vec::from_iter(run(&float).into_iter().map(floats));
        let all = || expected.iter().flatten();
        if !all().all(|value| value.is_finite()) || all().all(|&value| value == 0.0) {
            return Err(Error::InvalidData(
                "the float model's output on the samples is empty, zero or not finite".to_owned(),
            ));
        }
        Ok(Self { float, run: Box::new(run), expected })
    }

    /// It is infinite for an output that is not finite, or has another size.
    pub fn error(&mut self, model: &M) -> f64 {
        let mut sum = ErrorSum::default();
        for (output, expected) in
            (self.run)(&model.valid()).into_iter().map(floats).zip(&self.expected)
        {
            if output.len() != expected.len() || !output.iter().all(|value| value.is_finite()) {
                return f64::INFINITY;
            }
            sum.add(expected, &output);
        }
        sum.relative()
    }

    pub fn compare(&mut self, quantized: &M) -> Result<Comparison> {
        let (floats, others, mut layers) =
            (self.float.weights(), quantized.valid().weights(), Vec::new());
        if !floats.iter().map(|(path, _)| path).eq(others.iter().map(|(path, _)| path)) {
            return Err(Error::InvalidData("the two models have different layers".to_owned()));
        }
        for (index, (path, other)) in others.into_iter().enumerate() {
            let Some((packed, format)) = other.packed().zip(other.format()) else { continue };
            let mut weights = Vec::from_iter(floats.iter().map(|(_, weight)| weight.clone()));
            let (own, mut model) = (&mut weights[index], self.float.clone());
            own.set_role(other.role);
            if own.dims() != other.dims() || own.device() != other.device() {
                return Err(Error::InvalidData(
                    "it has another shape or device in the float model".to_owned(),
                )
                .in_layer(&path));
            }
            own.set_packed(packed.clone());
            own.compute = other.compute;
            model.set_weights(&mut weights.into_iter());
            layers.push(LayerComparison { path, format, error: self.error(&model) });
        }
        layers.sort_by(|a, b| b.error.total_cmp(&a.error));
        Ok(Comparison { error: self.error(quantized), layers })
    }
}

/// Runs a model and its quantized copy on sample inputs, and finds the layers that cause the difference.
///
/// Both run without autodiff, so dropout is off. The samples run once more for each packed layer, so a few are best.
///
/// ```
/// use burn::prelude::*;
/// use burn::tensor::Distribution;
/// use burn_quant::{Format, Policy};
///
/// let device = burn_quant::device();
/// let float = [64, 10].map(|outputs| nn::LinearConfig::new(64, outputs).init(&device));
/// let mut packed = float.clone();
/// Policy::new(Format::Q8_0).with_rule("^0$", Format::Q4_0).apply(&mut packed)?;
/// let samples = [Tensor::<2>::random([16, 64], Distribution::Default, &device)];
/// let found = burn_quant::compare(&float, &packed, samples, |model, batch| {
///     model[1].forward(model[0].forward(batch).tanh())
/// })?;
/// assert_eq!(found.layers[0].path, "0");
/// println!("{found}");
/// # Ok::<(), burn_quant::Error>(())
/// ```
///
/// # Errors
///
/// If the two have different layers or devices, or the float output is empty, zero or not finite.
pub fn compare<M: Module, B: Clone, const D: usize>(
    float: &M,
    quantized: &M,
    batches: impl IntoIterator<Item = B>,
    run: impl FnMut(&M, B) -> Tensor<D>,
) -> Result<Comparison> {
    Judge::new(float, batches, run)?.compare(quantized)
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.layers.iter().map(|layer| layer.path.chars().count()).fold(5, usize::max);
        writeln!(f, "{:width$}  {:10}  error alone", "layer", "format")?;
        for LayerComparison { path, format, error } in &self.layers {
            writeln!(f, "{path:width$}  {format:10}  {error:.2e}")?;
        }
        write!(f, "The output's error is {:.2e}.", self.error)
    }
}
