//! Copies a scheme's codes and scales as they are.
//!
//! ```text
//! each word of the result that the transfer touches:
//!     for each code or scale in it: find its index in the source, if it has one, and add its bits
//! ```
//!
//! Where lines are copied in order and start on a word, four codes take one search and one load.

use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::LANES;
use burn_quant_kernels::format::scheme::{Gather, Transfer, Walk};
use cubecl::prelude::*;

use super::family::scheme::scheme_codes;
use super::launch::{buffer, cube_dim, cubes_for};
use super::numbers::bytes_at;

/// The index of an item that the transfer does not fill.
const NOWHERE: usize = u32::MAX as usize;

/// A [`Walk`], with no field that is signed or a boolean.
#[derive(CubeType, CubeLaunch)]
pub struct Course {
    pub extent: usize,
    pub start: usize,
    pub len: usize,
    pub first: usize,
    pub forward: usize,
    pub backward: usize,
    pub listed: usize,
    pub source_len: usize,
    pub block: usize,
    pub stride: usize,
}

fn courses(gather: &Gather) -> SequenceArg<Course> {
    let mut courses = SequenceArg::new();
    for &Walk { extent, start, picks, source_len, block, stride } in &gather.walks {
        let [forward, backward] = [picks.step, -picks.step].map(|step| step.max(0) as usize);
        let (len, first, listed) = (picks.len, picks.first, usize::from(picks.listed));
        courses.push(CourseLaunch::new(
            extent, start, len, first, forward, backward, listed, source_len, block, stride,
        ));
    }
    courses
}

#[cube]
fn source_index(item: usize, origin: usize, courses: &Sequence<Course>, list: &[u32]) -> usize {
    let rank = courses.len().comptime();
    let mut rest = item;
    let mut index = origin;
    let mut inside = true.runtime();
    #[unroll]
    for outward in 0..rank {
        let course = courses.index(comptime!(rank - 1 - outward));
        let at = rest % course.extent;
        let k = min(max(at, course.start) - course.start, course.len - 1);
        let mut position = course.first + course.forward * k - course.backward * k;
        if course.listed == 1 {
            // A kernel cannot report a bad index, but it must not read outside the buffer.
            position = min(usize::cast_from(list[position]), course.source_len - 1);
        }
        index += position % course.source_len / course.block * course.stride;
        inside = inside && at == course.start + k;
        rest /= course.extent;
    }
    select(inside && rest == 0, index, NOWHERE.runtime())
}

/// A unit takes one of the words from `first_word` to `end_word`. `together` codes lie in one word.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn copy_codes(
    source: &[u32],
    list: &[u32],
    out: &mut [u32],
    origin: usize,
    courses: Sequence<Course>,
    first_word: usize,
    end_word: usize,
    #[comptime] bits: usize,
    #[comptime] together: usize,
) {
    let at = first_word + ABSOLUTE_POS;
    if at < end_word {
        let first = at / 4 * comptime!(LANES * 8 / bits) + at % 4 * 4;
        let mask = comptime!(((1u32 << bits) - 1) * (0x0101_0101u32 >> (32 - 8 * together)));
        let mut word = out[at];
        for group in 0..comptime!(32 / bits / together) {
            let slot = group * together;
            let index = source_index(first + slot / 4 * LANES + slot % 4, origin, &courses, list);
            if index != NOWHERE {
                let shift = u32::cast_from(slot % 4 * 8 + slot / 4 * bits);
                word |= (scheme_codes(source, index, bits) & mask) << shift;
            }
        }
        out[at] = word;
    }
}

/// Where the scales of the two buffers lie, in words.
#[derive(CubeType, CubeLaunch)]
pub struct ScaleWords {
    pub source: usize,
    pub source_global: usize,
    pub out: usize,
    pub out_global: usize,
    /// The words of scales to fill, counted from `out`.
    pub first: usize,
    pub end: usize,
}

/// A unit takes one word of scales of `size` bytes, and the first also the global scale.
#[cube(launch)]
pub fn copy_scales(
    source: &[u32],
    list: &[u32],
    out: &mut [u32],
    origin: usize,
    courses: Sequence<Course>,
    words: ScaleWords,
    #[comptime] size: usize,
) {
    if ABSOLUTE_POS == 0 {
        out[words.out_global] = source[words.source_global];
    }
    let at = words.first + ABSOLUTE_POS;
    if at < words.end {
        let mut word = out[words.out + at];
        for slot in 0..comptime!(4 / size) {
            let index = source_index(at * comptime!(4 / size) + slot, origin, &courses, list);
            if index != NOWHERE {
                let mask = comptime!(u32::MAX >> (32 - 8 * size));
                let scale = bytes_at(source, words.source, index * size) & mask;
                word |= scale << u32::cast_from(8 * size * slot);
            }
        }
        out[words.out + at] = word;
    }
}

/// How many neighbouring codes share a word in both buffers: four or one.
fn together(gather: &Gather) -> usize {
    let (leading, last) = gather.lines();
    let Walk { extent, start, picks, source_len, .. } = *last;
    let edges = [gather.origin, extent, start, picks.first, picks.len, source_len];
    let mut all = edges.into_iter().chain(leading.iter().map(|walk| walk.stride));
    if last.contiguous_step() == Some(1) && all.all(|at| at.is_multiple_of(4)) { 4 } else { 1 }
}

/// Carries out a transfer, whose box in `out` must hold zeros. `list` has 32-bit positions.
pub fn transfer(
    transfer: &Transfer,
    list: &CubeTensor,
    source: &CubeTensor,
    out: CubeTensor,
) -> CubeTensor {
    let out = if out.can_mut() { out } else { out.copy() };
    let (Transfer { from, to, .. }, client) = (transfer, &source.client);
    let (spec, gather) = (from.spec(), transfer.codes(to.pitch()));
    let (span, run) = (gather.span(), LANES * 8 / spec.bits());
    let (first, end) = (span.start / run * 4, span.end.div_ceil(run) * 4);
    copy_codes::launch(
        client,
        cubes_for(client, end - first),
        cube_dim(),
        buffer(source),
        buffer(list),
        buffer(&out),
        gather.origin,
        courses(&gather),
        first,
        end,
        spec.bits(),
        together(&gather),
    );
    if let Some(gather) = transfer.scales() {
        let (span, size) = (gather.span(), spec.scale_bytes());
        let (first, end) = (span.start * size / 4, (span.end * size).div_ceil(4));
        let [from, to] = [from, to].map(|layout| [layout.scales_at() / 4, layout.global_at() / 4]);
        copy_scales::launch(
            client,
            cubes_for(client, end - first),
            cube_dim(),
            buffer(source),
            buffer(list),
            buffer(&out),
            gather.origin,
            courses(&gather),
            ScaleWordsLaunch::new(from[0], from[1], to[0], to[1], first, end),
            size,
        );
    }
    out
}
