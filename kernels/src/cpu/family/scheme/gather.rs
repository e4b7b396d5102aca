//! Follows a [`Gather`] for one part of its result.
//!
//! ```text
//! for each line of the part that the gather fills:
//!     find where the source has that line
//!     if its picks lie side by side, copy them, forwards or backwards
//!     if they lie near each other, read all that they span and pick from that
//!     otherwise the source is transposed: turn squares of neighbouring lines and picks
//! ```

use core::ops::Range;

use bytemuck::Zeroable;

use super::TASK;
use super::codes::Codes;
use crate::format::scheme::{Gather, Walk};

/// The lines and the picks of a square that is turned, which stays in the level 1 cache.
const SIDE: usize = 64;

/// The most items in a part, which bounds each thread's scratch space.
const LARGEST_PART: usize = 4 << 20;

/// Codes or scales.
pub trait Items: Sync {
    type Item: Copy + Zeroable;

    fn item(&self, index: usize) -> Self::Item;

    fn read_run(&self, first: usize, out: &mut [Self::Item]);
}

impl Items for Codes<'_> {
    type Item = u8;

    #[inline(always)]
    fn item(&self, index: usize) -> u8 {
        self.get(index)
    }

    #[inline]
    fn read_run(&self, first: usize, out: &mut [u8]) {
        self.read(first, out);
    }
}

impl<T: Copy + Zeroable + Sync> Items for [T] {
    type Item = T;

    #[inline(always)]
    fn item(&self, index: usize) -> T {
        self[index]
    }

    #[inline]
    fn read_run(&self, first: usize, out: &mut [T]) {
        out.copy_from_slice(&self[first..][..out.len()]);
    }
}

/// The items in a part, a multiple of 64. A transposed source needs enough lines for a square.
pub fn part_len(gather: &Gather) -> usize {
    match gather.lines().1 {
        Walk { stride: 2.., extent, .. } => (SIDE * extent).clamp(TASK, LARGEST_PART),
        _ => TASK,
    }
}

/// What a gather fills of one line.
pub struct Stretch {
    /// The index that the last axis's offsets count from.
    source: usize,
    picks: Range<usize>,
    /// Where it goes, within the part.
    pub out: Range<usize>,
}

/// The stretches among the result's items `part`.
pub fn stretches(gather: &Gather, list: &[usize], part: Range<usize>) -> Vec<Stretch> {
    let (leading, last) = gather.lines();
    let stretch = |line: usize| {
        let (mut source, mut rest) = (gather.origin, line);
        for walk in leading.iter().rev() {
            let k = (rest % walk.extent).checked_sub(walk.start).filter(|&k| k < walk.picks.len)?;
            (source, rest) = (source + walk.offset(k, list), rest / walk.extent);
        }
        let start = line * last.extent + last.start;
        let items = start.max(part.start)..part.end.min(start + last.picks.len);
        let from = |first: usize| items.start - first..items.end - first;
        (rest == 0 && !items.is_empty()).then(|| Stretch {
            source,
            picks: from(start),
            out: from(part.start),
        })
    };
    (part.start / last.extent..part.end.div_ceil(last.extent)).filter_map(stretch).collect()
}

/// Writes the stretches, and leaves the rest of `out` as it is.
pub fn fill<S: Items + ?Sized>(
    gather: &Gather,
    list: &[usize],
    source: &S,
    stretches: &[Stretch],
    out: &mut [S::Item],
) {
    let last = gather.lines().1;
    for alike in stretches.chunk_by(|a, b| a.picks == b.picks) {
        let picks = alike[0].picks.clone();
        match last.contiguous_step() {
            Some(1) => alike.iter().for_each(|line| {
                let first = last.offset(picks.start, list);
                repeat(source, line.source, first, last.source_len, &mut out[line.out.clone()]);
            }),
            Some(-1) => alike.iter().for_each(|line| {
                let out = &mut out[line.out.clone()];
                source.read_run(line.source + last.offset(picks.end - 1, list), out);
                out.reverse();
            }),
            _ => pick(source, &Vec::from_iter(picks.map(|k| last.offset(k, list))), alike, out),
        }
    }
}

/// Reads a line of `len` items from its position `first` on, and starts again at its end.
fn repeat<S: Items + ?Sized>(
    source: &S,
    line: usize,
    first: usize,
    len: usize,
    out: &mut [S::Item],
) {
    let (to_end, mut done) = (out.len().min(len - first), out.len().min(len));
    source.read_run(line + first, &mut out[..to_end]);
    source.read_run(line, &mut out[to_end..done]);
    while done < out.len() {
        let more = done.min(out.len() - done);
        out.copy_within(..more, done);
        done += more;
    }
}

fn span(indices: impl Iterator<Item = usize>) -> Range<usize> {
    let (low, high) = indices.fold((usize::MAX, 0), |(low, high), at| (low.min(at), high.max(at)));
    low..high + 1
}

fn pick<S: Items + ?Sized>(source: &S, offsets: &[usize], lines: &[Stretch], out: &mut [S::Item]) {
    let spanned = span(offsets.iter().copied());
    if spanned.len() > 8 * offsets.len() {
        let neighbours = lines.chunk_by(|a, b| a.source.abs_diff(b.source) <= 2);
        let squares = neighbours.flat_map(|lines| lines.chunks(SIDE));
        return squares.for_each(|lines| turn(source, offsets, lines, out));
    }
    let mut near = vec![S::Item::zeroed(); spanned.len()];
    for line in lines {
        source.read_run(line.source + spanned.start, &mut near);
        match (&mut out[line.out.clone()], &near[..]) {
            (out, &[only]) => out.fill(only),
            (out, near) => {
                out.iter_mut().zip(offsets).for_each(|(out, at)| *out = near[at - spanned.start]);
            }
        }
    }
}

/// The lines lie at most two items apart in the source.
fn turn<S: Items + ?Sized>(source: &S, offsets: &[usize], lines: &[Stretch], out: &mut [S::Item]) {
    if let [line] = lines {
        let pairs = out[line.out.clone()].iter_mut().zip(offsets);
        return pairs.for_each(|(out, offset)| *out = source.item(line.source + offset));
    }
    let spanned = span(lines.iter().map(|line| line.source));
    let mut square = [[S::Item::zeroed(); 2 * SIDE]; SIDE];
    for (first, offsets) in (0..).step_by(SIDE).zip(offsets.chunks(SIDE)) {
        for (row, offset) in square.iter_mut().zip(offsets) {
            source.read_run(spanned.start + offset, &mut row[..spanned.len()]);
        }
        for line in lines {
            let out = &mut out[line.out.start + first..][..offsets.len()];
            let column = line.source - spanned.start;
            out.iter_mut().zip(&square).for_each(|(out, row)| *out = row[column]);
        }
    }
}
