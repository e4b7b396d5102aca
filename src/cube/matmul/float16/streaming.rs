//! The product of a few rows on NVIDIA's `mma.m16n8k16`, which is bound by memory.
//!
//! ```text
//! a cube takes a pair of tiles and up to four bands, and its planes split the inputs
//!     for each of the plane's rounds:
//!         each lane: ask for one side of two of the four steps, for four outputs
//!         for each step, octet and band:
//!             totals += mma(weights, activations)
//!     add up the totals of the planes
//! ```
//!
//! A sum may take its terms in any order, so each lane gives the instruction whichever inputs it has
//! decoded. The activations of an octet are then one load, straight from the input.

use burn_quant_kernels::format::STEP;
use cubecl::prelude::*;
use half::{bf16, f16};

use super::octets::{codes_of_side, level_table, numbers_of_step, octets};
use super::twins::{Float16, Twins, twin_of, values_of};
use crate::cube::matmul::band::{Extent, Four, Two, zeroed};
use crate::cube::matmul::grid::Grid;
use crate::cube::matmul::tiled::activations::{BAND, ROUND, first_step};
use crate::cube::matmul::tiled::mma::{Mma, PLANE, exchange, instruction, share};
use crate::cube::matmul::tiled::output::write_rows;
use crate::cube::matmul::tiled::patch::PAIR;
use crate::cube::matmul::tiled::weight::{Weight, base};

/// What a cube takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Streaming {
    pub bands: usize,
    /// Its planes.
    pub splits: usize,
}

impl Streaming {
    /// More would spill registers.
    pub const MOST_ROWS: usize = 4 * BAND;

    /// The limits come from an H100.
    pub fn choose(rows: usize, outputs: usize, processors: usize) -> Self {
        let bands = rows.min(Self::MOST_ROWS).div_ceil(BAND).next_power_of_two();
        let is_sparse = outputs.div_ceil(PAIR) <= processors;
        Self { bands, splits: if is_sparse && bands < 4 { 16 } else { 8 } }
    }

    /// Each cube rounds the input again, which for more rows costs more than a launch that does it once.
    pub fn takes_any_type(self) -> bool {
        self.bands == 1
    }

    pub fn rows(self) -> usize {
        BAND * self.bands
    }
}

/// Octet `first + later` of an input whose type is `given`, or else f32.
#[cube]
fn activations(
    input: &[Four<u32>],
    first: usize,
    #[comptime] later: usize,
    #[comptime] given: Option<Float16>,
    #[comptime] twins: Twins,
) -> Four<u32> {
    let mut octet = Four::<u32>::empty();
    if comptime!(given == Some(twins.float)) {
        octet = input[base(first) + later];
    } else if comptime!(given.is_some()) {
        let (loaded, float) = (input[base(first) + later], comptime!(given.unwrap()));
        #[unroll]
        for word in 0..4usize {
            let values = values_of(loaded.extract(word), comptime!(Twins { float, ..twins }));
            octet.insert(word, twin_of(values, twins));
        }
    } else {
        #[unroll]
        for quad in 0..2usize {
            let loaded = input[base(2 * first) + comptime!(2 * later + quad)];
            #[unroll]
            for word in 0..2usize {
                let mut two = Two::new(loaded.extract(comptime!(2 * word)));
                two.insert(1usize, loaded.extract(comptime!(2 * word + 1)));
                octet.insert(comptime!(2 * quad + word), twin_of(Two::reinterpret(two), twins));
            }
        }
    }
    octet
}

/// The operands lie as for [bytes](crate::cube::matmul::tiled::mma), with a twin in place of each quad.
#[cube]
fn add_products(
    a: Four<u32>,
    b: Two<u32>,
    start: Four<f32>,
    exchange: &mut Shared<[Four<u32>]>,
    #[comptime] native: bool,
    #[comptime] twins: Twins,
) -> Four<f32> {
    let mut sums = start;
    if comptime!(native && twins.float == Float16::F16) {
        sums = instruction::<f16, Const<2>, f32>(a, b, start);
    } else if native {
        sums = instruction::<bf16, Const<2>, f32>(a, b, start);
    } else {
        share(a, b, exchange);
        let unit = usize::cast_from(UNIT_POS);
        for t in 0..4usize {
            let a = exchange[2 * (unit / 4 * 4 + t)];
            #[unroll]
            for at in 0..8usize {
                let (cell, half) = (comptime!(at / 2), comptime!(at % 2));
                let row = 2 * (unit % 4) + comptime!(cell % 2);
                let b = exchange[2 * (unit / PLANE * PLANE + 4 * row + t) + 1];
                let terms = values_of(a.extract(comptime!(2 * half + cell / 2)), twins)
                    * values_of(b.extract(half), twins);
                sums.insert(cell, sums.extract(cell) + terms.vector_sum());
            }
        }
    }
    sums
}

