//! The memory layouts as sources of the float kernel.

use core::ops::Range;

use super::{Source, Vector};
use crate::cpu::isa::Isa;
use crate::cpu::unpack::{Prefetcher, QUADS, StepOf, Stored, narrow_offset, unroll};
use crate::format::{Coded, Described, LANES, Plain, PlainCodec, STEP, Tiles};

/// A line is a column of the matrix.
impl<I: Isa, C: Described> Source<I> for Stored<'_, Tiles, C> {
    fn extent(&self) -> [usize; 2] {
        [self.matrix.cols, self.matrix.rows]
    }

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
        let (codes, headers) = self.matrix.tile_bytes();
        let ahead = (stride * codes, stride * headers);
        isa.run(
            #[inline(always)]
            || {
                for (column, index) in vectors.enumerate() {
                    let tile = self.matrix.tile(self.bytes, index);
                    let steps = lines.start / STEP..lines.end.div_ceil(STEP);
                    let mut prefetcher = Prefetcher::<C>::new(&tile, ahead, 1).skip(steps.start);
                    for (step, out) in steps.zip(out.chunks_exact_mut(STEP * stride)) {
                        prefetcher.request(isa);
                        let step = StepOf::<C>::new(&tile, step);
                        decode_step(isa, step, &mut out[column..], stride);
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn decode_step<I: Isa, C: Described>(
    isa: I,
    step: StepOf<'_, C>,
    out: &mut [Vector],
    stride: usize,
) {
    let offset = const { narrow_offset(&C::SPEC) };
    let (mut scale, mut shift) = (isa.splat(0.0), isa.splat(0.0));
    let group_quads = QUADS * C::SPEC.group / STEP;
    unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
        if quad.is_multiple_of(group_quads) {
            // Both products of a value are exact in f32, so this rounds as the reference does.
            scale = step.scale(isa, quad / group_quads);
            shift = match C::SPEC.minimum {
                true => isa.mul(step.minimum(isa, quad / group_quads), isa.splat(-1.0)),
                false => isa.mul(scale, isa.splat(-f32::from(offset.unwrap_or(0)))),
            };
        }
        let four = step.levels(isa, quad, offset.unwrap_or(0));
        for byte in 0..4 {
            let value = isa.to_float(isa.shift_right(isa.shift_left(four, 24 - 8 * byte as u32), 24));
            out[(4 * quad + byte) * stride].0 = isa.store(isa.mul_add(value, scale, shift));
        }
    });
}

/// A line is a row of the matrix.
impl<I: Isa, C: PlainCodec> Source<I> for Stored<'_, Plain, C> {
    fn extent(&self) -> [usize; 2] {
        [self.matrix.rows, self.matrix.cols]
    }

    fn runs_down(&self) -> bool {
        false
    }

    fn decode(
        &self,
        isa: I,
        lines: Range<usize>,
        vectors: Range<usize>,
        out: &mut [Vector],
        stride: usize,
    ) {
        let cols = vectors.start * LANES..self.matrix.cols.min(vectors.end * LANES);
        let ahead = lines.len() * self.matrix.row_bytes();
        isa.run(
            #[inline(always)]
            || {
                for (line, out) in lines.zip(out.chunks_mut(stride)) {
                    let stored = &self.matrix.row::<C>(self.bytes, line)[cols.clone()];
                    isa.prefetch_all(bytemuck::cast_slice(stored), ahead);
                    let out = bytemuck::cast_slice_mut(&mut out[..vectors.len()]);
                    let (values, padding) = out.split_at_mut(cols.len());
                    let halves =
                        if C::IS_F16 { bytemuck::cast_slice(stored).as_chunks().0 } else { &[] };
                    for (out, halves) in values.as_chunks_mut().0.iter_mut().zip(halves) {
                        *out = isa.store(isa.load_f16(halves));
                    }
                    let done = halves.len() * LANES;
                    C::decode(&stored[done..], &mut values[done..]);
                    padding.fill(0.0);
                }
            },
        );
    }
}

/// A line is a row of the matrix. The format is only known at run time.
impl<I: Isa> Source<I> for Stored<'_, Coded, ()> {
    fn extent(&self) -> [usize; 2] {
        [self.matrix.rows, self.matrix.cols]
    }

    fn runs_down(&self) -> bool {
        false
    }

    fn decode(
        &self,
        _: I,
        lines: Range<usize>,
        vectors: Range<usize>,
        out: &mut [Vector],
        stride: usize,
    ) {
        let first = vectors.start * LANES;
        for (line, out) in lines.zip(out.chunks_mut(stride)) {
            let out: &mut [f32] = bytemuck::cast_slice_mut(&mut out[..vectors.len()]);
            let (values, padding) = out.split_at_mut(out.len().min(self.matrix.cols - first));
            self.matrix.decode(self.bytes, line, first, values);
            padding.fill(0.0);
        }
    }
}
