//! F32, F16 and BF16.

use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::{
    CpuFamily, Floats, Move, Row, SourceUser, Typed, copy_as_they_are, for_each_row,
    place_as_they_are, refuse_row,
};
use crate::Result;
use crate::cpu::float::{InPlace, Source, Vector};
use crate::cpu::isa::{AnyIsa, Isa};
use crate::cpu::threads::map_jobs;
use crate::format::{FamilyLayout, LANES, PlainCodec, PlainFormat, PlainLayout, with_plain_codec};

impl CpuFamily for PlainLayout {
    fn encode(&self, _: AnyIsa, values: Floats<'_>, buffer: &mut [u8]) -> Result<()> {
        let encode = |index: usize, out: &mut [u8]| {
            let rows = values(index * LANES..self.rows.min((index + 1) * LANES))?;
            with_plain_codec!(self.format, C => C::encode(&rows, cast_slice_mut(out)));
            Ok(())
        };
        let parts = buffer[..self.file_bytes()].chunks_mut(LANES * self.row_bytes().max(1));
        map_jobs(parts, encode).into_iter().collect()
    }

    fn place_rows(&self, rows: &[Row<'_>], buffer: &mut [u8]) -> Result<()> {
        place_as_they_are(rows, buffer);
        let if_bad = |values: &mut Vec<f32>, &(row, _): &Row<'_>| {
            with_plain_codec!(self.format, C => C::decode(self.row(buffer, row), values));
            values.iter().fold(false, |bad, value| bad | !value.is_finite()).then_some(row)
        };
        let bad_rows = rows.par_iter().map_init(|| vec![0.0; self.cols], if_bad);
        refuse_row(self.format(), bad_rows.find_map_first(|row| row))
    }

    fn copy_rows(&self, (source, bytes): (&Self, &[u8]), rows: &[Move], buffer: &mut [u8]) {
        copy_as_they_are(
            &bytes[source.first_row * self.row_bytes()..],
            self.row_bytes(),
            rows,
            buffer,
        );
    }

    fn write_file(&self, buffer: &[u8], file: &mut [u8]) {
        file.copy_from_slice(&buffer[self.first_row * self.row_bytes()..][..file.len()]);
    }

    fn decode_rows(&self, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
        for_each_row(self.cols, rows, out, &|row, out| {
            with_plain_codec!(self.format, C => C::decode(self.row(buffer, row), out));
        });
    }

    fn with_source<I: Isa>(&self, buffer: &[u8], body: SourceUser<'_, I>) {
        with_plain_codec!(self.format, C => body(&Typed::<_, C>::new(self, buffer), false));
    }
}

/// A line is a row of the matrix.
impl<I: Isa, C: PlainCodec> Source<I> for Typed<'_, PlainLayout, C> {
    fn extent(&self) -> [usize; 2] {
        [self.layout.rows, self.layout.cols]
    }

    fn runs_down(&self) -> bool {
        false
    }

    fn in_place(&self) -> Option<InPlace<'_>> {
        let layout = self.layout;
        let bytes = &self.bytes[layout.first_row * layout.row_bytes()..][..layout.file_bytes()];
        layout.cols.is_multiple_of(LANES).then(|| match layout.format {
            PlainFormat::F32 => InPlace::F32(cast_slice(bytes)),
            PlainFormat::F16 => InPlace::F16(cast_slice(bytes)),
            PlainFormat::BF16 => InPlace::BF16(cast_slice(bytes)),
        })
    }

    fn decode(
        &self,
        isa: I,
        lines: Range<usize>,
        vectors: Range<usize>,
        out: &mut [Vector],
        stride: usize,
    ) {
        let cols = vectors.start * LANES..self.layout.cols.min(vectors.end * LANES);
        let ahead = lines.len() * self.layout.row_bytes();
        isa.run(
            #[inline(always)]
            || {
                for (line, out) in lines.zip(out.chunks_mut(stride)) {
                    let stored = &self.layout.row::<C>(self.bytes, line)[cols.clone()];
                    isa.prefetch_all(cast_slice(stored), ahead);
                    let out = bytemuck::cast_slice_mut(&mut out[..vectors.len()]);
                    let (values, padding) = out.split_at_mut(cols.len());
                    let halves = if C::IS_F16 { cast_slice(stored).as_chunks().0 } else { &[] };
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
