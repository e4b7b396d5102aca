//! Products with activations that are rounded to eight bits.
//!
//! ```text
//! round each step of each input row to 32 bytes and a scale       (activations.rs)
//! for each patch of the output, on any thread:
//!     for each pair of tiles:                                     (kernel.rs)
//!         for each band of rows:                                  (stream.rs or panel.rs)
//!             add up the products of all steps                    (sums.rs)
//!             write the band's 32 outputs a row
//! ```

mod activations;
mod kernel;
mod outliers;
mod panel;
mod stream;
mod sums;

use core::ops::Range;

use bytemuck::cast_ref;

use self::activations::{Rounded, Rounding};
use super::AnyIsa;
use super::elementwise::gate;
use super::float::Vector;
use super::isa::{Isa, with_isa};
use super::threads::fresh::{self, Blank};
use super::threads::threads_for;
use crate::format::LANES;

pub use kernel::{Weights, kernel};

/// The activations that one pass over the weights serves, sized to stay in the level 2 cache.
const PASS_BYTES: usize = 400 * 1024;
/// The multiplications in a patch: enough to hide the cost of taking one.
const PATCH_WORK: usize = 64 * 1024;
/// How far ahead of the stores the output is prefetched: a band or two.
const ROWS_AHEAD: usize = 8;

/// One row's outputs for two tiles.
type Pair = [Vector; 2];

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

/// A weight in any format, ready for the integer kernel.
pub trait Multiplier: Sync {
    /// The outputs and inputs.
    fn extent(&self) -> [usize; 2];
    fn rounding(&self) -> Rounding;
    /// Multiplies `rows` by the two tiles from `tile` on.
    fn multiply(
        &self,
        tile: usize,
        input: &Rounded,
        rows: Range<usize>,
        scratch: &mut Scratch,
        finish: Finish<'_>,
    );
}

/// One output of [`products`]: `input · weightᵀ`, times the SiLU of `input · gateᵀ` if there is a gate.
pub struct Projection<'a> {
    pub weight: Box<dyn Multiplier + 'a>,
    pub gate: Option<Box<dyn Multiplier + 'a>>,
}

/// Some of a weight's outputs, from the start of a pair of tiles on.
pub struct Outputs<'a>(pub Box<dyn Multiplier + 'a>, pub Range<usize>);

impl Outputs<'_> {
    /// What the first output must be a multiple of.
    pub const ALIGN: usize = 2 * LANES;
}

impl Multiplier for Outputs<'_> {
    fn extent(&self) -> [usize; 2] {
        [self.1.len(), self.0.extent()[1]]
    }

    fn rounding(&self) -> Rounding {
        self.0.rounding()
    }

    fn multiply(
        &self,
        tile: usize,
        input: &Rounded,
        rows: Range<usize>,
        scratch: &mut Scratch,
        finish: Finish<'_>,
    ) {
        self.0.multiply(self.1.start / LANES + tile, input, rows, scratch, finish);
    }
}

/// Several projections of one input, which is rounded once. No dimension is zero.
pub fn products(isa: AnyIsa, projections: &[Projection<'_>], input: &[f32]) -> Vec<Vec<f32>> {
    with_isa!(isa, isa => products_with(isa, projections, input))
}

fn products_with<I: Isa>(isa: I, projections: &[Projection<'_>], input: &[f32]) -> Vec<Vec<f32>> {
    let (inputs, tallest) = (projections[0].weight.extent()[1], kernel::tallest::<I>());
    let (rows, mut work) = (input.len() / inputs, 0usize);
    let mut rounded: Vec<Rounded> = Vec::new();
    for weight in projections.iter().flat_map(|one| one.gate.iter().chain([&one.weight])) {
        work = work.saturating_add(weight.extent()[0].saturating_mul(input.len()));
        let rounding = weight.rounding();
        if rounded.iter().any(|other| other.rounding == rounding) {
            continue;
        }
        rounded.push(match rounded.iter().find(|other| other.rounding.has_codes_of(&rounding)) {
            None => activations::quantize(isa, input, inputs, tallest, rounding),
            Some(other) => activations::with_other_terms(isa, other, rounding),
        });
    }
    let multiply = |weight: &dyn Multiplier, tile, rows, scratch: &mut _, finish: Finish<'_>| {
        let input = rounded.iter().find(|one| one.rounding == weight.rounding());
        weight.multiply(tile, input.expect("every rounding was made"), rows, scratch, finish);
    };
    let fill = |(scratch, gates): &mut (Scratch, Vec<Pair>), index: usize, out: &mut Blank<'_>| {
        let Projection { weight, gate: gating } = &projections[index];
        for first in out.cols().step_by(2 * LANES) {
            gates.clear();
            if let Some(weight) = gating {
                let mut keep = |sums: &mut [Pair]| gates.extend_from_slice(sums);
                multiply(&**weight, first / LANES, out.rows(), scratch, &mut keep);
            }
            let mut gates = &gates[..];
            multiply(&**weight, first / LANES, out.rows(), scratch, &mut |sums| {
                if let Some(gates) = gates.split_off(..sums.len()) {
                    gate(isa, gates.as_flattened(), sums.as_flattened_mut());
                }
                isa.run(
                    #[inline(always)]
                    || store(isa, sums, out),
                );
            });
        }
    };

    let passes = size_of_val(&rounded[0].steps[..]).div_ceil(PASS_BYTES);
    let patch_rows = rows.div_ceil(passes).next_multiple_of(tallest);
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
