//! Takes rows between a layer's inputs and the space that its levels are in.

use core::ops::Range;
use std::sync::OnceLock;

use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::rotated::{BLOCK, blocks};
use crate::format::{LANES, Lanes, RotatedLayout, lanes};
use crate::hadamard::{butterflies, stages, transform};

pub struct Rotation {
    pub taps: usize,
    /// One for each channel.
    pub factors: Vec<f32>,
    /// Of the levels, once a kernel has asked for it.
    pub(super) longest_half: OnceLock<f32>,
}

/// Multiplies channels by their factors, and transforms each of their blocks.
#[inline(always)]
pub(super) fn rotate<I: Isa>(isa: I, values: &[f32], factors: &[f32], out: &mut [f32]) {
    let mut done = 0;
    macro_rules! block {
        ($vectors:literal) => {{
            let [values, factors] =
                [&values[done..][..$vectors * LANES], &factors[done..][..$vectors * LANES]];
            let (values, factors) = (values.as_chunks().0, factors.as_chunks().0);
            transform::<I, $vectors>(
                isa,
                #[inline(always)]
                |n| isa.mul(isa.load(&values[n]), isa.load(&factors[n])),
                &mut out[done..],
            );
            done += $vectors * LANES;
        }};
    }
    while done + BLOCK <= values.len() {
        block!(4);
    }
    if done + 2 * LANES <= values.len() {
        block!(2);
    }
    if done + LANES <= values.len() {
        block!(1);
    }
    for len in [8, 4, 2, 1] {
        if done + len <= values.len() {
            let out = &mut out[done..][..len];
            (done..).zip(&mut *out).for_each(|(at, out)| *out = values[at] * factors[at]);
            butterflies(out);
            done += len;
        }
    }
}

impl Rotation {
    pub fn of(layout: &RotatedLayout, buffer: &[u8]) -> Self {
        let (taps, factors) = layout.read_rotation(buffer).expect("a buffer has been checked");
        Self::new(taps, factors)
    }

    pub(super) fn new(taps: usize, factors: Vec<f32>) -> Self {
        Self { taps, factors, longest_half: OnceLock::new() }
    }

    /// What takes weights to levels in place of the factors. The transform is its own inverse, but for the block's length.
    pub(super) fn inverses(&self) -> Vec<f32> {
        let of_block = |block: Range<usize>| {
            let len = block.len() as f32;
            self.factors[block]
                .iter()
                .map(move |&factor| if factor == 0.0 { 0.0 } else { factor.recip() / len })
        };
        blocks(self.factors.len()).flat_map(of_block).collect()
    }

    /// The column of the weight that has this place among the levels.
    pub fn column(&self, place: usize) -> usize {
        place % self.factors.len() * self.taps + place / self.factors.len()
    }

    /// The levels that a tile's weights would have, with a vector for each column.
    pub(in crate::cpu) fn to_levels(&self, isa: AnyIsa, tile: &[Lanes]) -> Vec<Lanes> {
        let (inverses, mut levels) = (self.inverses(), Vec::with_capacity(tile.len()));
        for tap in 0..self.taps {
            let columns = tile[tap..].iter().step_by(self.taps).zip(&inverses);
            levels.extend(columns.map(|(column, inverse)| lanes!(i => column[i] * inverse)));
        }
        self.transform_tile(isa, &mut levels);
        levels
    }

    /// The inverse of [`Rotation::to_levels`].
    pub(in crate::cpu) fn to_weights(
        &self,
        isa: AnyIsa,
        mut levels: Vec<Lanes>,
        tile: &mut [Lanes],
    ) {
        self.transform_tile(isa, &mut levels);
        for (tap, levels) in levels.chunks_exact(self.factors.len()).enumerate() {
            for ((out, column), factor) in
                tile[tap..].iter_mut().step_by(self.taps).zip(levels).zip(&self.factors)
            {
                *out = lanes!(i => column[i] * factor);
            }
        }
    }

    fn transform_tile(&self, isa: AnyIsa, tile: &mut [Lanes]) {
        for tap in tile.chunks_exact_mut(self.factors.len()) {
            for block in blocks(tap.len()) {
                with_isa!(isa, isa => isa.run(#[inline(always)] || stages(tap[block].as_flattened_mut(), LANES)));
            }
        }
    }

    /// The same rows, with each tap's channels side by side.
    pub(super) fn by_tap(&self, rows: &[f32]) -> Vec<f32> {
        let taps = self.taps;
        let row = |row: &[f32]| {
            Vec::from_iter((0..taps).flat_map(|tap| row[tap..].iter().step_by(taps)).copied())
        };
        rows.chunks(taps * self.factors.len()).flat_map(row).collect()
    }

    /// Turns inputs into what the levels are multiplied by.
    pub fn apply(&self, isa: AnyIsa, rows: &[f32]) -> Vec<f32> {
        let mut out = if self.taps == 1 { rows.to_vec() } else { self.by_tap(rows) };
        self.for_each_row(&mut out, &|row, scratch| rotate_each(isa, row, &self.factors, scratch));
        out
    }

    /// The transpose of [`Rotation::apply`], which turns levels into weights.
    pub fn restore(&self, isa: AnyIsa, rows: &mut [f32]) {
        let ones = vec![1.0; self.factors.len()];
        self.for_each_row(rows, &|row, scratch| {
            rotate_each(isa, row, &ones, scratch);
            for (tap, values) in scratch.chunks_exact(ones.len()).enumerate() {
                let places = row[tap..].iter_mut().step_by(self.taps);
                places
                    .zip(values)
                    .zip(&self.factors)
                    .for_each(|((out, value), factor)| *out = value * factor);
            }
        });
    }

    fn for_each_row(&self, rows: &mut [f32], edit: &(dyn Fn(&mut [f32], &mut [f32]) + Sync)) {
        let (cols, threads) = (self.taps * self.factors.len(), threads_for(8 * rows.len()));
        for_each_patch(
            rows,
            cols,
            [8, cols],
            threads,
            || vec![0.0; cols],
            |scratch, mut patch| {
                patch.rows().for_each(|row| edit(patch.row_mut(row), scratch));
            },
        );
    }
}

/// Rotates each tap of a row in place, and leaves the same in `scratch`.
pub(super) fn rotate_each(isa: AnyIsa, row: &mut [f32], factors: &[f32], scratch: &mut [f32]) {
    for (values, out) in
        row.chunks_exact(factors.len()).zip(scratch.chunks_exact_mut(factors.len()))
    {
        with_isa!(isa, isa => isa.run(#[inline(always)] || rotate(isa, values, factors, out)));
    }
    row.copy_from_slice(scratch);
}
