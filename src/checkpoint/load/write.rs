//! Encodes a checkpoint's tensors into another file.

use core::ops::Range;
use std::borrow::Cow;

use burn::tensor::Device;
use burn_quant_kernels::calibration::{ErrorSum, Errors, Guide, LayerStatistics};

use super::encoded::Encoded;
use crate::checkpoint::file::{Checkpoint, Chunk, Entry, Writer};
use crate::checkpoint::plan::{Made, Route, Target};
use crate::nn::Role;
use crate::policy::{Packer, Progress, quantize, quantize_blocks};
use crate::{Format, Result};

/// How a tensor is encoded.
#[derive(Clone)]
pub struct Way<'a> {
    pub role: Role,
    /// None, or those of each of the equal parts of its rows, which are its experts.
    pub statistics: Vec<Option<&'a LayerStatistics>>,
    /// A new scale for the whole tensor, which its values are divided by.
    pub scale: f32,
}

impl Way<'_> {
    pub const PLAIN: Self = Self { role: Role::Embedding, statistics: Vec::new(), scale: 1.0 };

    fn unscaled<'v>(&self, values: impl Into<Cow<'v, [f32]>>) -> Cow<'v, [f32]> {
        let mut values = values.into();
        if self.scale != 1.0 {
            values.to_mut().iter_mut().for_each(|value| *value /= self.scale);
        }
        values
    }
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
        for (index, (entry, way)) in entries.iter().zip(ways).enumerate() {
            let (name, bytes) = (&entry.name, entry.bytes().unwrap_or_default());
            progress(Progress { name, bytes, done, total });
            done += bytes as u64;
            let in_rows = entry.has_separate_rows() && self.entries[index].has_separate_rows();
            let is_calibrated = !way.statistics.is_empty();
            let is_unchanged = entry.stored == self.entries[index].stored;
            let error = match entry.stored.format() {
                Some(Format::Grouped(_)) if is_unchanged => {
                    self.read_bytes(name).and_then(|bytes| writer.write(&bytes)).map(|()| None)
                }
                Some(format) if format.is_rotated() && !is_unchanged && bytes > 0 => {
                    self.write_rotated(&mut writer, index, format, way)
                }
                Some(format) if entry.is_turned() && entry.has_separate_rows() => {
                    self.write_turned(&mut writer, index, format)
                }
                Some(format) if is_calibrated && in_rows => {
                    self.write_calibrated(&mut writer, index, format, way)
                }
                Some(format) if is_calibrated || !entry.has_separate_rows() => {
                    self.write_whole(&mut writer, index, format, way)
                }
                _ if bytes == 0 => writer.write(&[]).map(|()| None),
                _ => self.write_in_chunks(&mut writer, index, entry, way),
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
        way: &Way<'_>,
    ) -> Result<Option<Errors>> {
        let target = Target::Packed(format, way.role);
        let statistics = if let [one] = way.statistics[..] { one } else { None };
        // The file's list of tensors is written already. It has the scale that `quantize` finds, or none.
        let pack: Packer = if way.scale == 1.0 { quantize_blocks } else { quantize };
        let route = Route::new(&self.entries[index]);
        let Made::Packed(packed, error) =
            self.read_by(index, &route, target, (statistics, pack), &Device::flex())?
        else {
            unreachable!("the target is packed")
        };
        writer.write(&packed.to_bytes()).map(|()| error)
    }

    /// All rows share a rotation, so they are read twice.
    fn write_rotated(
        &self,
        writer: &mut Writer,
        index: usize,
        format: Format,
        way: &Way<'_>,
    ) -> Result<Option<Errors>> {
        let (entry, source) = (self.entries[index].as_stored(), self.rows(index)?);
        let dims @ [rows, cols] = entry.matrix();
        let whole = (!entry.has_separate_rows()).then(|| source.floats(0..rows)).transpose()?;
        let values = |rows: Range<usize>| {
            let values = match &whole {
                Some(whole) => whole[rows.start * cols..rows.end * cols].to_vec(),
                None => source.floats(rows.clone())?,
            };
            format.check_values(&values, rows.start * cols, &entry.shape).map(|()| values)
        };
        let (encoded, errors) =
            Encoded::rotated(format, (dims, way.role.taps()), &values, &way.statistics)?;
        writer.write(&encoded.to_file()).map(|()| Some(errors))
    }

    fn write_calibrated(
        &self,
        writer: &mut Writer,
        index: usize,
        format: Format,
        way: &Way<'_>,
    ) -> Result<Option<Errors>> {
        let statistics = &way.statistics;
        let (entry, source) = (self.entries[index].as_stored(), self.rows(index)?);
        let dims @ [rows, _] = [entry.matrix()[0] / statistics.len(), entry.matrix()[1]];
        let mut all = Vec::new();
        for (part, statistics) in statistics.iter().enumerate() {
            let values = |own: Range<usize>| {
                Ok(way
                    .unscaled(source.floats(part * rows + own.start..part * rows + own.end)?)
                    .into_owned())
            };
            let (encoded, errors) = match statistics {
                Some(statistics) => {
                    Encoded::calibrated(format, (dims, 1), &values, &Guide::new(statistics)?)?
                }
                None => {
                    let (place, mut error) = (part * rows..(part + 1) * rows, ErrorSum::default());
                    let encoded =
                        Encoded::new(format, &values(0..rows)?, place, &entry.shape, &mut error)?;
                    (encoded, Errors::of_weights(error.relative()))
                }
            };
            writer.write_rows(&encoded.to_file())?;
            all.push(errors);
        }
        Ok(Some(Errors::mean(&all)))
    }

    /// For experts that are listed with their inputs first, and are to be written so.
    fn write_turned(
        &self,
        writer: &mut Writer,
        index: usize,
        format: Format,
    ) -> Result<Option<Errors>> {
        let (shape, source) = (&self.entries[index].shape, self.rows(index)?);
        let ([experts, inputs, outputs], mut error) =
            ([0, 1, 2].map(|axis| shape[axis]), ErrorSum::default());
        for expert in 0..experts {
            let values = source.floats(expert * outputs..(expert + 1) * outputs)?;
            let turned = (0..inputs).flat_map(|input| values[input..].iter().step_by(inputs));
            let (turned, rows) =
                (Vec::from_iter(turned.copied()), expert * inputs..(expert + 1) * inputs);
            writer
                .write_rows(&Encoded::new(format, &turned, rows, shape, &mut error)?.to_file())?;
        }
        Ok((format != Format::F32).then(|| Errors::of_weights(error.relative())))
    }

    fn write_in_chunks(
        &self,
        writer: &mut Writer,
        index: usize,
        entry: &Entry,
        way: &Way<'_>,
    ) -> Result<Option<Errors>> {
        let own = &*self.entries[index].as_stored();
        // Scales that are written again stay out of the values.
        let source = if entry.scales().is_empty() || way.scale != 1.0 {
            own.clone()
        } else {
            own.without_scales()
        };
        let block = |entry: &Entry| entry.stored.format().and_then(Format::row_block).unwrap_or(1);
        let has_groups = |entry: &Entry| matches!(entry.stored.format(), Some(Format::Grouped(_)));
        let source = match self.is_assembled(own) || has_groups(own) || has_groups(entry) {
            true => source,
            false => source.in_short_rows(block(entry).max(block(own))),
        };
        let format = entry
            .stored
            .format()
            .filter(|_| entry.stored != source.stored || !source.scales().is_empty());
        let mut error = ErrorSum::default();
        let write = |chunk: &mut Chunk<'_>| {
            let rows = chunk.rows.clone();
            if let Some(format) = format.filter(|&format| format != Format::F32) {
                let values = way.unscaled(chunk.floats()?);
                let encoded = Encoded::new(format, &values, rows, &own.shape, &mut error)?;
                return writer.write_rows(&encoded.to_file());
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
