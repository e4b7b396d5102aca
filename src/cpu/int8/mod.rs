//! Products with activations that are rounded to eight bits.

mod activations;
mod kernel;
mod panel;
mod stream;
mod sums;

use core::ops::Range;

use bytemuck::{Zeroable, cast_ref};

use self::activations::{Rounding, Step};
use super::AnyIsa;
use super::bands::Band;
use super::elementwise::gate;
use super::float::Vector;
use super::isa::{Isa, with_isa};
use super::patches::{Patch, for_each_patch_of, threads_for};
use crate::format::LANES;

pub use kernel::{Kernel, Weights};

/// The activations that one pass over the weights serves, sized to stay in the level 2 cache.
const PASS_BYTES: usize = 400 * 1024;
/// The multiplications in a patch: enough to hide the cost of taking one.
const PATCH_WORK: usize = 64 * 1024;

/// One row's outputs for two tiles.
type Pair = [Vector; 2];

/// What a thread keeps from one pair of tiles to the next.
#[derive(Default)]
pub struct Scratch {
    tiles: Vec<Vector>,
    panel: Vec<Vector>,
}

/// A weight in any format, ready for the integer kernel.
pub trait Multiplier: Sync {
    /// The outputs and inputs.
    fn extent(&self) -> [usize; 2];
    fn rounding(&self) -> Rounding;
    /// Multiplies `rows` by the two tiles from `tile` on. `out` has room for whole bands.
    fn multiply(
        &self,
        tile: usize,
        steps: &[Step],
        rows: Range<usize>,
        scratch: &mut Scratch,
        out: &mut [Pair],
    );
}

/// One output of [`products`]: `input · weightᵀ`, times the SiLU of `input · gateᵀ` if there is a gate.
pub struct Projection<'a> {
    pub weight: Box<dyn Multiplier + 'a>,
    pub gate: Option<Box<dyn Multiplier + 'a>>,
    /// Added last, with a value for each output.
    pub bias: Option<&'a [f32]>,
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
        steps: &[Step],
        rows: Range<usize>,
        scratch: &mut Scratch,
        out: &mut [Pair],
    ) {
        self.0.multiply(self.1.start / LANES + tile, steps, rows, scratch, out);
    }
}

/// Writes several projections of one input, which is rounded once. No dimension is zero.
pub fn products(isa: AnyIsa, projections: &[Projection<'_>], input: &[f32], outs: Vec<&mut [f32]>) {
    with_isa!(isa, isa => products_with(isa, projections, input, outs));
}

fn products_with<I: Isa>(
    isa: I,
    projections: &[Projection<'_>],
    input: &[f32],
    outs: Vec<&mut [f32]>,
) {
    let (inputs, tallest) = (projections[0].weight.extent()[1], kernel::tallest::<I>());
    let (rows, mut work) = (input.len() / inputs, 0usize);
    let mut rounded: Vec<(Rounding, Vec<Step>)> = Vec::new();
    for weight in projections.iter().flat_map(|one| one.gate.iter().chain([&one.weight])) {
        work = work.saturating_add(weight.extent()[0].saturating_mul(input.len()));
        let rounding = weight.rounding();
        if rounded.iter().any(|(other, _)| *other == rounding) {
            continue;
        }
        let steps =
            match rounded.iter().find(|(other, _)| other.bounds_pairs == rounding.bounds_pairs) {
                None => activations::quantize(isa, input, inputs, tallest, rounding),
                Some((_, steps)) => activations::with_other_terms(isa, steps, rounding),
            };
        rounded.push((rounding, steps));
    }
    let multiply = |weight: &dyn Multiplier, tile, rows, scratch: &mut _, out: &mut [Pair]| {
        let steps = rounded.iter().find(|(rounding, _)| *rounding == weight.rounding());
        weight.multiply(tile, &steps.expect("every rounding was made").1, rows, scratch, out);
    };

    let passes = size_of_val(&rounded[0].1[..]).div_ceil(PASS_BYTES);
    let patch_rows = rows.div_ceil(passes).next_multiple_of(tallest);
    let patch_cols = (PATCH_WORK / input.len()).max(1).next_multiple_of(2 * LANES);
    let height = Band::padded(rows.min(patch_rows), tallest);
    let scratch = || (Scratch::default(), vec![Pair::zeroed(); 2 * height]);
    for_each_patch_of(
        outs,
        rows,
        [patch_rows, patch_cols],
        threads_for(work),
        scratch,
        |(scratch, sums), index, mut patch| {
            let (projection, (sums, gates)) = (&projections[index], sums.split_at_mut(height));
            for (offset, first) in (0..).step_by(2 * LANES).zip(patch.cols().step_by(2 * LANES)) {
                multiply(&*projection.weight, first / LANES, patch.rows(), scratch, sums);
                if let Some(weight) = &projection.gate {
                    multiply(&**weight, first / LANES, patch.rows(), scratch, gates);
                    gate(isa, gates[..patch.rows().len()].as_flattened(), sums.as_flattened_mut());
                }
                let bias = projection.bias.map(|bias| &bias[first..]);
                isa.run(
                    #[inline(always)]
                    || store(sums, bias, &mut patch, offset),
                );
            }
        },
    );
}

/// Writes a pair of tiles' outputs, from column `offset` of the patch on.
#[inline(always)]
fn store(sums: &[Pair], bias: Option<&[f32]>, patch: &mut Patch<'_, f32>, offset: usize) {
    // Adding a negative zero changes no bits.
    let mut added = [-0.0; 2 * LANES];
    added.iter_mut().zip(bias.unwrap_or_default()).for_each(|(added, &bias)| *added = bias);
    for (row, sums) in patch.rows().zip(sums) {
        let (out, sums) =
            (&mut patch.row_mut(row)[offset..], cast_ref::<_, [f32; 2 * LANES]>(sums));
        match out.first_chunk_mut::<{ 2 * LANES }>() {
            Some(whole) => (0..2 * LANES).for_each(|i| whole[i] = sums[i] + added[i]),
            None => (0..out.len()).for_each(|i| out[i] = sums[i] + added[i]),
        }
    }
}
