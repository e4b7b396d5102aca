//! The product on matrix units, for any number of rows. Up to 32, it reads the weight once.
//!
//! ```text
//! a cube takes a patch, and each of its planes some pairs of tiles by some bands
//!     for each of the plane's rounds:
//!         ask for the codes of all its steps
//!         each lane: decode the numbers of one step in four, for the four lanes that have its outputs
//!         for each step, pair and band:
//!             totals += scale * activation scale * mma(bytes, bytes) - minimum * sum
//!     add up the totals of the planes that split the inputs
//! ```
//!
//! Both operands already lie as the instruction takes them, so neither passes through shared memory.
//! Lane `4g + t` loads quads `t` and `t + 4` of outputs `4g` to `4g + 3`, which feed two instructions,
//! and gets rows `2t` and `2t + 1` of those outputs. A group of 16 takes an instruction of its own,
//! with the other group's activations at zero.

use burn_quant_kernels::format::STEP;
use cubecl::prelude::*;

use super::activations::{BAND, NUMBERS, first_step};
use super::bytes::{byte_table, unpack};
use super::mma::{Mma, PLANE, exchange, products, sync_lanes};
use super::outliers::{count_outliers, outlier_products};
use super::output::write_rows;
use super::patch::{PAIR, Patch};
use super::weight::{Weight, base};
use crate::cube::matmul::band::{Extent, Four, Two, zeroed};
use crate::cube::matmul::grid::Grid;

/// The scaled products of four outputs with each of a lane's two rows.
#[cube]
fn pair_by_band(
    quads: &Array<Four<u32>>,
    activations: Two<u32>,
    scales: Four<f32>,
    exchange: &mut Shared<[Four<u32>]>,
    #[comptime] mma: Mma,
) -> Array<Four<f32>> {
    let (mut even, mut odd) = (Four::<f32>::empty(), Four::<f32>::empty());
    #[unroll]
    for which in 0..2usize {
        let mut a = Four::<u32>::empty();
        #[unroll]
        for register in 0..4usize {
            let output = comptime!(2 * which + register % 2);
            a.insert(register, quads[comptime!(register / 2)].extract(output));
        }
        let cells = products(a, activations, scales, exchange, mma);
        #[unroll]
        for output in 0..2usize {
            even.insert(comptime!(2 * which + output), cells.extract(comptime!(2 * output)));
            odd.insert(comptime!(2 * which + output), cells.extract(comptime!(2 * output + 1)));
        }
    }
    let mut rows = Array::<Four<f32>>::new(2usize);
    rows[0] = even;
    rows[1] = odd;
    rows
}