/// There is a whole round. The input's rows are whole steps, and those of `out` whole vectors.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn by_streaming<F: Float, S: Float>(
    weight: &Weight<S>,
    input: &[Four<u32>],
    out: &mut [Four<F>],
    extent: Extent,
    grid: Grid,
    #[comptime] patch: Streaming,
    #[comptime] given: Option<Float16>,
    #[comptime] twins: Twins,
    #[define(F)] _dtype: ElemType,
    #[define(S)] _half: ElemType,
) {
    let (tiling, abilities) = (comptime!(weight.tiling), comptime!(weight.abilities));
    let (bands, splits, native) =
        (comptime!(patch.bands), comptime!(patch.splits), comptime!(abilities.mma));
    let (unit, steps) = (usize::cast_from(UNIT_POS), extent.pitch / STEP);
    let (plane, g, t) = (unit / PLANE, unit % PLANE / 4, unit % 4);
    let (first_row, first_output) =
        (grid.down() * comptime!(patch.rows()), grid.across() * PAIR + 4 * g);
    let output = weight.within(first_output);

    let table = level_table(tiling, abilities, twins);
    let mut exchange = exchange(comptime!(splits * PLANE), comptime!(Mma { fp8: false, native }));
    let mut totals = zeroed::<f32>(comptime!(2 * bands));

    // In an emulation, all planes must go round equally often.
    let pass: usize = comptime!(ROUND * splits);
    let end = if native { steps } else { steps.div_ceil(pass) * pass };
    let mut slot = plane * ROUND;
    while slot < end {
        // A last round that would be short starts earlier, and its repeated steps are zeros.
        let first = first_step(slot, steps, ROUND) + t / 2;
        let codes = (
            codes_of_side(weight, output, first, 0usize, t % 2),
            codes_of_side(weight, output, first, 2usize, t % 2),
        );
        let mut early = numbers_of_step(weight, output, first, Four::new(first >= slot), twins);
        let late = numbers_of_step(weight, output, first + 2, Four::new(first + 2 >= slot), twins);
        // A compiler would move each load down to its use, and so wait for memory twice. This makes
        // the first scales depend on them all, through a zero that it cannot know of.
        let mut loaded = late[0].extract(0usize);
        #[unroll]
        for at in 0..comptime!(2 * tiling.vectors()) {
            loaded |= codes.0[at].extract(0usize) | codes.1[at].extract(0usize);
        }
        early[0] |= Four::new(loaded & u32::cast_from(extent.pitch % STEP));

        #[unroll]
        for step in 0..2usize {
            let weights = if comptime!(step == 0) {
                octets(&codes.0, &early, &table, tiling, abilities, twins)
            } else {
                octets(&codes.1, &late, &table, tiling, abilities, twins)
            };
            #[unroll]
            for half in 0..2usize {
                #[unroll(native)]
                for band in 0..bands {
                    let row = min(first_row + band * BAND + g, extent.rows - 1);
                    let (start, later) =
                        ((row * steps + first) * 4 + t % 2, comptime!(8 * step + 2 * half));
                    let octet = activations(input, start, later, given, twins);
                    #[unroll]
                    for at in 0..4usize {
                        let (which, quad) = (comptime!(at % 2), comptime!(at / 2));
                        let (mut a, mut b) = (Four::<u32>::empty(), Two::<u32>::empty());
                        #[unroll]
                        for register in 0..4usize {
                            let word = comptime!(2 * quad + register / 2);
                            let of_output = weights[comptime!(4 * half + 2 * which + register % 2)];
                            a.insert(register, of_output.extract(word));
                            b.insert(comptime!(register / 2), octet.extract(word));
                        }
                        let total = 2 * band + which;
                        totals[total] =
                            add_products(a, b, totals[total], &mut exchange, native, twins);
                    }
                }
            }
        }
        slot += pass;
    }

    let mut shared = Shared::<[Four<f32>]>::new_slice(comptime!(2 * splits * PLANE));
    #[unroll(native)]
    for band in 0..bands {
        let (mut even, mut odd) = (Four::<f32>::empty(), Four::<f32>::empty());
        #[unroll]
        for lane in 0..4usize {
            let cells = totals[2 * band + comptime!(lane / 2)];
            even.insert(lane, cells.extract(comptime!(lane % 2 * 2)));
            odd.insert(lane, cells.extract(comptime!(lane % 2 * 2 + 1)));
        }
        let row = first_row + band * BAND + 2 * t;
        write_rows::<F>(out, &extent, &mut shared, row, first_output, even, odd, splits);
    }
}
