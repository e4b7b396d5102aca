//! The formats that are only read. The float kernel takes them through their reference decoding.

mod blocks;
mod digits;
mod entries;
mod nibbles;
mod one_row;
mod tiles;

use core::ops::Range;

use super::{
    CpuFamily, Move, Row, SourceUser, Typed, copy_as_they_are, for_each_row, place_as_they_are,
    refuse_row,
};
use crate::Result;
use crate::cpu::float::{Source, Vector};
use crate::cpu::int8::IntegerKernel;
use crate::cpu::isa::{Dots, Isa};
use crate::format::{CodebookLayout, LANES, Product};

impl CpuFamily for CodebookLayout {
    fn place_rows(&self, rows: &[Row<'_>], buffer: &mut [u8]) -> Result<()> {
        place_as_they_are(rows, buffer);
        let spec = self.format.spec();
        buffer[self.codebook_at()..][..spec.codebook().len()].copy_from_slice(spec.codebook());
        let finite = |row: &[u8]| row.chunks_exact(spec.bytes).all(|block| spec.is_finite(block));
        let bad_row = rows.iter().find(|(_, bytes)| !finite(bytes));
        refuse_row(self.format(), bad_row.map(|&(row, _)| row))
    }

    fn copy_rows(&self, (source, bytes): (&Self, &[u8]), rows: &[Move], buffer: &mut [u8]) {
        copy_as_they_are(
            &bytes[source.first_row * self.row_bytes()..],
            self.row_bytes(),
            rows,
            buffer,
        );
        buffer[self.codebook_at()..].copy_from_slice(&bytes[source.codebook_at()..]);
    }

    fn write_file(&self, buffer: &[u8], file: &mut [u8]) {
        file.copy_from_slice(&buffer[self.first_row * self.row_bytes()..][..file.len()]);
    }

    fn decode_rows(&self, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
        for_each_row(self.cols, rows, out, &|row, out| self.decode(buffer, row, 0, out));
    }

    fn with_source<I: Isa>(&self, buffer: &[u8], body: SourceUser<'_, I>) {
        body(&Typed::<_, ()>::new(self, buffer), false);
    }

    fn integer_kernel<'a, D: Dots>(
        &'a self,
        dots: D,
        buffer: &'a [u8],
        product: Product,
        _: usize,
    ) -> Option<Box<dyn IntegerKernel + 'a>> {
        if product.sums_rows { None } else { tiles::integer_kernel(dots, self, buffer) }
    }
}

/// A line is a row of the matrix. The format is only known at run time.
impl<I: Isa> Source<I> for Typed<'_, CodebookLayout, ()> {
    fn extent(&self) -> [usize; 2] {
        [self.layout.rows, self.layout.cols]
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
            let (values, padding) = out.split_at_mut(out.len().min(self.layout.cols - first));
            self.layout.decode(self.bytes, line, first, values);
            padding.fill(0.0);
        }
    }
}
