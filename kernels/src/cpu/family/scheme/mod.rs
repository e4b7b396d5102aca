//! Tensors in one of Burn's schemes.

mod codes;
mod decode;
mod encode;
mod gather;
mod grid;
mod line_scales;
mod matrix;
mod one_row;
mod summary;
mod tiles;
mod transfer;

pub use decode::Reader;
pub use encode::{Scales, encode, write_parts};
pub use transfer::transfer;

use self::grid::SchemeGrid;
use self::matrix::SchemeMatrix;
use self::tiles::SchemeTiles;
use super::{CpuFamily, Floats, Rounder, SourceUser, Subject};
use crate::Result;
use crate::cpu::int8::{IntegerKernel, kernel};
use crate::cpu::isa::{AnyIsa, Dots, Isa};
use crate::format::scheme::Parts;
use crate::format::{Product, SchemeLayout, Widened};

/// The values that are worth a task of their own.
const TASK: usize = 32 * 1024;

/// With fewer rows, turning the codes into tiles costs more than integers save.
pub const INTEGER_ROWS: usize = 8;

impl CpuFamily for SchemeLayout {
    fn encode(&self, _: AnyIsa, values: Floats<'_>, buffer: &mut [u8]) -> Result<()> {
        values(0..self.matrix()[0]).map(|values| encode(self, &values, Scales::Dynamic, buffer))
    }

    fn rounder<'a>(&'a self, _: AnyIsa, subject: Subject<'_>) -> Result<Box<dyn Rounder + 'a>> {
        Ok(Box::new(SchemeGrid::new(self, subject)?))
    }

    fn read_file(&self, _: usize, file: &[u8], buffer: &mut [u8]) -> Result<()> {
        let parts = Parts::read(self, file)?;
        parts.check_finite(self).map(|()| write_parts(self, &parts, buffer))
    }

    fn write_file(&self, buffer: &[u8], file: &mut [u8]) {
        transfer::to_file(self, buffer, file);
    }

    fn decode_rows(&self, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
        Reader::new(self, buffer).values(rows, out);
    }

    fn with_source<I: Isa>(&self, buffer: &[u8], body: SourceUser<'_, I>) {
        let (matrix, lines_are_cols) = SchemeMatrix::new(self, buffer, false);
        body(&matrix, lines_are_cols);
    }

    fn integer_kernel<'a, D: Dots>(
        &'a self,
        dots: D,
        buffer: &'a [u8],
        Product { sums_rows, .. }: Product,
        rows: usize,
    ) -> Option<Box<dyn IntegerKernel + 'a>> {
        let (matrix, sums_lines) =
            (rows >= INTEGER_ROWS).then(|| SchemeMatrix::new(self, buffer, sums_rows))?;
        let tiles = Box::new(SchemeTiles::new(dots.isa(), matrix, sums_lines)?);
        Some(kernel::<D, Widened<8, false>>(dots, tiles))
    }
}
