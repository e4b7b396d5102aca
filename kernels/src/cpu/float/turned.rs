//! A source with its lines and lanes swapped, piece by piece.
//!
//! The gradient of a tiled weight sums along the lanes, and ends every short piece with sums across
//! them. For many rows it is cheaper to turn each piece once, and sum over its lines.

use core::ops::Range;

use super::{Source, Vector, cut, vectors_over};
use crate::cpu::isa::Isa;
use crate::format::LANES;

/// The rows from which turning pays.
pub const MANY_ROWS: usize = 48;

/// The side of the square that is turned at a time.
const SIDE: usize = 2 * LANES;

pub struct Turned<'a, I>(pub &'a dyn Source<I>);

impl<I: Isa> Source<I> for Turned<'_, I> {
    fn extent(&self) -> [usize; 2] {
        let [lines, width] = self.0.extent();
        [width, lines]
    }

    /// So its pieces start where those of any source may.
    fn runs_down(&self) -> bool {
        true
    }

    fn decode(
        &self,
        isa: I,
        lines: Range<usize>,
        vectors: Range<usize>,
        out: &mut [Vector],
        stride: usize,
    ) {
        let (first_line, first_vector, width) = (lines.start, vectors.start, self.extent()[1]);
        let mut square = [Vector([0.0; LANES]); SIDE * SIDE / LANES];
        for lines in cut(lines, SIDE) {
            for lanes in cut(vectors.start * LANES..width.min(vectors.end * LANES), SIDE) {
                self.0.decode(
                    isa,
                    lanes.clone(),
                    vectors_over(lines.clone()),
                    &mut square,
                    SIDE / LANES,
                );
                let square: &mut [[f32; SIDE]; SIDE] = bytemuck::cast_mut(&mut square);
                square[lanes.len()..].fill([0.0; SIDE]);
                for (vector, part) in vectors_over(lanes).zip(square.as_chunks::<LANES>().0) {
                    let out =
                        &mut out[(lines.start - first_line) * stride + vector - first_vector..];
                    for (line, out) in
                        out.iter_mut().step_by(stride).take(lines.len().min(SIDE)).enumerate()
                    {
                        out.0 = core::array::from_fn(|lane| part[lane][line]);
                    }
                }
            }
        }
    }
}
