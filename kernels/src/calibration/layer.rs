//! What a calibration has learned of one layer.

use core::fmt;

use super::{HeldOut, Moments};
use crate::format::block::MAX_BLOCK;
use crate::{Error, Result};

pub struct LayerStatistics {
    /// The number of input vectors.
    pub count: u64,
    /// The sum of each input's squares over them.
    pub squares: Vec<f32>,
    /// `H`. With gradients, a vector counts the more the larger the gradient at its outputs.
    pub inputs: Moments,
    /// `G`. Its trace is that of `H`.
    pub outputs: Option<Moments>,
    /// They count in the diagonal of `H`, and not in its products.
    pub held_out: HeldOut,
    /// The start of the weight's first row, which tells one model from another of its shape.
    pub fingerprint: Vec<f32>,
}

pub fn of_another_model(why: &str) -> Error {
    Error::Statistics(format!("the statistics are of another model: {why}"))
}

impl LayerStatistics {
    /// From an importance matrix.
    pub fn of_squares(squares: Vec<f32>, count: u64) -> Self {
        let inputs = Moments::of_diagonal(squares.clone());
        Self {
            count,
            squares,
            inputs,
            outputs: None,
            held_out: HeldOut::default(),
            fingerprint: Vec::new(),
        }
    }

    /// One that has not is kept, so that a stack of experts has no gaps.
    pub fn has_run(&self) -> bool {
        self.count > 0 || self.outputs.is_some()
    }

    /// Whether its parts are of one layer, and no block of any format crosses a square.
    pub fn is_consistent(&self) -> bool {
        let (len, span) = (self.inputs.len(), self.inputs.span);
        self.squares.len() == len && ([1, len].contains(&span) || span.is_multiple_of(MAX_BLOCK))
    }

    /// No product is larger than the larger of its two squares, so these stand for all.
    pub fn check_finite(&self) -> Result<()> {
        let is_sound = |sums: &[f32]| sums.iter().all(|sum| (0.0..=f32::MAX).contains(sum));
        let what = match &self.outputs {
            _ if !is_sound(&self.squares) => "inputs",
            Some(outputs) if !is_sound(&outputs.diagonal) => "gradients",
            _ if !is_sound(&self.inputs.diagonal) => "gradients",
            _ => return Ok(()),
        };
        Err(Error::Statistics(format!("its {what} hold a NaN, or values too large to square")))
    }

    /// Refuses a weight with other outputs or inputs.
    pub fn check_dims(&self, [outputs, inputs]: [usize; 2]) -> Result<()> {
        let own = [self.outputs.as_ref().map_or(outputs.max(1), Moments::len), self.inputs.len()];
        if own == [outputs, inputs] {
            return Ok(());
        }
        Err(of_another_model(&format!(
            "their weight is {own:?}, and this one [{outputs}, {inputs}]"
        )))
    }

    /// Refuses a weight that is not the one that was watched, however coarsely that was packed.
    pub fn check_first_row(&self, row: &[f32]) -> Result<()> {
        let dot = |a: &[f32], b: &[f32]| {
            a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
        };
        let (known, row) = (&self.fingerprint[..], &row[..row.len().min(self.fingerprint.len())]);
        // Scales in f16 lose such values, so packing may have left nothing of them.
        if known.iter().chain(row).all(|value| value.abs() < 1e-4) {
            return Ok(());
        }
        match dot(known, row) < 0.7 * (dot(known, known) * dot(row, row)).sqrt() {
            true => Err(of_another_model("its weight has other values")),
            false => Ok(()),
        }
    }
}

impl fmt::Debug for LayerStatistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LayerStatistics").field("count", &self.count).finish_non_exhaustive()
    }
}
