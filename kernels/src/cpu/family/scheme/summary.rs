//! Finds what each block's scale depends on, reading the values line by line.

use rayon::prelude::*;

use super::TASK;
use crate::cpu::threads::map_jobs;
use crate::format::SchemeLayout;
use crate::format::scheme::{Axis, SchemeSpec};

#[derive(Clone, Copy)]
pub struct Summary {
    pub lowest: f32,
    pub highest: f32,
    /// The sum of the values times zero, which is NaN if one of them is not finite.
    probe: f32,
}

// Unlike `f32::min` and `f32::max`, these are one instruction each.
fn lower(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

fn higher(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

impl Summary {
    const EMPTY: Self = Self { lowest: f32::INFINITY, highest: f32::NEG_INFINITY, probe: 0.0 };

    fn with(self, value: f32) -> Self {
        self.join(Self { lowest: value, highest: value, probe: 0.0 * value })
    }

    fn join(self, other: Self) -> Self {
        Self {
            lowest: lower(self.lowest, other.lowest),
            highest: higher(self.highest, other.highest),
            probe: self.probe + other.probe,
        }
    }

    #[inline]
    fn of(values: &[f32]) -> Self {
        let (fours, rest) = values.as_chunks::<4>();
        let [mut lowest, mut highest, mut probe] =
            [f32::INFINITY, f32::NEG_INFINITY, 0.0].map(|start| [start; 4]);
        for four in fours {
            for lane in 0..4 {
                lowest[lane] = lower(lowest[lane], four[lane]);
                highest[lane] = higher(highest[lane], four[lane]);
                probe[lane] += 0.0 * four[lane];
            }
        }
        let lanes = (0..4).map(|lane| Self {
            lowest: lowest[lane],
            highest: highest[lane],
            probe: probe[lane],
        });
        rest.iter().copied().fold(lanes.fold(Self::EMPTY, Self::join), Self::with)
    }

    pub fn is_finite(&self) -> bool {
        !self.probe.is_nan()
    }

    /// The scale before it is rounded to its type, or NaN.
    pub fn scale(&self, spec: &SchemeSpec, tight: bool) -> f32 {
        let (low, high) = spec.value.range();
        match tight {
            _ if !self.is_finite() => f32::NAN,
            true => (self.lowest / low).max(self.highest / high).max(0.0),
            false => (-self.lowest).max(self.highest).max(0.0) / ((high - low) / 2.0),
        }
    }
}

/// One for each block of a new buffer, whose `values` are in row-major order.
pub fn summaries(layout: &SchemeLayout, values: &[f32]) -> Vec<Summary> {
    if layout.scales == 1 {
        return vec![
            values.par_chunks(TASK).map(Summary::of).reduce(|| Summary::EMPTY, Summary::join),
        ];
    }
    let (mut all, (leading, last)) = (vec![Summary::EMPTY; layout.scales], layout.lines());
    let per_task = TASK * all.len() / values.len().max(1) + 1;
    map_jobs(all.chunks_mut(per_task), |task, mut rest| {
        let (mut row, mut first) =
            (task * per_task / last.blocks(), task * per_task % last.blocks());
        while let Some(blocks @ [_, ..]) =
            rest.split_off_mut(..rest.len().min(last.blocks() - first))
        {
            for_each_line(leading, row, &mut |line| {
                let values = &values[line * last.len..][first * last.block..last.len];
                if last.block == 1 {
                    blocks
                        .iter_mut()
                        .zip(values)
                        .for_each(|(block, &value)| *block = block.with(value));
                } else {
                    let pairs = blocks.iter_mut().zip(values.chunks(last.block));
                    pairs.for_each(|(block, values)| *block = block.join(Summary::of(values)));
                }
            });
            (row, first) = (row + 1, 0);
        }
    });
    all
}

/// Visits the lines that pass through one row of blocks. Both count in row-major order over `axes`.
fn for_each_line(axes: &[Axis], row: usize, visit: &mut dyn FnMut(usize)) {
    let Some((axis, outer)) = axes.split_last() else { return visit(0) };
    let start = row % axis.blocks() * axis.block;
    for_each_line(outer, row / axis.blocks(), &mut |line| {
        (start..axis.block_end(start)).for_each(|position| visit(line * axis.len + position));
    });
}
