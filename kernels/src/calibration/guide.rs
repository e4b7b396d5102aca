//! Encodes a layer under its statistics.

use core::ops::Range;

use crate::cpu::threads::map_jobs;
use crate::cpu::{self, AnyIsa, Floats, Rounder, Subject, cut};
use crate::format::{Family, Layout};
use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};

use super::errors::{Errors, share};
use super::factor::Side;
use super::feedback::{Feedback, RoundTile, Rounded, round};
use super::{LayerStatistics, Moments, Regression};
use crate::{Format, Result};

/// The rows that a thread takes at a time, where rows do not make up for each other.
const GROUP: usize = 64;

/// How far moments are distrusted, as [`Side::new`] takes it. The inputs to come are not those that were seen.
#[derive(Clone, Copy)]
struct Damping {
    own: f32,
    /// What `own` gains if there are no more samples than values.
    by_chance: f32,
    floor: f32,
}

// Chosen on SmolLM2-135M and technical prose.
const INPUTS: Damping = Damping { own: 0.03, by_chance: 0.5, floor: 0.02 };
const OUTPUTS: Damping = Damping { own: 0.1, by_chance: 3.0, floor: 0.05 };

/// The plain inputs that one of a calibration's counts for.
const WEIGHED_WORTH: u64 = 3;

pub struct Guide<'a> {
    pub(super) statistics: &'a LayerStatistics,
    pub(super) inputs: Side,
    pub(super) outputs: Option<Side>,
    held_out: Vec<f32>,
    /// Whether the weight must be the one that was watched. A regression has changed it.
    checks_weight: bool,
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

impl<'a> Guide<'a> {
    /// Floats lose too little for statistics to matter, and so do eight bits with inputs that are evened out.
    pub fn helps(format: Format) -> bool {
        format.can_encode() && format.row_block() != Some(1) && format != Format::Rotated8
    }

    pub fn new(statistics: &'a LayerStatistics) -> Result<Self> {
        Self::with_inputs(statistics, &statistics.inputs, statistics.count)
    }

    /// With the inputs that a regression has seen too. Those are more, but no gradient has weighed them.
    pub fn with_regression(statistics: &'a LayerStatistics, seen: &Regression) -> Result<Self> {
        let share = seen.count as f32 / (seen.count + WEIGHED_WORTH * statistics.count) as f32;
        // As many samples of one weight would be as noisy.
        let noise = |share: f32, count: u64| share * share / count.max(1) as f32;
        let count = (noise(share, seen.count) + noise(1.0 - share, statistics.count)).recip();
        let guide = match (seen.inputs.trace() * statistics.inputs.trace()).is_normal() {
            true => Self::with_inputs(
                statistics,
                &seen.inputs.blended(share, &statistics.inputs)?,
                count as u64,
            ),
            false => Self::new(statistics),
        };
        Ok(Self { checks_weight: false, ..guide? })
    }

    fn with_inputs(statistics: &'a LayerStatistics, inputs: &Moments, count: u64) -> Result<Self> {
        // The fewer the samples, the more of a correlation is chance. Lookups are not counted.
        let side = |moments: &Moments, count: u64, damping: Damping| {
            let chance = match count {
                0 => 0.1,
                count => (moments.span as f32 / count as f32).min(1.0),
            };
            // With few samples some always weigh more than others, which leaves fewer still.
            let noise = match count {
                0 => 0.0,
                count => (1.0 + (moments.len() as f32 / count as f32).min(1.0)) / count as f32,
            };
            Side::new(moments, damping.own + damping.by_chance * chance, damping.floor, noise)
        };
        let outputs =
            statistics.outputs.as_ref().map(|outputs| side(outputs, statistics.count, OUTPUTS));
        let outputs = outputs.transpose()?;
        let held_out = statistics.held_out.read(statistics.inputs.len())?;
        Ok(Self {
            statistics,
            inputs: side(inputs, count, INPUTS)?,
            outputs,
            held_out,
            checks_weight: true,
        })
    }

