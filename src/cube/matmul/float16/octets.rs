//! Decodes a weight into *octets*: eight neighbouring inputs of one output, as four twins.
//!
//! A step has two sides. Side `s` holds the octets that start at its inputs `8s` and `16 + 8s`, which
//! share their words of codes. A value is `(code - zero) * scale - rest`. The difference is exact,
//! and `rest` is at most half a scale, so even a weight near zero keeps its relative precision.

use burn_quant_kernels::format::absmax::FloatLevels;
use cubecl::prelude::*;

use super::twins::{Float16, Op, Twins, apply, doubled, twin_of};
use crate::cube::family::block::linear_offset;
use crate::cube::matmul::band::{Four, Two};
use crate::cube::matmul::tiled::abilities::{Abilities, Support};
use crate::cube::matmul::tiled::bytes::{nibbles, permute, unsigned_codes};
use crate::cube::matmul::tiled::tiling::Tiling;
use crate::cube::matmul::tiled::weight::Weight;
use crate::cube::numbers::{Minifloat, widen};
use crate::cube::view::Decoder;

/// The numbers of a group: its scale, its zero and its rest.
pub const NUMBERS: usize = 3;

/// The bits of a table's level.
fn level_bits(tiling: Tiling, code: usize, float: Float16) -> u32 {
    float.bits(match tiling.decoder {
        Decoder::Absmax(_) => FloatLevels::NF4.table()[code],
        _ => tiling.spec.level(code as u8) as f32 * tiling.unit(),
    })
}

/// The low or the high `byte` of each level, four to a word.
fn level_bytes(tiling: Tiling, byte: usize, float: Float16) -> [u32; 4] {
    let of = |code| (level_bits(tiling, code, float) >> (8 * byte)) as u8;
    core::array::from_fn(|word| u32::from_le_bytes(core::array::from_fn(|at| of(4 * word + at))))
}

/// Whether codes have more bits than the type has below [`Float16::whole`].
fn has_wide_codes(tiling: Tiling, float: Float16) -> bool {
    tiling.spec.bits == 8 && float == Float16::BF16 && !tiling.fp8
}

/// What [`floats_of`] gives for a level of zero.
fn origin(tiling: Tiling, float: Float16) -> f32 {
    match linear_offset(tiling.spec) {
        Some(offset) if !has_wide_codes(tiling, float) && !tiling.fp8 => {
            float.whole() + offset as f32
        }
        _ => 0.0,
    }
}

/// The table that [`octets`] takes. Every unit of the cube must call it.
#[cube]
pub fn level_table(
    #[comptime] tiling: Tiling,
    #[comptime] abilities: Abilities,
    #[comptime] twins: Twins,
) -> Shared<[u32]> {
    let mut table = Shared::<[u32]>::new_slice(16usize);
    if comptime!(linear_offset(tiling.spec).is_none() && abilities.permute == Support::Absent) {
        if UNIT_POS == 0 {
            #[unroll]
            for code in 0..16usize {
                table[code] = comptime!(level_bits(tiling, code, twins.float)).runtime();
            }
        }
        sync_cube();
    }
    table
}

/// The codes of one side of step `first + later`, for four outputs.
#[cube]
pub fn codes_of_side<S: Float>(
    weight: &Weight<S>,
    output: usize,
    first: usize,
    #[comptime] later: usize,
    side: usize,
) -> Array<Four<u32>> {
    let vectors = comptime!(weight.tiling.vectors());
    let mut codes = Array::<Four<u32>>::new(comptime!(2 * vectors));
    #[unroll]
    for at in 0..comptime!(2 * vectors) {
        let quad = 2 * side + comptime!(at / vectors);
        codes[at] = weight.codes(output, first, later, quad, comptime!(at % vectors));
    }
    codes
}

