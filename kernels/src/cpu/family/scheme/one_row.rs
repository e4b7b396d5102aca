//! One input row by integer codes, decoded in registers. Storing them first would take twice as long.
//!
//! ```text
//! for each batch of vectors, and each four lines:
//!     read the lines' scales
//!     for each vector: sums += input[line] * (scale * level), line after line
//! ```

use core::ops::Range;

use super::line_scales::{BATCH, LineScales, Sharing};
use super::matrix::{LINES_AHEAD, SchemeMatrix, signed_field};
use crate::cpu::float::Vector;
use crate::cpu::isa::Isa;
use crate::cpu::unpack::unroll;
use crate::format::LANES;

impl SchemeMatrix<'_> {
    /// As [`Source::add_lines`](crate::cpu::float::Source::add_lines), for two's complement codes.
    pub(super) fn add_integers<I: Isa, const BITS: usize>(
        &self,
        isa: I,
        lines: Range<usize>,
        input: &[f32],
        first: usize,
        sums: &mut [Vector],
    ) -> bool {
        let (start, (fours, rest)) = (first * LANES, input.as_chunks::<4>());
        let span = start..self.lanes.len.min(start + sums.len() * LANES);
        let starts = [self.origin.code + start, self.lines.code_stride, span.len()];
        if !(self.is_aligned() && rest.is_empty())
            || starts.iter().any(|start| !start.is_multiple_of(4 * LANES))
            || !Sharing::holds_for_vectors(&self.lanes)
        {
            return false;
        }
        let batches = sums[..span.len() / LANES].chunks_mut(BATCH);
        for (start, sums) in span.step_by(BATCH * LANES).zip(batches) {
            isa.run(
                #[inline(always)]
                || self.add_batch::<I, BITS>(isa, lines.start, fours, start, sums),
            );
        }
        true
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn add_batch<I: Isa, const BITS: usize>(
        &self,
        isa: I,
        first_line: usize,
        input: &[[f32; 4]],
        start: usize,
        sums: &mut [Vector],
    ) {
        let (len, sums) = (sums.len() * LANES, sums.as_chunks_mut::<4>().0);
        let mut scales: [_; 4] = core::array::from_fn(|_| {
            LineScales::new(&self.reader, &self.lanes, start..start + len)
        });
        let (sharing, mut scales_ends) = (scales[0].sharing, [0; 4]);
        let ahead = LINES_AHEAD * self.lines.code_stride * BITS / 8;
        let scales_ahead = LINES_AHEAD.div_ceil(self.lines.block) * self.lines.scale_stride;
        for (first, input) in (first_line..).step_by(4).zip(input) {
            let (mut runs, mut values) = ([&[][..]; 4], [isa.splat(0.0); 4]);
            for l in 0..4 {
                let place = self.origin.along(&self.lines, first + l);
                if first + l >= scales_ends[l] {
                    scales_ends[l] = self.lines.block_end(first + l);
                    scales[l].read(isa, place, scales_ahead);
                }
                let bytes = &self.reader.codes[(place.code + start) * BITS / 8..];
                runs[l] = &bytes.as_chunks::<LANES>().0[..sums.len() * BITS / 2];
                values[l] = isa.splat(input[l]);
            }
            for (four, sums) in sums.iter_mut().enumerate() {
                let mut totals = [isa.splat(0.0); 4];
                for v in 0..4 {
                    totals[v] = isa.load(&sums[v].0);
                }
                unroll!(l in [0, 1, 2, 3] {
                    let runs = &runs[l][four * BITS / 2..][..BITS / 2];
                    isa.prefetch(runs[0].as_ptr().wrapping_add(ahead));
                    unroll!(v in [0, 1, 2, 3] {
                        let bytes = isa.load_i8(&runs[v * BITS / 8]);
                        let level = signed_field::<I, BITS>(isa, bytes, (v * BITS % 8) as u32);
                        let scale = scales[l].of_vector(isa, sharing, 4 * four + v);
                        let weight = isa.mul(scale, isa.to_float(level));
                        totals[v] = isa.mul_add(values[l], weight, totals[v]);
                    });
                });
                for v in 0..4 {
                    sums[v].0 = isa.store(totals[v]);
                }
            }
        }
    }
}