    pub(super) fn feedback(&self, format: Format, is_on: bool) -> Result<Feedback> {
        // The other families have all their scales before the first column is rounded.
        let block =
            if let Family::Block(format) = format.family() { format.spec().block } else { 1 };
        let mut costs = self.inputs.damped.clone();
        let squares = 0..if is_on { self.inputs.squares.len() } else { 0 };
        let factors: Vec<_> =
            squares.map(|square| self.inputs.factor(square, block)).collect::<Result<_>>()?;
        factors.iter().for_each(|factor| factor.place_costs(&mut costs));
        Ok(Feedback { block, costs, factors })
    }

    /// `tr(G Δ H Δᵀ)` for the rows of one group. With no `rows`, `G` is left out.
    pub(super) fn measure(&self, values: &[f32], rows: Option<Range<usize>>) -> f64 {
        let cols = self.inputs.diagonal.len();
        let (len, mut right) = (values.len() / cols, values.to_vec());
        let matrix = MatRef::from_column_major_slice(values, cols, len);
        let mut product = MatMut::from_column_major_slice_mut(&mut right, cols, len);
        for (part, square) in cut(0..cols, self.inputs.span).zip(&self.inputs.squares) {
            let out = product.as_mut().get_mut(part.clone(), ..);
            matmul(out, Accum::Replace, square, matrix.get(part, ..), 1.0, Par::Seq);
        }
        if self.inputs.squares.is_empty() {
            let squares = self.inputs.diagonal.iter().cycle();
            right.iter_mut().zip(squares).for_each(|(value, square)| *value *= square);
        }
        self.weigh_rows(values, &right, cols, rows)
    }

    /// The same with the vectors that were held out in place of `H`, if there are any.
    fn measure_unseen(&self, values: &[f32], rows: Range<usize>) -> Option<f64> {
        let cols = self.inputs.diagonal.len();
        let count = Some(self.held_out.len() / cols).filter(|&count| count > 0)?;
        let mut outputs = vec![0.0; count * rows.len()];
        let out = MatMut::from_column_major_slice_mut(&mut outputs, count, rows.len());
        let vectors = MatRef::from_row_major_slice(&self.held_out, count, cols);
        let matrix = MatRef::from_column_major_slice(values, cols, rows.len());
        matmul(out, Accum::Replace, vectors, matrix, self.inputs.unit.sqrt().recip(), Par::Seq);
        Some(self.weigh_rows(&outputs, &outputs, count, Some(rows)))
    }

    /// `tr(G left rightᵀ)`, for rows of `cols` values.
    fn weigh_rows(
        &self,
        left: &[f32],
        right: &[f32],
        cols: usize,
        rows: Option<Range<usize>>,
    ) -> f64 {
        let Some((outputs, rows)) = self.outputs.as_ref().zip(rows) else {
            return dot(left, right);
        };
        let Some(square) = outputs.squares.get(rows.start / outputs.span) else {
            let each = left.chunks(cols).zip(right.chunks(cols)).zip(&outputs.diagonal[rows]);
            return each.map(|((left, right), &square)| f64::from(square) * dot(left, right)).sum();
        };
        let mut mixed = vec![0.0; left.len()];
        let out = MatMut::from_column_major_slice_mut(&mut mixed, cols, rows.len());
        let matrix = MatRef::from_column_major_slice(left, cols, rows.len());
        matmul(out, Accum::Replace, matrix, square, 1.0, Par::Seq);
        dot(&mixed, right)
    }

