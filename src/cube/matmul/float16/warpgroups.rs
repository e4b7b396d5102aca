//! The product of many rows on Hopper, whose matrix units read both operands from shared memory.
//!
//! ```text
//! a cube takes one or two squares of outputs, and up to 256 rows
//!     each decoding plane, for every few stages of 64 inputs:
//!         ask for its square's codes, and wait until the stage's memory is empty
//!         have the copy engine fetch the activations, decode the square, and mark the stage full
//!     each warpgroup, for every stage:
//!         wait until it is full, start its products, and mark each stage as empty once they end
//!     pass the sums through shared memory, to write whole rows
//! ```

use cubecl::prelude::barrier::Barrier;
use cubecl::prelude::*;
use cubecl::wgmma::{Accumulator, Major, MatrixDescriptor, Swizzle, WgmmaTileLayout};

use super::octets::level_table;
use super::ring::Ring;
use super::square::{OCTETS, SIDE, Share, Spacing};
use super::twins::Twins;
use super::wgmma;
use crate::cube::matmul::band::{Extent, Four};
use crate::cube::matmul::grid::Grid;
use crate::cube::matmul::tiled::mma::PLANE;
use crate::cube::matmul::tiled::output::write;
use crate::cube::matmul::tiled::weight::{Weight, base};

/// The planes that multiply a square together.
const GROUP: usize = 4;

/// The shared memory of a cube, less some for its barriers and its table.
const STAGE_BYTES: usize = 224 << 10;

type Octet<H> = Vector<H, Const<8>>;

/// What a cube takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Warpgroups {
    /// Each has a warpgroup.
    pub squares: usize,
    pub rows: usize,
    /// Whether the instruction is inline PTX.
    pub inline: bool,
}

impl Warpgroups {
    pub fn outputs(self) -> usize {
        SIDE * self.squares
    }

    /// The octets of a stage: its squares, and then its activations.
    fn stage(self) -> usize {
        (self.outputs() + self.rows) * OCTETS
    }

    fn stages(self) -> usize {
        (STAGE_BYTES / (16 * self.stage())).min(8) / self.squares * self.squares
    }

    pub fn units(self) -> usize {
        PLANE * (GROUP * self.squares + self.stages())
    }

    /// The sums from one row to the next in shared memory. The spare ones spread the rows over the banks.
    fn pitch(self) -> usize {
        self.outputs() + 4
    }
}

/// There are as many decoding planes as stages, so each always fills the same few. No plane can then
/// run a whole phase of a barrier ahead.
#[cube]
#[allow(clippy::too_many_arguments)]
fn decode<H: Float, S: Float>(
    weight: &Weight<S>,
    input: &TensorMap<H, Tiled>,
    table: &Shared<[u32]>,
    shared: &mut Shared<[Octet<H>]>,
    ring: &Ring,
    grid: &Grid,
    plane: usize,
    count: usize,
    #[comptime] patch: Warpgroups,
    #[comptime] transposed: bool,
    #[comptime] twins: Twins,
) {
    let (squares, stages) = (comptime!(patch.squares), comptime!(patch.stages()));
    let (lane, square) = (usize::cast_from(UNIT_POS) % PLANE, plane % squares);
    let mut stage = plane / squares;
    while stage < count {
        let share = Share::new(weight, grid.across() * squares + square, stage, lane, transposed);
        let codes = weight.codes_of_step(share.output, share.step);
        let numbers = share.numbers(weight, twins);

        let place = stage % stages;
        ring.wait_until_empty(stage / stages, place);
        let start = place * comptime!(patch.stage());
        if square == 0 && lane == 0 {
            let (from, to) = (comptime!(patch.outputs() * OCTETS), comptime!(patch.stage()));
            let (row, bytes) =
                (grid.down() * comptime!(patch.rows), comptime!(16 * (to - from) as u32));
            ring.fetch(
                place,
                input,
                row,
                stage * SIDE,
                &mut shared[start + from..start + to],
                bytes,
            );
        }
        let (first, spacing) = (start + square * SIDE * OCTETS, comptime!(Spacing::Swizzled));
        #[unroll]
        for side in 0..2usize {
            let len = comptime!(2 * weight.tiling.vectors());
            let mut own = Array::<Four<u32>>::new(len);
            #[unroll]
            for at in 0..len {
                own[at] = codes[comptime!(side * len + at)];
            }
            share.write(weight, &mut own, &numbers, table, shared, first, side, spacing, twins);
        }
        ring.mark_full(place);
        stage += comptime!(stages / squares);
    }
}

