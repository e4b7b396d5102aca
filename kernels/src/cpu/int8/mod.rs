//! Products with activations that are rounded to eight bits.
//!
//! ```text
//! round each step of each input row to 32 bytes and a scale       (activations.rs)
//! keep in float what would spoil its step                         (outliers.rs)
//! for each patch of the output, on any thread:
//!     for each pair of tiles:                                     (kernel.rs)
//!         for each band of rows:                                  (stream.rs, panel.rs or amx.rs)
//!             add up the products of all steps                    (sums.rs)
//!             write the band's 32 outputs a row
//! ```

mod activations;
#[cfg(target_arch = "x86_64")]
mod amx;
mod any_format;
mod experts;
mod kernel;
mod outliers;
mod panel;
mod plan;
mod projection;
mod stacks;
mod step;
mod stream;
mod sums;
mod weights;

use bytemuck::cast_ref;

use self::projection::Inputs;
use super::AnyIsa;
use super::float::Vector;
use super::isa::{Isa, STACK, with_isa};
use super::threads::fresh::{self, Blank};
use super::threads::threads_for;
use crate::format::{LANES, STEP};

pub use experts::{Expert, expert_products};
pub use kernel::{IntegerKernel, kernel};
pub use outliers::Columns;
pub use projection::{Multiplier, Projection};
pub use step::Step;
pub use sums::{Operand, SPAN, Totals, add_step, add_to};
pub use weights::Weights;

/// The activations that one pass over the weights serves, sized to stay in the level 2 cache.
const PASS_BYTES: usize = 400 * 1024;
/// The same on a processor with a matrix unit, which has 2 MiB of it.
const STACKED_PASS_BYTES: usize = 1024 * 1024;
/// The multiplications in a patch: enough to hide the cost of taking one.
const PATCH_WORK: usize = 64 * 1024;
/// How far ahead of the stores the output is prefetched: a band or two.
const ROWS_AHEAD: usize = 8;

/// One row's outputs for two tiles.
pub type Pair = [Vector; 2];

/// Takes rows' outputs, in order and as soon as they are whole. Writing them out then overlaps
/// with the work on the next.
pub type Finish<'a> = &'a mut dyn FnMut(&mut [Pair]);

/// What a thread keeps from one pair of tiles to the next.
#[derive(Default)]
pub struct Scratch {
    tiles: Vec<Vector>,
    panel: Vec<Vector>,
    sums: Vec<Pair>,
}

/// Several projections of one input, which is rounded once. No dimension is zero.
pub fn products(isa: AnyIsa, projections: &[Projection<'_>], input: &[f32]) -> Vec<Vec<f32>> {
    with_isa!(isa, isa => products_with(isa, projections, input))
}

fn products_with<I: Isa>(isa: I, projections: &[Projection<'_>], input: &[f32]) -> Vec<Vec<f32>> {
    let (inputs, tallest) = (projections[0].weight.extent()[1], kernel::tallest::<I>());
    let (rows, mut rounded) =
        (input.len() / inputs, Inputs::new(isa, projections.iter(), input, true));
    for one in &mut rounded.rounded {
        one.stack([rows, inputs.div_ceil(STEP)], threads_for(input.len()));
    }
    let work = projections.iter().map(Projection::work).sum::<usize>().saturating_mul(rows);
    let fill = |scratch: &mut _, index: usize, out: &mut Blank<'_>| {
        for first in out.cols().step_by(2 * LANES) {
            let input = (rounded.of(index), out.rows());
            projections[index].multiply(isa, first / LANES, input, scratch, &mut |sums| {
                isa.run(
                    #[inline(always)]
                    || store(isa, sums, out),
                );
            });
        }
    };

    let (pass, unit) = match rounded.rounded.iter().any(|one| one.rounding.stacked) {
        true => (STACKED_PASS_BYTES, STACK),
        false => (PASS_BYTES, tallest),
    };
    let passes = size_of_val(&rounded.rounded[0].steps[..]).div_ceil(pass);
    let patch_rows = rows.div_ceil(passes).next_multiple_of(unit);
    let patch_cols = (PATCH_WORK / input.len()).max(1).next_multiple_of(2 * LANES);
    let widths: Vec<_> = projections.iter().map(|one| one.weight.extent()[0]).collect();
    let (size, threads) = ([patch_rows, patch_cols], threads_for(work));
    fresh::matrices((rows, &widths), size, 2 * LANES, threads, Default::default, fill)
}

#[inline(always)]
fn store<I: Isa>(isa: I, sums: &[Pair], out: &mut Blank<'_>) {
    for sums in sums {
        out.prefetch(isa, ROWS_AHEAD, 2 * LANES);
        out.push(cast_ref::<_, [f32; 2 * LANES]>(sums));
    }
}
