//! NF4 and the other [`Absmax`](crate::Absmax) formats.

mod encode;
mod file;
mod grid;
mod join;
mod matrix;

pub use join::join_rows;

use self::grid::AbsmaxGrid;
use self::matrix::{AbsmaxMatrix, IntegerNf4Format};
use super::{CpuFamily, Floats, Rounder, SourceUser, Subject, for_each_row, refuse_row};
use crate::Result;
use crate::cpu::int8::{IntegerKernel, kernel};
use crate::cpu::isa::{AnyIsa, Dots, Isa};
use crate::format::{AbsmaxLayout, Product};

impl CpuFamily for AbsmaxLayout {
    fn encode(&self, _: AnyIsa, values: Floats<'_>, buffer: &mut [u8]) -> Result<()> {
        encode::encode(self, values, buffer)
    }

    fn rounder<'a>(&'a self, _: AnyIsa, subject: Subject<'_>) -> Result<Box<dyn Rounder + 'a>> {
        Ok(Box::new(AbsmaxGrid::new(self, subject)?))
    }

    fn read_file(&self, _: usize, file: &[u8], buffer: &mut [u8]) -> Result<()> {
        refuse_row(self.format(), file::from_file(self, file, buffer).err())
    }

    fn write_file(&self, buffer: &[u8], file: &mut [u8]) {
        file::to_file(self, buffer, file);
    }

    fn decode_rows(&self, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
        let matrix = AbsmaxMatrix::new(self, buffer);
        for_each_row(self.cols, rows, out, &|row, out| matrix.decode_row(row, out));
    }

    fn with_source<I: Isa>(&self, buffer: &[u8], body: SourceUser<'_, I>) {
        body(&AbsmaxMatrix::new(self, buffer), true);
    }

    fn integer_kernel<'a, D: Dots>(
        &'a self,
        dots: D,
        buffer: &'a [u8],
        product: Product,
        _: usize,
    ) -> Option<Box<dyn IntegerKernel + 'a>> {
        let matrix = (!product.sums_rows).then(|| AbsmaxMatrix::new(self, buffer))?;
        Some(kernel::<D, IntegerNf4Format>(dots, Box::new(matrix.in_integers(dots.isa())?)))
    }
}