/// Gives a unit's sums, in the instruction's order.
#[cube]
fn multiply<H: Float>(
    shared: &Shared<[Octet<H>]>,
    ring: &Ring,
    square: usize,
    count: usize,
    #[comptime] patch: Warpgroups,
    #[comptime] transposed: bool,
    #[comptime] twins: Twins,
) -> Array<f32> {
    let (rows, stages, len) =
        (comptime!(patch.rows), comptime!(patch.stages()), comptime!(patch.stage()));
    let (weights, activations) = (square * SIDE * OCTETS, comptime!(patch.outputs() * OCTETS));
    let mut sums = Array::<f32>::new(comptime!(rows / 2));
    if comptime!(patch.inline) {
        let origin = wgmma::descriptor::<Octet<H>>(shared);
        wgmma::clear(comptime!(rows / 2));
        for stage in 0..max(count, 1) {
            ring.wait_until_full(stage / stages, stage % stages);
            let a = origin + u64::cast_from(stage % stages * len + weights);
            let b = origin + u64::cast_from(stage % stages * len + activations);
            wgmma::multiply(a, b, rows, transposed, comptime!(twins.float));
            if stage > 0 {
                ring.mark_empty((stage - 1) % stages);
            }
        }
        wgmma::finish();
        #[unroll]
        for at in 0..comptime!(rows / 2) {
            sums[at] = wgmma::sum(at);
        }
    } else {
        let of_rows =
            comptime!(WgmmaTileLayout { major: Major::K, swizzle: Swizzle::B128, rows, k: SIDE });
        let major = comptime!(if transposed { Major::MN } else { Major::K });
        let of_square = comptime!(WgmmaTileLayout { major, rows: SIDE, ..of_rows });
        let totals = Accumulator::<f32>::new(rows);
        for lap in 0..max(count.div_ceil(stages), 1) {
            // With constant places, no branch has to find a barrier.
            #[unroll]
            for place in 0..stages {
                if place == 0 || lap * stages + place < count {
                    ring.wait_until_full(lap, place);
                    let stage = &shared[place * len..(place + 1) * len];
                    let a = MatrixDescriptor::new(&stage[weights..len], of_square);
                    let b = MatrixDescriptor::new(&stage[activations..len], of_rows);
                    // Only starting puts a fence before the products, so they cannot run on into the next stage.
                    let mut running = totals.clone().start();
                    #[unroll]
                    for part in 0..4usize {
                        running.execute(&a.at(0usize, 16 * part), &b.at(0usize, 16 * part));
                    }
                    running.wait();
                    ring.mark_empty(place);
                }
            }
        }
        #[unroll]
        for at in 0..comptime!(rows / 2) {
            sums[at] = totals.get(at);
        }
    }
    sums
}

/// The extent's pitch is the length of a sum. The rows of `out` are whole vectors.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn by_warpgroups<F: Float, H: Float, S: Float>(
    weight: &Weight<S>,
    input: &TensorMap<H, Tiled>,
    out: &mut [Four<F>],
    extent: Extent,
    grid: Grid,
    #[comptime] patch: Warpgroups,
    #[comptime] transposed: bool,
    #[comptime] twins: Twins,
    #[define(F)] _dtype: ElemType,
    #[define(H)] _operand: ElemType,
    #[define(S)] _half: ElemType,
) {
    if comptime!(patch.inline) {
        wgmma::declare(comptime!(patch.rows / 2));
    }
    let (stages, multiplying) = (comptime!(patch.stages()), comptime!(GROUP * patch.squares));
    let mut shared =
        Shared::<[Octet<H>]>::new_aligned_slice(comptime!(stages * patch.stage()), 1024usize);
    let table = level_table(comptime!(weight.tiling), comptime!(weight.abilities), twins);
    let ring = Ring::new(stages, comptime!(patch.squares), multiplying, comptime!(patch.inline));
    let all_done = Barrier::shared_uninit();
    if UNIT_POS == 0 {
        all_done.init_manual(comptime!((PLANE * multiplying) as u32));
        sync_async_proxy_shared();
    }
    sync_cube();

    let (unit, count) = (usize::cast_from(UNIT_POS), extent.pitch.div_ceil(SIDE));
    // The broadcast shows the compiler that a plane agrees, so descriptors stay in its shared registers.
    let plane = usize::cast_from(plane_broadcast(UNIT_POS / comptime!(PLANE as u32), 0u32));
    let pitch = comptime!(patch.pitch());
    if plane < multiplying {
        let sums = multiply(&shared, &ring, plane / GROUP, count, patch, transposed, twins);
        all_done.arrive_and_wait();
        let first = base(unit % 4 * 2 * pitch + plane * 16 + unit % PLANE / 4);
        let words = shared.as_mut_slice().with_vector_size_mut::<Const<2>>();
        #[unroll]
        for at in 0..comptime!(patch.rows / 2) {
            let later = comptime!((at / 4 * 8 + at % 2) * pitch + at / 2 % 2 * 8);
            words[first + later] = Vector::reinterpret(sums[at]);
        }
    } else {
        let plane = plane - multiplying;
        decode(
            weight,
            input,
            &table,
            &mut shared,
            &ring,
            &grid,
            plane,
            count,
            patch,
            transposed,
            twins,
        );
    }
    sync_cube();

    let fours = comptime!(patch.outputs() / 4);
    for at in range_stepped(unit, comptime!(patch.rows * fours), comptime!(patch.units())) {
        let (row, four) = (at / fours, at % fours);
        let sums = Four::<f32>::reinterpret(shared[row * comptime!(pitch / 4) + four]);
        let output = grid.across() * comptime!(patch.outputs()) + 4 * four;
        write::<F>(out, &extent, grid.down() * comptime!(patch.rows) + row, output, sums);
    }
}
