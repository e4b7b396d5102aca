//! Rounded activations as a matrix unit takes them.

use bytemuck::{Zeroable, cast};

use super::Step;
use crate::cpu::bands::Band;
use crate::cpu::isa::STACK;
use crate::cpu::threads::fresh;
use crate::format::STEP;

/// One [`Step`] of sixteen rows, for a format whose groups are whole steps.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct Stack {
    pub bytes: [[u8; STEP]; STACK],
    pub scales: [f32; STACK],
    pub terms: [u32; STACK],
}

/// The stacks that so many rows go to. A last half of one is as fast in bands.
pub fn count(rows: usize) -> usize {
    (rows + STACK / 2 - 1) / STACK
}

/// From a matrix of bands with `len` steps a row. Rows beyond the last are zeros.
pub fn of(steps: &[Step], [rows, len]: [usize; 2], tallest: usize, threads: usize) -> Vec<Stack> {
    fresh::runs(count(rows) * len, len, threads, |start, stacks: &mut [Stack]| {
        let first = start / len * STACK;
        for band in Band::over(first..rows.min(first + STACK), tallest) {
            let steps = steps[band.first * len..].chunks_exact(band.height);
            for (stack, steps) in stacks.iter_mut().zip(steps) {
                for (row, step) in (band.first - first..STACK).zip(steps) {
                    (stack.bytes[row], stack.scales[row]) = (cast(step.quads), step.scale);
                    stack.terms[row] = step.terms[0];
                }
            }
        }
    })
}