/// The numbers of a step, for four outputs. Those that are not `kept` decode to zeros.
#[cube]
pub fn numbers_of_step<S: Float>(
    weight: &Weight<S>,
    output: usize,
    step: usize,
    kept: Four<bool>,
    #[comptime] twins: Twins,
) -> Array<Four<u32>> {
    let (tiling, groups) = (comptime!(weight.tiling), comptime!(weight.tiling.groups()));
    let mut numbers = Array::<Four<u32>>::new(comptime!(NUMBERS * groups));
    #[unroll]
    for group in 0..groups {
        let mut scale = select_many(kept, weight.number(output, step, group), Four::new(0f32));
        // Codes are not raised here, and a table holds its levels' whole worth.
        let unit = comptime!(tiling.unit() * (1 << tiling.raise()) as f32);
        if comptime!(linear_offset(tiling.spec).is_some() && unit != 1.0) {
            scale *= Four::new(unit);
        }
        numbers[NUMBERS * group] = doubled(scale, twins);
        let start = comptime!(origin(tiling, twins.float));
        if comptime!(tiling.spec.minimum) {
            let minimum = weight.number(output, step, comptime!(groups + group));
            let minimum = select_many(kept, minimum, Four::new(0f32));
            let lowest = Four::new(comptime!(tiling.spec.level_range().0 as f32));
            let highest = Four::new(comptime!(tiling.spec.level_range().1 as f32));
            let zero = clamp(minimum * reciprocal(scale), lowest, highest).round();
            numbers[NUMBERS * group + 1] = doubled(zero + Four::new(start), twins);
            numbers[NUMBERS * group + 2] = doubled(minimum - zero * scale, twins);
        } else {
            numbers[NUMBERS * group + 1] = Four::new(comptime!(twins.float.bits(start) * 0x1_0001));
            numbers[NUMBERS * group + 2] = Four::new(0u32);
        }
    }
    numbers
}

/// To twelve bits, which are enough to pick a level. A division would take several times as long.
#[cube]
fn reciprocal(values: Four<f32>) -> Four<f32> {
    let mut estimate =
        Four::<f32>::reinterpret(Four::new(0x7ef3_11c7u32) - Four::<u32>::reinterpret(values));
    #[unroll]
    for _ in 0..2usize {
        estimate *= Four::new(2f32) - values * estimate;
    }
    select_many(values.abs().less_than(&Four::new(1e-37f32)), Four::new(0f32), estimate)
}

/// From the low byte of each half.
#[cube]
fn from_e4m3(bytes: u32, #[comptime] twins: Twins) -> u32 {
    if comptime!(twins.native) {
        // In the type's low exponents a code has its own bits, subnormal or not.
        let (mantissa, bias) =
            comptime!(if twins.float == Float16::F16 { (10u32, 15) } else { (7, 127) });
        let magnitudes = bytes & 0x7f_007f;
        let is_nan = ((magnitudes + 0x1_0001) >> 7) & 0x1_0001;
        let small =
            magnitudes << comptime!(mantissa - 3) | (bytes & 0x80_0080) << 8 | (is_nan * 0x7fff);
        apply(
            small,
            Op::Times,
            comptime!(twins.float.bits(2f32.powi(bias - 7)) * 0x1_0001).runtime(),
            twins,
        )
    } else {
        let mut values = Two::new(widen(bytes, Minifloat::E4M3));
        values.insert(1usize, widen(bytes >> 16, Minifloat::E4M3));
        twin_of(values, twins)
    }
}

/// Two twins from four codes of a byte each, which are above their levels by [`origin`].
#[cube]
fn floats_of(
    codes: u32,
    #[comptime] tiling: Tiling,
    #[comptime] abilities: Abilities,
    #[comptime] twins: Twins,
) -> Two<u32> {
    let (whole, mut floats) = (comptime!(twins.float.bits(twins.float.whole())), Two::empty());
    #[unroll]
    for which in 0..2usize {
        let mut twin = if comptime!(abilities.permute == Support::Absent && abilities.mma) {
            // LLVM makes one `prmt` of a shuffle. WGSL has no bytes to write one with.
            let (from, mut bytes) =
                (Four::<u8>::reinterpret(codes), Four::new(comptime!((whole >> 8) as u8)));
            bytes.insert(0usize, from.extract(comptime!(2 * which)));
            bytes.insert(2usize, from.extract(comptime!(2 * which + 1)));
            u32::reinterpret(bytes)
        } else if comptime!(abilities.permute == Support::Absent) {
            let two = codes >> comptime!(16 * which as u32);
            two & 0xff | (two & 0xff00) << 8 | comptime!(whole * 0x1_0001)
        } else {
            let picks = comptime!(0x5150 + 0x202 * which as u32).runtime();
            permute(codes, whole.runtime(), picks, comptime!(abilities.permute))
        };
        if comptime!(has_wide_codes(tiling, twins.float)) {
            // The top bit lands in the exponent. It picks 128 or 256 to take from the other seven.
            twin = apply(twin & 0xff7f_ff7f, Op::Minus, !twin & 0x80_0080 | 0x4300_4300, twins);
        }
        if comptime!(tiling.fp8) {
            twin = from_e4m3(twin, twins);
        }
        floats.insert(which, twin);
    }
    floats
}

