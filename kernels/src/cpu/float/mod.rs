//! The float kernel: decodes one cache-sized piece of the weight at a time and multiplies in f32.

mod across;
mod along;
mod stored;
mod turned;

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::format::{LANES, Lanes};

pub use across::product as sum_lines;
pub use along::product as sum_lanes;
pub use stored::InPlace;
pub use turned::{MANY_ROWS, Turned};

/// The most vectors that [`sum_lines`] takes at once. Every kernel's width divides it.
pub const WIDEST: usize = 4;

/// Sixteen floats on a cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Vector(pub Lanes);

/// A packed matrix, seen as lines of values that decode to vectors.
pub trait Source<I>: Sync {
    /// The number of lines, and the values in each.
    fn extent(&self) -> [usize; 2];

    /// Whether memory runs from line to line, so that tall pieces read it in order. Pieces of such
    /// a source start at a multiple of 32 lines.
    fn runs_down(&self) -> bool;

    /// Decodes a piece to `out`, whose lines are `stride` vectors apart. Lanes beyond the end of a
    /// line become zero. `vectors` starts at an even one.
    fn decode(
        &self,
        isa: I,
        lines: Range<usize>,
        vectors: Range<usize>,
        out: &mut [Vector],
        stride: usize,
    );

    /// Its lines, if they are floats that fill whole vectors.
    fn in_place(&self) -> Option<InPlace<'_>> {
        None
    }

    /// Adds some lines, each times its `input`, to `sums` for the vectors from `first` on, if that is
    /// faster than decoding them first. The result is that of fused products in the lines' order.
    fn add_lines(
        &self,
        _isa: I,
        _lines: Range<usize>,
        _input: &[f32],
        _first: usize,
        _sums: &mut [Vector],
    ) -> bool {
        false
    }
}

/// Cuts a range into parts of `len`, the last one shorter.
pub fn cut(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

fn vectors_over(lanes: Range<usize>) -> Range<usize> {
    lanes.start / LANES..lanes.end.div_ceil(LANES)
}
