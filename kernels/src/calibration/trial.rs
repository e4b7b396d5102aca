//! Estimates what each format would cost a layer, for a budget.

use core::ops::Range;

use crate::cpu::threads::map_jobs;
use crate::format::Layout;

use super::Guide;
use super::errors::share;
use crate::{Format, Result};

/// The rows on which a budget tries a format.
const TRIAL_ROWS: usize = 32;

/// What a layer would lose in some formats.
pub struct Trial {
    /// The relative squared error of its outputs in each.
    pub errors: Vec<f64>,
    /// What an error of one does to the model's output, if a gradient has measured that.
    pub effect: Option<f64>,
}

impl Trial {
    /// That of a stack of `experts`, from those of some of them.
    pub fn of_experts(mut some: Vec<Self>, experts: usize) -> Self {
        if experts == 1 {
            return some.remove(0);
        }
        let effect: Option<f64> = some.iter().map(|one| one.effect).sum();
        let weight = |one: &Self| match effect.zip(one.effect) {
            Some((all, own)) if all > 0.0 => own / all,
            _ => 1.0 / some.len() as f64,
        };
        let error = |format: usize| some.iter().map(|one| weight(one) * one.errors[format]).sum();
        Self {
            errors: (0..some[0].errors.len()).map(error).collect(),
            effect: effect.map(|effect| effect * experts as f64 / some.len() as f64),
        }
    }
}

impl Guide<'_> {
    /// Tries formats on a few of a layer's `outputs` rows, which `sample` gives. A row is the more
    /// likely to be among them the more its error costs.
    pub fn trial(
        &self,
        formats: &[Format],
        outputs: usize,
        sample: &dyn Fn(&[usize]) -> Result<Vec<f32>>,
    ) -> Result<Trial> {
        let mut costs = vec![1.0; outputs];
        if let Some(side) = &self.outputs {
            costs.copy_from_slice(&side.damped);
            for square in 0..side.squares.len() {
                side.factor(square, 1)?.place_costs(&mut costs);
            }
        }
        let mut total = 0.0;
        let ends: Vec<_> = costs
            .iter()
            .map(|&cost| {
                total += f64::from(cost);
                total
            })
            .collect();
        let pick = |turn: usize| {
            ends.partition_point(|&end| end < total * (turn as f64 + 0.5) / TRIAL_ROWS as f64)
        };
        let picked: Vec<_> = (0..TRIAL_ROWS).map(pick).collect();
        let (values, cols) = (sample(&picked)?, self.inputs.diagonal.len());
        let (size, rows) = (self.measure(&values, None), Vec::from_iter(0..TRIAL_ROWS));

        let mut errors = vec![0.0; formats.len()];
        // Formats with blocks of one length share their factors.
        let mut turns = Vec::from_iter(formats.iter().copied().zip(&mut errors));
        turns.sort_by_key(|(format, _)| format.row_block());
        for alike in turns.chunk_by_mut(|a, b| a.0.row_block() == b.0.row_block()) {
            let feedback = self.feedback(alike[0].0, true)?;
            alike
                .iter()
                .try_for_each(|(format, _)| format.check_values(&values, 0, &[TRIAL_ROWS, cols]))?;
            let tried = map_jobs(alike, |_, (format, error)| {
                let layout = Layout::new(*format, &[TRIAL_ROWS, cols])?;
                let part =
                    |rows: Range<usize>| Ok(values[rows.start * cols..rows.end * cols].to_vec());
                let rounded =
                    feedback.round(&*self.rounder(&layout, &part, false)?, &rows, &values, None);
                **error = share(rounded.cost, size);
                Ok(())
            });
            tried.into_iter().collect::<Result<()>>()?;
        }
        // `G` and `H` each hold the sizes of both, which their trace takes out again.
        let effect = self.outputs.as_ref().map(|side| {
            let units = f64::from(side.unit) * f64::from(self.inputs.unit);
            total * size / TRIAL_ROWS as f64 * units / self.statistics.inputs.trace()
        });
        Ok(Trial { errors, effect })
    }
}
