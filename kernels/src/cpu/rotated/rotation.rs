//! Takes rows between a layer's inputs and the space that its levels are in.

use std::sync::OnceLock;

use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::rotated::BLOCK;
use crate::format::{LANES, RotatedLayout};
use crate::hadamard::{butterflies, transform};

pub struct Rotation {
    pub taps: usize,
    /// One for each channel.
    pub(super) factors: Vec<f32>,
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
        Self { taps, factors, longest_half: OnceLock::new() }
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
