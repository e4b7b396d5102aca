//! Unpacks codes into the bytes that dot-product instructions take.

use burn_quant_kernels::format::Spec;
use cubecl::gpu_asm;
use cubecl::prelude::*;

use super::abilities::{Abilities, Support};
use super::tiling::Tiling;
use crate::cube::family::block::{linear_offset, table_word};
use crate::cube::matmul::band::Four;
use crate::cube::matmul::quarter::{byte_of, look_up, shared_table};

/// The table that [`unpack`] takes. Every unit of the cube must call it.
#[cube]
pub fn byte_table(#[comptime] tiling: Tiling, #[comptime] abilities: Abilities) -> Shared<[u32]> {
    let needed = comptime!(abilities.permute == Support::Absent);
    shared_table(comptime!(if needed { tiling.spec } else { Spec::of_codes(4) }), true)
}

/// Two quads of each of four outputs, from the vectors of [`Weight::codes`](super::weight::Weight::codes).
///
/// Where there is one vector, both arguments are that.
#[cube]
pub fn unpack(
    low: Four<u32>,
    high: Four<u32>,
    table: &Shared<[u32]>,
    #[comptime] tiling: Tiling,
    #[comptime] abilities: Abilities,
) -> Array<Four<u32>> {
    let (spec, raise) = (comptime!(tiling.spec), comptime!(tiling.raise()));
    let is_table = comptime!(linear_offset(spec).is_none());
    let mut quads = Array::<Four<u32>>::new(2usize);
    if comptime!(is_table && abilities.permute != Support::Absent) {
        let (mut first, mut second) = (Four::<u32>::empty(), Four::<u32>::empty());
        #[unroll]
        for lane in 0..4usize {
            let (codes, how) = (low.extract(lane), comptime!(abilities.permute));
            let levels = comptime!(core::array::from_fn(|word| table_word(spec, word)));
            let (even, odd) = (nibbles(codes, levels, how), nibbles(codes >> 16, levels, how));
            first.insert(lane, permute(even, odd, 0x6420u32, how));
            second.insert(lane, permute(even, odd, 0x7531u32, how));
        }
        quads[0] = first;
        quads[1] = second;
    } else {
        #[unroll]
        for half in 0..2usize {
            let mut bytes = unsigned_codes(low, high, half, spec, raise);
            if is_table {
                let codes = bytes;
                bytes = Four::new(0u32);
                #[unroll]
                for byte in 0..4usize {
                    bytes |= look_up(table, byte_of(codes, byte))
                        << Four::new(comptime!(8 * byte as u32));
                }
            } else if comptime!(linear_offset(spec) != Some(0)) {
                bytes ^= Four::new(0x8080_8080u32);
            }
            quads[half] = bytes;
        }
    }
    quads
}

/// The codes of one of the two quads, a byte each, from bit `raise` up.
#[cube]
pub fn unsigned_codes(
    low: Four<u32>,
    high: Four<u32>,
    #[comptime] half: usize,
    #[comptime] spec: Spec,
    #[comptime] raise: usize,
) -> Four<u32> {
    let mut bytes = if comptime!(half == 0) { low } else { high };
    if comptime!(spec.bits < 8) {
        bytes = plane(low, half, comptime!(spec.planes().0), raise);
        if comptime!(spec.planes().1 > 0) {
            let above = comptime!(raise + spec.planes().0);
            bytes |= plane(high, half, comptime!(spec.planes().1), above);
        }
    }
    bytes
}

/// A half's `bits` of each byte, moved to start at bit `to`.
#[cube]
fn plane(
    codes: Four<u32>,
    #[comptime] half: usize,
    #[comptime] bits: usize,
    #[comptime] to: usize,
) -> Four<u32> {
    let moved = codes << Four::new(comptime!(to.saturating_sub(4 * half) as u32))
        >> Four::new(comptime!((4 * half).saturating_sub(to) as u32));
    moved & Four::new(comptime!((((1u32 << bits) - 1) << to) * 0x0101_0101))
}

/// The bytes of a `table` that the four lowest nibbles pick. An instruction reaches eight entries, so each half of the table gets one.
#[cube]
pub fn nibbles(codes: u32, #[comptime] table: [u32; 4], #[comptime] how: Support) -> u32 {
    let mut halves = Array::<u32>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        halves[half] = permute(
            comptime!(table[2 * half]).runtime(),
            comptime!(table[2 * half + 1]).runtime(),
            codes & 0x7777_7777,
            how,
        );
    }
    permute(halves[0], halves[1], (codes >> 1) & 0x4444 | 0x3210, how)
}

/// Picks four of the eight bytes of `low` and `high`, by the four lowest nibbles of `picks`, each below eight.
#[cube]
#[allow(clippy::identity_op)]
pub fn permute(low: u32, high: u32, picks: u32, #[comptime] how: Support) -> u32 {
    let mut picked = 0u32;
    if comptime!(how == Support::Native) {
        // CubeCL would hand the instruction a variable's address. An operation gives its value.
        let (low, high) = (low | 0, high | 0);
        let bytes: u32;
        gpu_asm!(
            "prmt.b32 {}, {}, {}, {};",
            out(_) bytes, in(_) low, in(_) high, in(_) picks, options(pure, nomem)
        );
        picked = bytes;
    } else {
        #[unroll]
        for byte in 0..4u32 {
            let pick = picks >> (4 * byte);
            let word = select((pick & 4) == 0, low, high);
            picked |= ((word >> (8 * (pick & 3))) & 0xff) << (8 * byte);
        }
    }
    picked
}