/// The extent's pitch is the slots of a band. There is a whole round, and the rows of `out` are whole vectors.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn on_matrix_units<F: Float, S: Float>(
    weight: &Weight<S>,
    bytes: &[Two<u32>],
    numbers: &[Four<f32>],
    outliers: &[u32],
    out: &mut [Four<F>],
    extent: Extent,
    grid: Grid,
    #[comptime] patch: Patch,
    #[comptime] mma: Mma,
    #[define(F)] _dtype: ElemType,
    #[define(S)] _half: ElemType,
) {
    let (tiling, abilities) = (comptime!(weight.tiling), comptime!(weight.abilities));
    let (groups, vectors, fields) =
        (comptime!(tiling.groups()), comptime!(tiling.vectors()), comptime!(tiling.numbers()));
    let (pairs, bands, units) =
        (comptime!(patch.pairs), comptime!(patch.bands), comptime!(patch.units()));
    let (splits, unrolled) = (comptime!(patch.splits), comptime!(mma.native));
    let (round, decoded_by_lane) =
        (comptime!(patch.round), comptime!(patch.round / 4 * pairs * fields));

    let (unit, steps) = (usize::cast_from(UNIT_POS), weight.matrix.inputs.len.div_ceil(STEP));
    let (plane, lane, t) = (unit / PLANE, unit % PLANE, unit % 4);
    let first_band = grid.down() * bands;
    let first_output = grid.across() * comptime!(patch.outputs())
        + plane / splits * comptime!(pairs * PAIR)
        + lane / 4 * 4;

    let table = byte_table(tiling, abilities);
    let mut exchange = exchange(units, mma);
    let mut shared = Shared::<[Four<f32>]>::new_slice(comptime!(decoded_by_lane.max(2) * units));
    let mut totals = zeroed::<f32>(comptime!(pairs * bands * 2));

    for pass in 0..steps.div_ceil(comptime!(round * splits)) {
        let slot = (pass * splits + plane % splits) * round;
        let first = first_step(slot, steps, round);
        let mut codes = Array::<Four<u32>>::new(comptime!(round * pairs * vectors));
        #[unroll]
        for at in 0..comptime!(round * pairs * vectors) {
            let output = weight.within(first_output + comptime!(at / vectors % pairs * PAIR));
            let later = comptime!(at / vectors / pairs);
            codes[at] = weight.codes(output, first, later, t, comptime!(at % vectors));
        }
        let mut own = Array::<Four<f32>>::new(decoded_by_lane);
        #[unroll]
        for at in 0..decoded_by_lane {
            let output = weight.within(first_output + comptime!(at / fields % pairs * PAIR));
            own[at] = weight.number(
                output,
                first + t + comptime!(at / fields / pairs * 4),
                comptime!(at % fields),
            );
        }
        sync_lanes(mma);
        #[unroll]
        for at in 0..decoded_by_lane {
            shared[at * units + unit] = own[at];
        }
        sync_lanes(mma);

        #[unroll(unrolled)]
        for step in 0..round {
            #[unroll]
            for pair in 0..pairs {
                let at = (step * pairs + pair) * vectors;
                let quads = unpack(codes[at], codes[at + vectors - 1], &table, tiling, abilities);
                let decoded = (step / 4 * pairs + pair) * fields * units + unit - t + step % 4;
                #[unroll(unrolled)]
                for band in 0..bands {
                    let place =
                        min(first_band + band, (extent.rows - 1) / BAND) * extent.pitch + slot;
                    let of_rows = base(place * comptime!(NUMBERS * BAND / 4) + 2 * t)
                        + step * comptime!(NUMBERS * BAND / 4);
                    #[unroll]
                    for group in 0..groups {
                        let mut activations = bytes[base(place * PLANE + lane) + step * PLANE];
                        if comptime!(groups > 1) {
                            activations.insert(comptime!(1 - group), 0u32);
                        }
                        let rows =
                            pair_by_band(&quads, activations, numbers[of_rows], &mut exchange, mma);
                        #[unroll]
                        for row in 0..2usize {
                            let total = (pair * bands + band) * 2 + row;
                            let scale = shared[decoded + group * units];
                            totals[total] = fma(rows[row], scale, totals[total]);
                            if comptime!(tiling.spec.minimum) {
                                let minimum = shared[decoded + (groups + group) * units];
                                let sum = Four::new(
                                    -numbers[of_rows + 1].extract(comptime!(2 * group + row)),
                                );
                                totals[total] = fma(minimum, sum, totals[total]);
                            }
                        }
                    }
                }
            }
        }
    }

    if comptime!(!tiling.fp8) {
        let (first_row, mut count) = (first_band * BAND + 2 * t, 0usize);
        #[unroll]
        for own in 0..comptime!(2 * bands) {
            count += count_outliers(
                outliers,
                extent.rows,
                first_row + comptime!(own / 2 * BAND + own % 2),
            );
        }
        // One copy of the decoder serves every total, which only a constant may index.
        for at in 0..select(count > 0, comptime!(pairs * bands * 2).runtime(), 0usize) {
            let output = weight.within(first_output + at / 2 / bands * PAIR);
            let row = first_row + at / 2 % bands * BAND + at % 2;
            let sum = outlier_products(
                weight,
                &table,
                outliers,
                extent.rows,
                row,
                output,
                plane % splits,
                splits,
            );
            #[unroll]
            for total in 0..comptime!(pairs * bands * 2) {
                totals[total] += select(at == total, sum, Four::new(0f32));
            }
        }
    }

    #[unroll(unrolled)]
    for part in 0..comptime!(pairs * bands) {
        let output = first_output + part / bands * PAIR;
        let first_row = (first_band + part % bands) * BAND + 2 * t;
        let worth = Four::new(comptime!(tiling.unit()));
        let (even, odd) = (totals[2 * part] * worth, totals[2 * part + 1] * worth);
        write_rows::<F>(out, &extent, &mut shared, first_row, output, even, odd, splits);
    }
}
