//! Encodes a checkpoint's tensors into another file.

use burn::tensor::Device;

use super::sink::encode;
use crate::calibration::{Errors, Guide, LayerStatistics};
use crate::checkpoint::file::{Checkpoint, Chunk, Entry, Writer};
use crate::checkpoint::plan::{Made, Target};
use crate::nn::Role;
use crate::policy::{ErrorSum, Progress};
use crate::{Format, Result};

/// How a tensor is encoded.
#[derive(Clone, Copy)]
pub struct Way<'a> {
    pub role: Role,
    pub statistics: Option<&'a LayerStatistics>,
}

impl Way<'_> {
    pub const PLAIN: Self = Self { role: Role::Embedding, statistics: None };
}

impl Checkpoint {
    /// Gives the error of each tensor that was encoded.
    pub(super) fn write_as(
        &self,
        mut writer: Writer,
        entries: &[Entry],
        ways: &[Way<'_>],
        mut progress: impl FnMut(Progress<'_>),
    ) -> Result<Vec<Option<Errors>>> {
        let (mut done, total) =
            (0, entries.iter().filter_map(Entry::bytes).map(|bytes| bytes as u64).sum());
        let mut errors = Vec::new();
        for (index, (entry, &way)) in entries.iter().zip(ways).enumerate() {
            let (name, bytes) = (&entry.name, entry.bytes().unwrap_or_default());
            progress(Progress { name, bytes, done, total });
            done += bytes as u64;
            let in_rows = entry.has_separate_rows() && self.entries[index].has_separate_rows();
            let error = match (entry.stored.format(), way.statistics) {
                (Some(format), Some(statistics)) if in_rows => {
                    self.write_calibrated(&mut writer, index, format, statistics)
                }
                (Some(format), statistics)
                    if !entry.has_separate_rows() || statistics.is_some() =>
                {
                    self.write_whole(&mut writer, index, format, way)
                }
                _ if bytes == 0 => writer.write(&[]).map(|()| None),
                _ => self.write_in_chunks(&mut writer, index, entry),
            };
            errors.push(error.map_err(|error| error.in_tensor(name))?);
        }
        writer.finish().map(|()| errors)
    }

    /// For a format whose blocks cross rows.
    fn write_whole(
        &self,
        writer: &mut Writer,
        index: usize,
        format: Format,
        Way { role, statistics }: Way<'_>,
    ) -> Result<Option<Errors>> {
        let target = Target::Packed(format, role);
        let Made::Packed(packed, error) =
            self.read_as(index, target, statistics, &Device::flex())?
        else {
            unreachable!("the target is packed")
        };
        writer.write(&packed.to_bytes()).map(|()| error)
    }

    fn write_calibrated(
        &self,
        writer: &mut Writer,
        index: usize,
        format: Format,
        statistics: &LayerStatistics,
    ) -> Result<Option<Errors>> {
        let (dims, rows) = (self.entries[index].matrix(), |rows| self.read_rows(index, rows));
        let (bytes, errors) =
            Guide::new(statistics)?.encode((format, Role::Embedding), dims, &rows)?;
        writer.write(&bytes).map(|()| Some(errors))
    }

    fn write_in_chunks(
        &self,
        writer: &mut Writer,
        index: usize,
        entry: &Entry,
    ) -> Result<Option<Errors>> {
        let own = &self.entries[index];
        // Scales that are written again stay out of the values.
        let source = if entry.scales().is_empty() { own.clone() } else { own.without_scales() };
        let block = |entry: &Entry| entry.stored.format().and_then(Format::row_block).unwrap_or(1);
        let source = source.in_short_rows(block(entry).max(block(own)));
        let format = entry
            .stored
            .format()
            .filter(|_| entry.stored != source.stored || !source.scales().is_empty());
        let mut error = ErrorSum::default();
        let write = |chunk: &mut Chunk<'_>| {
            let rows = chunk.rows.clone();
            if let Some(format) = format.filter(|&format| format != Format::F32) {
                return writer.write_rows(&encode(
                    format,
                    chunk.floats()?,
                    rows,
                    &own.shape,
                    &mut error,
                )?);
            }
            if source.stored.is_float() {
                Format::F32.check_values(
                    chunk.floats()?,
                    rows.start * source.matrix()[1],
                    &own.shape,
                )?;
            }
            match format {
                Some(_) => writer.write_rows(bytemuck::cast_slice(chunk.floats()?)),
                None => writer.write_rows(chunk.bytes),
            }
        };
        self.for_each_chunk_as(index, &source, None, write)?;
        Ok(format
            .filter(|&format| format != Format::F32)
            .map(|_| Errors::of_weights(error.relative())))
    }
}
