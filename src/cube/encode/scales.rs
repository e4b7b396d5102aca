//! Chooses a scheme's scales, by the rules of `cpu::scheme`.

use burn_quant_kernels::format::scheme::{GLOBAL_REACH, ScaleDtype, SchemeSpec};
use cubecl::prelude::*;

use super::narrow::{divide, narrow_scale};
use crate::cube::numbers::{INFINITY, MAGNITUDE, NAN, SIGN, widen_scale};
use crate::cube::view::{Decoder, Strides};

/// The words that describe a block: the magnitudes of its highest and lowest value, then the
/// largest and, inverted, the smallest of its values' old scales. All only grow, from zero.
pub const SUMMARY: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    Dynamic,
    Tight,
    Given,
    Kept,
}

#[cube]
fn raise(slot: &Atomic<u32>, value: u32) {
    // Most values raise nothing, and a load does not queue behind the others.
    if value > slot.load() {
        slot.fetch_max(value);
    }
}

/// The index of the block that holds a value of a new buffer.
#[cube]
pub fn block_of(index: usize, axes: &Sequence<Strides>, #[comptime] spec: SchemeSpec) -> usize {
    let rank = axes.len().comptime();
    let mut rest = index;
    let mut block = 0usize;
    #[unroll]
    for outward in 0..rank {
        let axis = axes.index(comptime!(rank - 1 - outward));
        block += axis.minor(rest % axis.len, comptime!(Decoder::Scheme(spec)));
        rest /= axis.len;
    }
    block
}

#[cube(launch)]
pub fn summarize(
    values: &[u32],
    before: &[u32],
    summaries: &mut [Atomic<u32>],
    axes: Sequence<Strides>,
    count: usize,
    #[comptime] spec: SchemeSpec,
    #[comptime] rule: Rule,
) {
    if ABSOLUTE_POS < count {
        let summary = block_of(ABSOLUTE_POS, &axes, spec) * SUMMARY;
        let value = values[ABSOLUTE_POS];
        raise(&summaries[summary + usize::cast_from(value >> 31)], value & MAGNITUDE);
        if comptime!(rule == Rule::Kept) {
            raise(&summaries[summary + 2], before[ABSOLUTE_POS]);
            raise(&summaries[summary + 3], before[ABSOLUTE_POS] ^ 0xffff_ffff);
        }
    }
}

/// A block's scale before it is rounded to its type, or NaN.
#[cube]
fn needed(
    summaries: &[u32],
    block: usize,
    #[comptime] spec: SchemeSpec,
    #[comptime] rule: Rule,
) -> u32 {
    let (above, below) = (summaries[block * SUMMARY], summaries[block * SUMMARY + 1]);
    let range = comptime!(spec.value.range());
    let scale = if comptime!(matches!(rule, Rule::Tight | Rule::Kept)) {
        max(
            divide(above, comptime!(range.1.to_bits()).runtime()),
            divide(below, comptime!((-range.0).to_bits()).runtime()),
        )
    } else {
        divide(max(above, below), comptime!(((range.1 - range.0) / 2.0).to_bits()).runtime())
    };
    select(max(above, below) >= INFINITY, NAN.runtime(), scale)
}

#[cube(launch)]
pub fn largest_scale(
    summaries: &[u32],
    largest: &mut [Atomic<u32>],
    blocks: usize,
    #[comptime] spec: SchemeSpec,
    #[comptime] rule: Rule,
) {
    if ABSOLUTE_POS < blocks {
        let scale = needed(summaries, ABSOLUTE_POS, spec, rule);
        raise(
            &largest[0],
            select(scale < INFINITY, min(scale, comptime!(GLOBAL_REACH.to_bits())), 0u32),
        );
    }
}

/// The stored bits of `scale / global`.
#[cube]
fn store_under(scale: u32, global: u32, #[comptime] dtype: ScaleDtype) -> u32 {
    narrow_scale(
        select(scale >= INFINITY || global >= INFINITY, NAN.runtime(), divide(scale, global)),
        dtype,
    )
}

/// Writes one word of scales for each unit, and the global scale.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn write_scales(
    summaries: &[u32],
    largest: &[u32],
    given: &[u32],
    given_global: &[u32],
    words: &mut [u32],
    first_word: usize,
    global_word: usize,
    blocks: usize,
    #[comptime] spec: SchemeSpec,
    #[comptime] rule: Rule,
) {
    let (dtype, size) = (comptime!(spec.scale), comptime!(spec.scale_bytes()));
    let mut global = comptime!(1f32.to_bits()).runtime();
    if comptime!(spec.two_level) {
        global = narrow_scale(
            divide(largest[0], comptime!(dtype.max_representable().to_bits()).runtime()),
            ScaleDtype::F32,
        );
    }
    // Burn's calibration overflows above half of f32's range, and Burn's rule need not.
    let mut overflowed = false.runtime();
    if comptime!(matches!(rule, Rule::Given | Rule::Kept)) {
        overflowed = (given_global[0] & MAGNITUDE) == INFINITY;
        global = select(overflowed, global, narrow_scale(given_global[0], ScaleDtype::F32));
    }
    if ABSOLUTE_POS == 0 {
        words[global_word] = global;
    }

    let mut word = 0u32;
    #[unroll]
    for slot in 0..comptime!(4 / size) {
        let block = ABSOLUTE_POS * comptime!(4 / size) + slot;
        if block < blocks {
            let own = needed(summaries, block, spec, rule);
            let mut stored = store_under(own, global, dtype);
            if comptime!(rule == Rule::Given) {
                let usable =
                    !overflowed && own < INFINITY && (given[block] & MAGNITUDE) != INFINITY;
                stored = select(usable, narrow_scale(given[block], dtype), stored);
            }
            if comptime!(rule == Rule::Kept) {
                // Enough units in the last place to undo a product and a quotient.
                let slack = 16u32;
                let old = summaries[block * SUMMARY + 2];
                let uniform = old == (summaries[block * SUMMARY + 3] ^ 0xffff_ffff) && old < SIGN;
                let mut kept = narrow_scale(old, dtype);
                if comptime!(spec.two_level) {
                    kept = narrow_scale(max(divide(old, global), slack) - slack, dtype);
                }
                let same =
                    u32::reinterpret(f32::reinterpret(global) * widen_scale(kept, dtype)) == old;
                stored =
                    select(uniform && same && own < INFINITY && own <= old + slack, kept, stored);
            }
            word |= stored << comptime!((8 * size * slot) as u32);
        }
    }
    if first_word + ABSOLUTE_POS < global_word {
        words[first_word + ABSOLUTE_POS] = word;
    }
}
