//! Decodes a *square* of a weight, 64 rows by two steps, into shared memory.
//!
//! A square lies as the weight does, whichever of its axes the product sums over. Matrix units read
//! 16-bit operands either way round, so the backward product costs what the forward one does.

use burn_quant_kernels::format::STEP;
use cubecl::prelude::*;

use super::octets::{NUMBERS, numbers_of_step, octets};
use super::twins::Twins;
use crate::cube::matmul::band::Four;
use crate::cube::matmul::tiled::weight::Weight;

pub const SIDE: usize = 2 * STEP;

/// The octets in a row.
pub const OCTETS: usize = SIDE / 8;

/// How the rows of a square keep clear of each other's memory banks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Spacing {
    /// An octet's place is its own number, XOR its row's. NVIDIA calls it the 128-byte swizzle.
    Swizzled,
    /// Each row ends in a spare octet.
    Padded,
}

impl Spacing {
    /// The octets from one row to the next.
    pub const fn pitch(self) -> usize {
        OCTETS + matches!(self, Self::Padded) as usize
    }
}

/// The part of a square that one of 32 units decodes: a step of four rows.
#[derive(CubeType)]
pub struct Share {
    /// Where it lies in the weight, or a place that exists if it lies beyond.
    pub output: usize,
    pub step: usize,
    /// The rows that exist.
    kept: Four<bool>,
    unit: usize,
}

#[cube]
impl Share {
    /// The square starts `across` squares along the product's outputs, and `along` squares along its sums.
    pub fn new<S: Float>(
        weight: &Weight<S>,
        across: usize,
        along: usize,
        unit: usize,
        #[comptime] transposed: bool,
    ) -> Share {
        let output = if transposed { along } else { across } * SIDE + unit % 16 * 4;
        let step = if transposed { across } else { along } * 2 + unit / 16;
        let (steps, mut kept) = (weight.matrix.inputs.len.div_ceil(STEP), Four::<bool>::empty());
        #[unroll]
        for lane in 0..4usize {
            kept.insert(lane, step < steps && output + lane < weight.matrix.outputs.len);
        }
        Share { output: weight.within(output), step: min(step, steps - 1), kept, unit }
    }

    /// Units take their four rows in different orders, so that eight of them write to eight banks.
    fn order(&self) -> usize {
        self.unit / 2 % 4
    }

    fn reorder(&self, vectors: &mut Array<Four<u32>>, #[comptime] len: usize) {
        #[unroll]
        for at in 0..comptime!(2 * len) {
            let (vector, bit) = (vectors[comptime!(at / 2)], comptime!(1usize << (at % 2)));
            let mut swapped = Four::<u32>::empty();
            #[unroll]
            for lane in 0..4usize {
                swapped.insert(lane, vector.extract(comptime!(lane ^ bit)));
            }
            let swaps = Four::new(self.order() & bit != 0);
            vectors[comptime!(at / 2)] = select_many(swaps, swapped, vector);
        }
    }

    pub fn numbers<S: Float>(
        &self,
        weight: &Weight<S>,
        #[comptime] twins: Twins,
    ) -> Array<Four<u32>> {
        let mut numbers = numbers_of_step(weight, self.output, self.step, self.kept, twins);
        self.reorder(&mut numbers, comptime!(NUMBERS * weight.tiling.groups()));
        numbers
    }

    /// Writes one side into the square that starts at octet `first`, which is a multiple of 64 if it is swizzled.
    #[allow(clippy::too_many_arguments)]
    pub fn write<S: Float, E: Scalar, N: Size>(
        &self,
        weight: &Weight<S>,
        codes: &mut Array<Four<u32>>,
        numbers: &Array<Four<u32>>,
        table: &Shared<[u32]>,
        shared: &mut Shared<[Vector<E, N>]>,
        first: usize,
        side: usize,
        #[comptime] spacing: Spacing,
        #[comptime] twins: Twins,
    ) {
        let (tiling, abilities) = (comptime!(weight.tiling), comptime!(weight.abilities));
        self.reorder(codes, comptime!(2 * tiling.vectors()));
        let octets = octets(&*codes, numbers, table, tiling, abilities, twins);
        let (row, column) = (self.unit % 16 * 4 + self.order(), self.unit / 16 * 4 + side);
        #[unroll]
        for at in 0..8usize {
            let (lane, later) = (comptime!(at % 4), comptime!(at / 4 * 2));
            let place = match spacing {
                Spacing::Swizzled => {
                    (first + row * OCTETS + (column ^ (row % 8)))
                        ^ comptime!(lane * OCTETS + (later ^ lane))
                }
                Spacing::Padded => {
                    first + (row ^ lane) * comptime!(spacing.pitch()) + column + later
                }
            };
            shared[place] = Vector::<E, N>::reinterpret(octets[at]);
        }
    }
}
