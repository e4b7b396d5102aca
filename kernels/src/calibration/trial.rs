//! Estimates what each format would cost a layer, for a budget.

use core::ops::Range;

use crate::cpu::threads::map_jobs;
use crate::format::{LANES, Layout, Trellis, TrellisLayout};

use super::Guide;
use super::errors::share;
use super::feedback::round;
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
    /// likely to be among them the more its error costs, and has so many `taps` for each channel.
    pub fn trial(
        &self,
        formats: &[Format],
        [outputs, taps]: [usize; 2],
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
        let part = |rows: Range<usize>| Ok(values[rows.start * cols..rows.end * cols].to_vec());
        // Formats with blocks of one length share their factors, and so do those with a rotation.
        let mut turns = Vec::from_iter(formats.iter().copied().zip(&mut errors));
        let kind = |format: Format| (format.is_rotated(), format.row_block());
        let graded = |format: Format| {
            if let Format::Trellis(format) = format {
                format.is_graded().then_some(format)
            } else {
                None
            }
        };
        turns.retain(|&(format, _)| graded(format).is_none());
        turns.sort_by_key(|&(format, _)| kind(format));
        for alike in turns.chunk_by_mut(|a, b| kind(a.0) == kind(b.0)) {
            let layout = |format: Format| {
                format.check_values(&values, 0, &[TRIAL_ROWS, cols])?;
                Layout::new(format, &[TRIAL_ROWS, cols])
            };
            let tried = if let Layout::Rotated(first) = layout(alike[0].0)? {
                let chain = self.chain(&self.trellis_encoder((&first, taps), &part)?)?;
                map_jobs(alike, |_, (format, error)| {
                    let Layout::Rotated(layout) = layout(*format)? else {
                        unreachable!("they are alike")
                    };
                    let encoder = self.trellis_encoder((&layout, taps), &part)?;
                    let rounded = round(
                        &|rows, tile| (encoder.round_tile(rows, tile, &chain), 0.0),
                        &rows,
                        &values,
                        None,
                    );
                    **error = share(self.damped_cost(&rounded.errors), size);
                    Ok(())
                })
            } else {
                let feedback = self.feedback(alike[0].0, true)?;
                map_jobs(alike, |_, (format, error)| {
                    let layout = layout(*format)?;
                    let rounder = self.rounder(&layout, &part, false)?;
                    let rounded = round(
                        &|rows, tile| feedback.round_tile(&*rounder, rows, tile),
                        &rows,
                        &values,
                        None,
                    );
                    **error = share(rounded.cost, size);
                    Ok(())
                })
            };
            tried.into_iter().collect::<Result<()>>()?;
        }
        // A graded format is each of its grades, on rows that have some share of the cost.
        for (index, format) in
            formats.iter().enumerate().filter_map(|(index, &format)| Some((index, graded(format)?)))
        {
            let error = |(tiles, own): (Range<usize>, Trellis)| {
                let costs = costs.iter().take(tiles.end * LANES).skip(tiles.start * LANES);
                let at = formats
                    .iter()
                    .position(|&format| format == own.into())
                    .expect("its grades are tried too");
                errors[at] * costs.copied().map(f64::from).sum::<f64>() / total
            };
            errors[index] = TrellisLayout::new(format, &[outputs, cols]).grades().map(error).sum();
        }
        // `G` and `H` each hold the sizes of both, which their trace takes out again.
        let effect = self.outputs.as_ref().map(|side| {
            let units = f64::from(side.unit) * f64::from(self.inputs.unit);
            total * size / TRIAL_ROWS as f64 * units / self.statistics.inputs.trace()
        });
        Ok(Trial { errors, effect })
    }

    /// As [`Rounded::cost`](super::feedback::Rounded::cost), from the errors alone.
    fn damped_cost(&self, errors: &[f32]) -> f64 {
        let added = self.inputs.damped.iter().zip(&self.inputs.diagonal).cycle();
        let costs = errors
            .iter()
            .zip(added)
            .map(|(&error, (damped, own))| f64::from(error).powi(2) * f64::from(damped - own));
        self.measure(errors, None) + costs.sum::<f64>()
    }
}
