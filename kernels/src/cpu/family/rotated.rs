//! `rotated8` and the trellis formats, as a matrix of levels with a rotation before it.

use half::bf16;

use super::{CpuFamily, Floats, Move, SourceUser};
use crate::cpu::isa::{AnyIsa, Isa};
use crate::cpu::rotated::{self, Rotation};
use crate::format::RotatedLayout;
use crate::format::rotated::{LevelsLayout, with_levels};
use crate::{Error, Result};

impl CpuFamily for RotatedLayout {
    fn encode(&self, isa: AnyIsa, values: Floats<'_>, buffer: &mut [u8]) -> Result<()> {
        rotated::encode(isa, self, 1, values, buffer)
    }

    fn read_file(&self, rows: usize, file: &[u8], buffer: &mut [u8]) -> Result<()> {
        if file.is_empty() {
            return Ok(());
        }
        let (checksum, file) = file.split_at(self.checksum_bytes());
        if !checksum.is_empty() && checksum != crc32fast::hash(file).to_le_bytes() {
            return Err(Error::InvalidData(
                "it is damaged: its bytes do not have their checksum".to_owned(),
            ));
        }
        self.read_rotation(file)?;
        let ((levels, rotation), (own, end)) =
            (self.split(file), buffer.split_at_mut(self.rotation_at()));
        end.copy_from_slice(rotation);
        // A weight sums a block of levels, and must stay finite.
        let is_bad = |scale: f32| !(scale * 8192.0).is_finite();
        let bad_row = match self.levels() {
            LevelsLayout::Bytes(_) => levels
                .chunks(levels.len() / rows)
                .position(|row| is_bad(f32::from_le_bytes(row.as_chunks().0[0]))),
            LevelsLayout::Trellis(layout) => layout
                .file_rows(levels)
                .position(|row| is_bad(bf16::from_le_bytes([row[0], row[1]]).to_f32())),
        };
        super::refuse_row(self.format(), bad_row)?;
        with_levels!(self.levels(), layout => layout.read_file(rows, levels, own))
    }

    fn copy_rows(&self, (source, bytes): (&Self, &[u8]), rows: &[Move], buffer: &mut [u8]) {
        let ((levels, rotation), (own, end)) =
            (source.split(bytes), buffer.split_at_mut(self.rotation_at()));
        end.copy_from_slice(rotation);
        match (self.levels(), source.levels()) {
            (LevelsLayout::Bytes(to), LevelsLayout::Bytes(from)) => {
                to.copy_rows((&from, levels), rows, own)
            }
            (LevelsLayout::Trellis(to), LevelsLayout::Trellis(from)) => {
                to.copy_rows((&from, levels), rows, own)
            }
            (LevelsLayout::Bytes(to), LevelsLayout::Trellis(from)) => {
                from.copy_as_bytes(levels, rows, &to, own)
            }
            _ => unreachable!("bytes stay bytes"),
        }
    }

    fn write_file(&self, buffer: &[u8], file: &mut [u8]) {
        let ((levels, rotation), (checksum, file)) =
            (self.split(buffer), file.split_at_mut(self.checksum_bytes()));
        let (own, end) = file.split_at_mut(file.len() - rotation.len());
        end.copy_from_slice(rotation);
        with_levels!(self.levels(), layout => layout.write_file(levels, own));
        if !checksum.is_empty() {
            checksum.copy_from_slice(&crc32fast::hash(file).to_le_bytes());
        }
    }

    fn decode_rows(&self, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
        if !out.is_empty() {
            with_levels!(self.levels(), layout => layout.decode_rows(self.split(buffer).0, rows, out));
            Rotation::of(self, buffer).restore(AnyIsa::selected(), out);
        }
    }

    /// That of the levels, which meet rotated inputs.
    fn with_source<I: Isa>(&self, buffer: &[u8], body: SourceUser<'_, I>) {
        with_levels!(self.levels(), layout => layout.with_source(self.split(buffer).0, body));
    }
}
