//! The product of many rows on the matrix units of any maker, through CubeCL's cooperative matrices.
//!
//! ```text
//! a cube takes two squares of outputs, and up to 128 rows
//!     for each 64 inputs:
//!         half of the units decode the squares, and the others copy the activations
//!         each plane: add the products of one square with its share of the rows and outputs
//!     pass each fragment of sums through shared memory, to write those that exist
//! ```

use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;

use super::octets::{codes_of_side, level_table};
use super::square::{OCTETS, SIDE, Share, Spacing};
use super::twins::Twins;
use crate::cube::launch::UNITS;
use crate::cube::matmul::band::{Extent, Four};
use crate::cube::matmul::grid::Grid;
use crate::cube::matmul::tiled::output::write;
use crate::cube::matmul::tiled::weight::Weight;

/// The octets from one row of activations to the next.
pub const PITCH: usize = Spacing::Padded.pitch();

/// The units that decode.
const DECODERS: usize = UNITS / 2;

/// What a cube takes, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cooperative {
    pub rows: usize,
    /// The rows, the outputs and the inputs of the device's instruction.
    pub fragment: (usize, usize, usize),
    /// The units of a plane.
    pub plane: usize,
}

impl Cooperative {
    pub const OUTPUTS: usize = 2 * SIDE;

    /// The largest patch for an instruction that fits in so much shared memory.
    pub fn fitting(fragment: (usize, usize, usize), plane: usize, bytes: usize) -> Option<Self> {
        let (m, n, k) = fragment;
        let divides = [n, k].iter().all(|&len| len >= 8 && SIDE.is_multiple_of(len));
        let fits = |patch: &Self| {
            let (stage, sums) =
                (16 * PITCH * (Self::OUTPUTS + patch.rows), 4 * UNITS / plane * m * n);
            let [down, across] = patch.planes();
            let is_even = patch.rows.is_multiple_of(down * m) && SIDE.is_multiple_of(across * n);
            divides && is_even && stage + sums + 64 <= bytes
        };
        [128, 64, 32].map(|rows| Self { rows, fragment, plane }).into_iter().find(fits)
    }

    /// The planes of one square, along its rows and along its outputs.
    fn planes(self) -> [usize; 2] {
        let all = UNITS / 2 / self.plane;
        let down = all.min(self.rows / self.fragment.0).max(1);
        [down, all / down]
    }
}

/// Fills shared memory with the squares of a stage, and then its activations.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn stage<S: Float, E: Scalar, N: Size>(
    weight: &Weight<S>,
    input: &[Vector<E, N>],
    table: &Shared<[u32]>,
    shared: &mut Shared<[Vector<E, N>]>,
    extent: &Extent,
    grid: &Grid,
    stage: usize,
    #[comptime] rows: usize,
    #[comptime] spacing: Spacing,
    #[comptime] transposed: bool,
    #[comptime] twins: Twins,
) {
    let unit = usize::cast_from(UNIT_POS);
    sync_cube();
    if unit < DECODERS {
        let (square, side) = (unit / 64, unit / 32 % 2);
        let share = Share::new(weight, grid.across() * 2 + square, stage, unit % 32, transposed);
        let mut codes = codes_of_side(weight, share.output, share.step, 0usize, side);
        let (numbers, first) =
            (share.numbers(weight, twins), square * comptime!(SIDE * spacing.pitch()));
        share.write(weight, &mut codes, &numbers, table, shared, first, side, spacing, twins);
    } else {
        #[unroll]
        for pass in 0..comptime!(rows * OCTETS / DECODERS) {
            let row = (unit - DECODERS) / OCTETS + comptime!(pass * DECODERS / OCTETS);
            let start = min(grid.down() * rows + row, extent.rows - 1) * (extent.pitch / 8);
            shared[(Cooperative::OUTPUTS + row) * PITCH + unit % OCTETS] =
                input[start + stage * OCTETS + unit % OCTETS];
        }
    }
    sync_cube();
}

