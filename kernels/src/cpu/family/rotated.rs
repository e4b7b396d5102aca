//! [`Format::Rotated8`](crate::Format::Rotated8), as a matrix of levels with a rotation before it.

use super::{CpuFamily, Floats, Move, SourceUser};
use crate::Result;
use crate::cpu::isa::{AnyIsa, Isa};
use crate::cpu::rotated::{self, Rotation};
use crate::format::{FamilyLayout, RotatedLayout};

impl CpuFamily for RotatedLayout {
    fn encode(&self, isa: AnyIsa, values: Floats<'_>, buffer: &mut [u8]) -> Result<()> {
        rotated::encode(isa, self, 1, values, buffer)
    }

    fn read_file(&self, rows: usize, file: &[u8], buffer: &mut [u8]) -> Result<()> {
        if file.is_empty() {
            return Ok(());
        }
        self.read_rotation(file)?;
        let ((levels, rotation), (own, end)) =
            (self.split(file), buffer.split_at_mut(self.levels().memory_bytes()));
        end.copy_from_slice(rotation);
        // A weight sums a block of levels, and must stay finite.
        let mut scales = levels
            .chunks(self.levels().file_row_bytes())
            .map(|row| f32::from_le_bytes(row.as_chunks().0[0]));
        super::refuse_row(self.format(), scales.position(|scale| !(scale * 8192.0).is_finite()))?;
        self.levels().read_file(rows, levels, own)
    }

    fn copy_rows(&self, (source, bytes): (&Self, &[u8]), rows: &[Move], buffer: &mut [u8]) {
        let ((levels, rotation), (own, end)) =
            (source.split(bytes), buffer.split_at_mut(self.levels().memory_bytes()));
        end.copy_from_slice(rotation);
        self.levels().copy_rows((&source.levels(), levels), rows, own);
    }

    fn write_file(&self, buffer: &[u8], file: &mut [u8]) {
        let ((levels, rotation), (own, end)) =
            (self.split(buffer), file.split_at_mut(self.levels().file_bytes()));
        end.copy_from_slice(rotation);
        self.levels().write_file(levels, own);
    }

    fn decode_rows(&self, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
        if !out.is_empty() {
            self.levels().decode_rows(self.split(buffer).0, rows, out);
            Rotation::of(self, buffer).restore(AnyIsa::selected(), out);
        }
    }

    fn with_source<I: Isa>(&self, _: &[u8], _: SourceUser<'_, I>) {
        unreachable!("its products take the levels as a matrix of their own")
    }
}