    pub(super) fn rounder<'b>(
        &self,
        layout: &'b Layout,
        values: Floats<'_>,
        turned: bool,
    ) -> Result<Box<dyn Rounder + 'b>> {
        cpu::rounder(
            AnyIsa::selected(),
            layout,
            Subject { values, importance: &self.inputs.damped, turned },
        )
    }

    /// Encodes a weight whose `values` have a row for each output, into a buffer of zeros. If it is
    /// `turned`, the layout has a row for each input. A row has so many `taps` for each channel.
    pub fn encode(
        &self,
        (layout, turned, taps): (&Layout, bool, usize),
        values: Floats<'_>,
        buffer: &mut [u8],
    ) -> Result<Errors> {
        let (format, [first, second]) = (layout.format(), layout.matrix());
        let dims @ [rows, cols] = if turned { [second, first] } else { [first, second] };
        let values = |rows: Range<usize>| {
            let values = values(rows.clone())?;
            format.check_values(&values, rows.start * cols, &dims).map(|()| values)
        };
        if let Layout::Rotated(layout) = layout {
            let encoder = self.trellis_encoder((layout, taps), &values)?;
            let (bytes, errors) = self.trellis_rows(&encoder, rows, &values)?;
            encoder.fill(&bytes, buffer);
            return Ok(errors);
        }
        let rounder = self.rounder(layout, &values, turned)?;
        let (plain, fed) = (self.feedback(format, false)?, self.feedback(format, true)?);
        let (bytes, errors) = self.rows(
            rows,
            &values,
            [&|rows, tile| plain.round_tile(&*rounder, rows, tile), &|rows, tile| {
                fed.round_tile(&*rounder, rows, tile)
            }],
        )?;
        rounder.fill(bytes, buffer);
        Ok(errors)
    }

    /// The bytes of all rows, rounded without feedback between inputs or with it, whichever is better.
    pub(super) fn rows(
        &self,
        rows: usize,
        values: Floats<'_>,
        [plain, fed]: [RoundTile<'_>; 2],
    ) -> Result<(Vec<u8>, Errors)> {
        if self.checks_weight {
            self.statistics.check_first_row(&values(0..1)?)?;
        }
        let outputs = self.outputs.as_ref().filter(|outputs| !outputs.squares.is_empty());
        let encode = |_, rows: Range<usize>| {
            let (values, indices) = (values(rows.clone())?, Vec::from_iter(rows.clone()));
            // On the samples that were used, and on those that were held out.
            let measure = |values: &[f32]| {
                let seen = self.measure(values, Some(rows.clone()));
                [seen, self.measure_unseen(values, rows.clone()).unwrap_or(seen)]
            };
            let measured = |rounded: Rounded| (measure(&rounded.errors), rounded);
            let with_feedback = || {
                let factor =
                    outputs.map(|side| side.factor(rows.start / side.span, 1)).transpose()?;
                let has_any = factor.is_some() || !self.inputs.squares.is_empty();
                Ok(has_any.then(|| measured(round(fed, &indices, &values, factor.as_ref()))))
            };
            let without = || {
                let [_, size] = measure(&values);
                (measured(round(plain, &indices, &values, None)), size)
            };
            // Feedback is greedy, and may fit what was chance, so it can lose.
            let (fed, (plain, size)): (Result<_>, _) = rayon::join(with_feedback, without);
            let is_better = |fed: &([f64; 2], _)| fed.0[0] <= plain.0[0] && fed.0[1] <= plain.0[1];
            let ([_, error], Rounded { bytes, errors, .. }) =
                fed?.filter(is_better).unwrap_or(plain);
            Ok((bytes.concat(), [dot(&errors, &errors), dot(&values, &values), error, size]))
        };
        let groups: Vec<Result<_>> =
            map_jobs(cut(0..rows, outputs.map_or(GROUP, |side| side.span)), encode);
        let (mut bytes, mut sums) = (Vec::new(), [0.0; 4]);
        for group in groups {
            let (own, parts) = group?;
            bytes.extend(own);
            sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
        }
        Ok((
            bytes,
            Errors { weights: share(sums[0], sums[1]), outputs: Some(share(sums[2], sums[3])) },
        ))
    }
}