#[cube]
fn load<H: Float>(
    shared: &[Vector<H, Const<8>>],
    #[comptime] ident: MatrixIdent,
    #[comptime] by_columns: bool,
    #[comptime] patch: Cooperative,
) -> Matrix<H> {
    let (m, n, k) = comptime!(patch.fragment);
    let layout =
        comptime!(if by_columns { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor });
    // SAFETY: the next line fills it.
    let mut matrix = unsafe { Matrix::<H>::uninitialized(ident, m, n, k, layout) };
    cmma::load(&mut matrix, shared, comptime!(8 * PITCH as u32));
    matrix
}

/// The input's rows are whole stages, and those of `out` whole vectors.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn by_cooperation<F: Float, H: Float, S: Float>(
    weight: &Weight<S>,
    input: &[Vector<H, Const<8>>],
    out: &mut [Four<F>],
    extent: Extent,
    grid: Grid,
    #[comptime] patch: Cooperative,
    #[comptime] transposed: bool,
    #[comptime] twins: Twins,
    #[define(F)] _dtype: ElemType,
    #[define(H)] _operand: ElemType,
    #[define(S)] _half: ElemType,
) {
    let (m, n, k) = comptime!(patch.fragment);
    let (rows, lanes, spacing) =
        (comptime!(patch.rows), comptime!(patch.plane), comptime!(Spacing::Padded));
    let (tall, wide) = (comptime!(patch.planes()[0]), comptime!(patch.planes()[1]));
    let (down, across) = (comptime!(rows / tall / m), comptime!(SIDE / wide / n));
    let unit = usize::cast_from(UNIT_POS);
    let (square, plane) = (unit / lanes % 2, unit / lanes / 2);
    let (first_row, first_output) =
        (plane % tall * comptime!(down * m), plane / tall * comptime!(across * n));

    let len = comptime!((Cooperative::OUTPUTS + rows) * PITCH);
    let mut shared = Shared::<[Vector<H, Const<8>>]>::new_aligned_slice(len, 32usize);
    let table = level_table(comptime!(weight.tiling), comptime!(weight.abilities), twins);
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..comptime!(down * across) {
        let (ident, layout) = (comptime!(MatrixIdent::Accumulator), MatrixLayout::Undefined);
        sums.push(Matrix::<f32>::from_value(ident, m, n, k, layout, 0f32));
    }

    for at in 0..extent.pitch / SIDE {
        stage(
            weight,
            input,
            &table,
            &mut shared,
            &extent,
            &grid,
            at,
            rows,
            spacing,
            transposed,
            twins,
        );
        #[unroll]
        for part in 0..comptime!(SIDE / k) {
            let mut activations = Sequence::<Matrix<H>>::new();
            #[unroll]
            for row in 0..down {
                let first = (Cooperative::OUTPUTS + first_row + row * m) * PITCH + part * k / 8;
                activations.push(load(&shared[first..len], MatrixIdent::A, false, patch));
            }
            #[unroll]
            for column in 0..across {
                let (output, input) = (first_output + column * n, part * k);
                let within = if transposed {
                    input * PITCH + output / 8
                } else {
                    output * PITCH + input / 8
                };
                let first = square * SIDE * PITCH + within;
                let weights =
                    load(&shared[first..len], MatrixIdent::B, comptime!(!transposed), patch);
                #[unroll]
                for row in 0..down {
                    let sum = &sums[comptime!(row * across + column)];
                    cmma::execute(&activations[row], &weights, sum, sum);
                }
            }
        }
    }

    let fours = comptime!(m * n / 4);
    let mut done =
        Shared::<[Four<f32>]>::new_aligned_slice(comptime!(UNITS / lanes * fours), 32usize);
    let own = unit / lanes * fours;
    #[unroll]
    for at in 0..comptime!(down * across) {
        sync_cube();
        cmma::store(
            &mut done[own..own + fours],
            &sums[at],
            comptime!(n as u32),
            MatrixLayout::RowMajor,
        );
        sync_cube();
        for four in range_stepped(unit % lanes, fours, lanes) {
            let row = grid.down() * rows + first_row + comptime!(at / across * m) + 4 * four / n;
            let output = (grid.across() * 2 + square) * SIDE
                + first_output
                + comptime!(at % across * n)
                + 4 * four % n;
            write::<F>(out, &extent, row, output, done[own + four]);
        }
    }
}
