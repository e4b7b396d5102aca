//! NVIDIA's `mma.m16n8k32`: a plane of 32 lanes multiplies 16 outputs by 8 rows over one step.
//!
//! With `g = lane / 4` and `t = lane % 4`, as the PTX manual has it:
//!
//! ```text
//! a: quad t of outputs g and g + 8, then quad t + 4 of both
//! b: quads t and t + 4 of row g
//! the result: rows 2t and 2t + 1 of output g, then of output g + 8
//! ```

use cubecl::cmma::MmaDefinition;
use cubecl::e4m3;
use cubecl::prelude::*;

use super::rounding::NO_FRACTION;
use crate::cube::matmul::band::{Four, Two};
use crate::cube::numbers::{Minifloat, signed_field, widen};

pub const PLANE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mma {
    pub fp8: bool,
    /// If not, operands pass through shared memory, and the whole cube must make each call together.
    pub native: bool,
}

/// The shared memory that [`products`] needs.
#[cube]
pub fn exchange(#[comptime] units: usize, #[comptime] mma: Mma) -> Shared<[Four<u32>]> {
    Shared::<[Four<u32>]>::new_slice(comptime!(if mma.native { 1 } else { 2 * units }))
}

/// Lets the lanes of a plane see each other's writes.
#[cube]
pub fn sync_lanes(#[comptime] mma: Mma) {
    if comptime!(mma.native) {
        sync_plane();
    } else {
        sync_cube();
    }
}

/// The four dot products, each times its row's scale. `scales` are the first four numbers of the two rows.
#[cube]
pub fn products(
    a: Four<u32>,
    b: Two<u32>,
    scales: Four<f32>,
    exchange: &mut Shared<[Four<u32>]>,
    #[comptime] mma: Mma,
) -> Four<f32> {
    let (mut scale, mut offset) = (Four::<f32>::empty(), Four::<f32>::empty());
    #[unroll]
    for cell in 0..4usize {
        scale.insert(cell, scales.extract(comptime!(cell % 2)));
        offset.insert(cell, scales.extract(comptime!(2 + cell % 2)));
    }
    if comptime!(!mma.native && mma.fp8) {
        emulated(a, b, exchange, true) * scale
    } else if comptime!(!mma.native) {
        // Without a fused product, the way below would lose the sum. This still reads both numbers.
        emulated(a, b, exchange, false)
            * (scale + offset / Four::new(comptime!(-NO_FRACTION)))
            * Four::new(0.5f32)
    } else if comptime!(mma.fp8) {
        instruction::<e4m3, Const<4>, f32>(a, b, Four::new(0f32)) * scale
    } else {
        // A sum that starts at these bits reads as a float, so one `fma` converts and scales it.
        let start = Four::new(comptime!(NO_FRACTION.to_bits() as i32));
        let raised = instruction::<i8, Const<4>, i32>(a, b, start);
        fma(Four::<f32>::reinterpret(raised), scale, offset)
    }
}

/// Adds to `start`. A word holds `N` operands.
#[cube]
pub fn instruction<B: Scalar, N: Size, S: Numeric>(
    a: Four<u32>,
    b: Two<u32>,
    start: Four<S>,
) -> Four<S> {
    let mut left = Array::<Vector<B, N>>::new(4usize);
    let (mut right, mut starts) =
        (Array::<Vector<B, N>>::new(2usize), Array::<Two<S>>::new(2usize));
    #[unroll]
    for register in 0..4usize {
        left[register] = Vector::<B, N>::reinterpret(a.extract(register));
    }
    #[unroll]
    for register in 0..2usize {
        right[register] = Vector::<B, N>::reinterpret(b.extract(register));
        let mut two = Two::new(start.extract(comptime!(2 * register)));
        two.insert(1usize, start.extract(comptime!(2 * register + 1)));
        starts[register] = two;
    }
    let in_word = N::value();
    let definition = MmaDefinition::<B, B, S>::new(16usize, 8usize, comptime!(8 * in_word));
    let sums = definition.execute(&left, &right, &starts);
    let mut result = Four::<S>::empty();
    #[unroll]
    for cell in 0..4usize {
        result.insert(cell, sums[comptime!(cell / 2)].extract(comptime!(cell % 2)));
    }
    result
}

/// Shows each lane's operands to the others: its `a`, and then its `b`.
#[cube]
pub fn share(a: Four<u32>, b: Two<u32>, exchange: &mut Shared<[Four<u32>]>) {
    let (unit, mut own) = (usize::cast_from(UNIT_POS), Four::new(b.extract(0usize)));
    own.insert(1usize, b.extract(1usize));
    sync_cube();
    exchange[2 * unit] = a;
    exchange[2 * unit + 1] = own;
    sync_cube();
}

#[cube]
fn value_of(word: u32, byte: u32, #[comptime] fp8: bool) -> f32 {
    if fp8 {
        widen(word >> (8 * byte), Minifloat::E4M3)
    } else {
        signed_field(word, 8 * byte, 8u32)
    }
}

#[cube]
fn emulated(
    a: Four<u32>,
    b: Two<u32>,
    exchange: &mut Shared<[Four<u32>]>,
    #[comptime] fp8: bool,
) -> Four<f32> {
    share(a, b, exchange);
    let unit = usize::cast_from(UNIT_POS);
    let (plane, mut sums) = (unit / PLANE * PLANE, Four::new(0f32));
    for at in 0..16usize {
        let (t, byte) = (at / 4, u32::cast_from(at % 4));
        let a = exchange[2 * (unit / 4 * 4 + t)];
        #[unroll]
        for cell in 0..4usize {
            let row = 2 * (unit % 4) + comptime!(cell % 2);
            let b = exchange[2 * (plane + 4 * row + t) + 1];
            let mut sum = sums.extract(cell);
            #[unroll]
            for half in 0..2usize {
                sum += value_of(a.extract(comptime!(2 * half + cell / 2)), byte, fp8)
                    * value_of(b.extract(half), byte, fp8);
            }
            sums.insert(cell, sum);
        }
    }
    sums
}