/// The levels of a word's low nibbles as two twins, and then those of its high ones.
#[cube]
fn looked_up(
    codes: u32,
    table: &Shared<[u32]>,
    #[comptime] tiling: Tiling,
    #[comptime] how: Support,
    #[comptime] float: Float16,
) -> Four<u32> {
    let mut levels = Four::<u32>::empty();
    #[unroll]
    for which in 0..2usize {
        let two = codes >> comptime!(16 * which as u32);
        if comptime!(how == Support::Absent) {
            #[unroll]
            for half in 0..2usize {
                let nibbles = two >> comptime!(4 * half as u32);
                let twin = table[usize::cast_from(nibbles & 0xf)]
                    | table[usize::cast_from((nibbles >> 8) & 0xf)] << 16;
                levels.insert(comptime!(2 * half + which), twin);
            }
        } else {
            let low = nibbles(two, comptime!(level_bytes(tiling, 0, float)), how);
            let high = nibbles(two, comptime!(level_bytes(tiling, 1, float)), how);
            levels.insert(which, permute(low, high, 0x6240u32, how));
            levels.insert(comptime!(2 + which), permute(low, high, 0x7351u32, how));
        }
    }
    levels
}

/// The first octet of a side for each of four outputs, and then the second.
#[cube]
pub fn octets(
    codes: &Array<Four<u32>>,
    numbers: &Array<Four<u32>>,
    table: &Shared<[u32]>,
    #[comptime] tiling: Tiling,
    #[comptime] abilities: Abilities,
    #[comptime] twins: Twins,
) -> Array<Four<u32>> {
    let (spec, vectors) = (comptime!(tiling.spec), comptime!(tiling.vectors()));
    // Two twins for each half, output and quad.
    let mut levels = Array::<u32>::new(32usize);
    #[unroll]
    for quad in 0..2usize {
        let (low, high) = (codes[quad * vectors], codes[(quad + 1) * vectors - 1]);
        if comptime!(linear_offset(spec).is_none()) {
            let (how, float) = (comptime!(abilities.permute), comptime!(twins.float));
            #[unroll]
            for lane in 0..4usize {
                let four = looked_up(low.extract(lane), table, tiling, how, float);
                #[unroll]
                for at in 0..4usize {
                    levels[comptime!(at / 2 * 16 + 4 * lane + 2 * quad + at % 2)] =
                        four.extract(at);
                }
            }
        } else {
            #[unroll]
            for half in 0..2usize {
                let bytes = unsigned_codes(low, high, half, spec, 0usize);
                #[unroll]
                for lane in 0..4usize {
                    let two = floats_of(bytes.extract(lane), tiling, abilities, twins);
                    levels[comptime!(16 * half + 4 * lane + 2 * quad)] = two.extract(0usize);
                    levels[comptime!(16 * half + 4 * lane + 2 * quad + 1)] = two.extract(1usize);
                }
            }
        }
    }

    let mut octets = Array::<Four<u32>>::new(8usize);
    #[unroll]
    for at in 0..8usize {
        let (first, lane) = (comptime!(NUMBERS * (at / 4 % tiling.groups())), comptime!(at % 4));
        let scale = numbers[first].extract(lane);
        let (zero, rest) = (numbers[first + 1].extract(lane), numbers[first + 2].extract(lane));
        let mut octet = Four::<u32>::empty();
        #[unroll]
        for word in 0..4usize {
            let mut twin = levels[comptime!(4 * at + word)];
            if comptime!(spec.minimum || origin(tiling, twins.float) != 0.0) {
                twin = apply(twin, Op::Minus, zero, twins);
            }
            twin = apply(twin, Op::Times, scale, twins);
            if comptime!(spec.minimum) {
                twin = apply(twin, Op::Minus, rest, twins);
            }
            octet.insert(word, twin);
        }
        octets[at] = octet;
    }
    octets
}
