//! Products in which each row meets only the experts that were chosen for it.
//!
//! ```text
//! round each input row once
//! for each chosen expert and each part of its outputs, on any thread:
//!     copy the expert's rows into bands
//!     for each pair of tiles: multiply, and write each row's outputs to its slot
//! ```

use core::ops::Range;

use bytemuck::{Zeroable, cast_ref};

use super::Step;
use super::activations::Rounded;
use super::projection::Inputs;
use super::{Multiplier, PASS_BYTES, Projection, kernel};
use crate::cpu::bands::Band;
use crate::cpu::float::cut;
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::{for_each_item, threads_for};
use crate::format::{LANES, STEP};

/// The tasks for each thread, so that all end at about the same time.
const TASKS_PER_THREAD: usize = 16;

/// An expert, and the rows of the output that it makes.
pub struct Expert<'a> {
    pub projection: Projection<'a>,
    pub slots: &'a [usize],
}

/// Some outputs for some of an expert's slots.
struct Task<'a> {
    expert: usize,
    slots: &'a [usize],
    cols: Range<usize>,
    /// That part of each slot's row.
    out: Vec<&'a mut [f32]>,
}

/// A row for each slot. The input has a row for each `share` slots in turn, and each slot has one expert.
///
/// The experts have one shape, and no dimension is zero.
pub fn expert_products(
    isa: AnyIsa,
    experts: &[Expert<'_>],
    input: &[f32],
    share: usize,
) -> Vec<f32> {
    with_isa!(isa, isa => products_with(isa, experts, input, share))
}

fn products_with<I: Isa>(isa: I, experts: &[Expert<'_>], input: &[f32], share: usize) -> Vec<f32> {
    let ([outputs, inputs], tallest) =
        (experts[0].projection.weight.extent(), kernel::tallest::<I>());
    let (slots, steps) = (input.len() / inputs * share, inputs.div_ceil(STEP));
    let rounded = Inputs::new(isa, experts.iter().map(|one| &one.projection), input, false);

    let threads = threads_for(experts[0].projection.work().saturating_mul(slots));
    let parts = (TASKS_PER_THREAD * threads).div_ceil(experts.len());
    let width = outputs.div_ceil(parts).next_multiple_of(2 * LANES);
    let pass = (PASS_BYTES / (steps * size_of::<Step>())).max(1).next_multiple_of(tallest);
    let mut out = vec![0.0; slots * outputs];
    let mut rows = Vec::from_iter(out.chunks_mut(outputs).map(|row| row.chunks_mut(width)));
    let mut tasks = Vec::new();
    for (expert, all) in experts.iter().enumerate() {
        for slots in all.slots.chunks(pass) {
            tasks.extend(cut(0..outputs, width).map(|cols| {
                let part = |&slot: &usize| rows[slot].next().expect("a slot has one expert");
                Task { expert, slots, cols, out: slots.iter().map(part).collect() }
            }));
        }
    }

    for_each_item(&mut tasks, threads, Default::default, |scratch, task| {
        let (projection, [own, gate]) = (&experts[task.expert].projection, rounded.of(task.expert));
        let rows = Vec::from_iter(task.slots.iter().map(|slot| slot / share));
        let row = |index: usize| &input[rows[index] * inputs..][..inputs];
        let gathered = |weight: &Multiplier<'_>, all| {
            let own = in_bands(all, &rows, steps);
            let mut own = weight.set_outliers_apart(isa, (&own, rows.len()), &row).unwrap_or(own);
            own.stack([rows.len(), steps], 1);
            own
        };
        let gate = projection.gate.as_ref().map(|weight| gathered(weight, gate));
        let own = gathered(&projection.weight, own);
        for cols in cut(task.cols.clone(), 2 * LANES) {
            let input = ([&own, gate.as_ref().unwrap_or(&own)], 0..rows.len());
            let (mut outs, first) = (task.out.iter_mut(), cols.start - task.cols.start);
            projection.multiply(isa, cols.start / LANES, input, scratch, &mut |sums| {
                for (sums, out) in sums.iter().zip(&mut outs) {
                    let sums = cast_ref::<_, [f32; 2 * LANES]>(sums);
                    out[first..][..cols.len()].copy_from_slice(&sums[..cols.len()]);
                }
            });
        }
    });
    out
}

/// Some rows of `steps` steps as a matrix of bands, from one whose bands are single rows.
fn in_bands(all: &Rounded, rows: &[usize], steps: usize) -> Rounded {
    let tallest = all.rounding.tallest;
    let mut out = vec![Step::zeroed(); Band::padded(rows.len(), tallest) * steps];
    for band in Band::over(0..rows.len(), tallest) {
        for (index, row) in rows[band.first..][..band.rows].iter().enumerate() {
            let places = out[band.first * steps + index..].iter_mut().step_by(band.height);
            places.zip(&all.steps[row * steps..][..steps]).for_each(|(out, step)| *out = *step);
        }
    }
    Rounded::new(all.rounding, out)
}
