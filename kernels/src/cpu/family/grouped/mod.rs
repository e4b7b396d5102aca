//! The [`Grouped`](crate::Grouped) formats. Their kernels see the inputs in the stored order.

mod encode;
mod floats;
mod integers;

pub use encode::round_again;

use rayon::prelude::*;

use super::{CpuFamily, Floats, Move, Rounder, Row, SourceUser, Subject, Typed};
use super::{fill_tiles, for_each_row, refuse_row};
use crate::Result;
use crate::cpu::int8::IntegerKernel;
use crate::cpu::isa::{AnyIsa, Dots, Isa};
use crate::format::grouped::GroupedRow;
use crate::format::{FamilyLayout, GroupedLayout, LANES, Layout, Product};

impl CpuFamily for GroupedLayout {
    fn encode(&self, isa: AnyIsa, values: Floats<'_>, buffer: &mut [u8]) -> Result<()> {
        encode::encode(isa, self, values, buffer)
    }

    fn rounder<'a>(&'a self, isa: AnyIsa, subject: Subject<'_>) -> Result<Box<dyn Rounder + 'a>> {
        Ok(Box::new(encode::GroupedGrid::new(isa, self, subject)?))
    }

    fn place_rows(&self, rows: &[Row<'_>], buffer: &mut [u8]) -> Result<()> {
        let bad_row = fill_tiles(self.tiles_mut(buffer), rows, self.cols, &|rows, tile| {
            let mut row = GroupedRow::new(self);
            rows.iter().find_map(|&(index, bytes)| {
                row.unpack(self, bytes);
                self.write_row(tile, index % LANES, &row);
                (!row.is_finite(self.format)).then_some(index)
            })
        });
        refuse_row(self.format(), bad_row)
    }

    fn copy_rows(&self, (source, bytes): (&Self, &[u8]), rows: &[Move], buffer: &mut [u8]) {
        buffer[self.order_at()..].copy_from_slice(&bytes[source.order_at()..]);
        fill_tiles(self.tiles_mut(buffer), rows, self.cols, &|rows, tile| {
            let mut row = GroupedRow::new(self);
            for &(to, from) in rows {
                source.read_row(bytes, from, &mut row);
                self.write_row(tile, to % LANES, &row);
            }
            None
        });
    }

    fn write_file(&self, buffer: &[u8], file: &mut [u8]) {
        let (rows, order) = file.split_at_mut(file.len() - self.order_bytes());
        order.copy_from_slice(&buffer[self.order_at()..]);
        rows.par_chunks_mut(self.file_row_bytes()).enumerate().for_each_init(
            || GroupedRow::new(self),
            |row, (index, out)| {
                self.read_row(buffer, index, row);
                row.pack(self, out);
            },
        );
    }

    fn decode_rows(&self, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
        let order = Layout::from(*self).order(buffer);
        for_each_row(self.cols, rows, out, &|index, out| {
            let mut row = GroupedRow::new(self);
            self.read_row(buffer, index, &mut row);
            let groups = out.chunks_mut(self.group()).zip(row.codes.chunks(self.group()));
            for ((out, codes), &numbers) in groups.zip(&row.numbers) {
                for (out, &code) in out.iter_mut().zip(codes) {
                    *out = self.format.value(numbers, code);
                }
            }
            if let Some(order) = order {
                crate::cpu::order::restore(order, out);
            }
        });
    }

    fn with_source<I: Isa>(&self, buffer: &[u8], body: SourceUser<'_, I>) {
        body(&Typed::<_, ()>::new(self, buffer), true);
    }

    fn integer_kernel<'a, D: Dots>(
        &'a self,
        dots: D,
        buffer: &'a [u8],
        product: Product,
        _: usize,
    ) -> Option<Box<dyn IntegerKernel + 'a>> {
        if product.sums_rows { None } else { integers::integer_kernel(dots, self, buffer) }
    }
}
