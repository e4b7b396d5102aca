//! Reads a checkpoint's tensors, a chunk of rows at a time.

use burn::tensor::{DType, Device, Tensor, TensorData};
use sha2::{Digest, Sha256};

use super::entry::Extent;
use super::file::{CHUNK, hex};
use super::route::Route;
use super::sink::{Chunk, Made, Sink, Target};
use super::{Checkpoint, Entry, Stored, bitsandbytes};
use crate::format::LANES;
use crate::nn::Role;
use crate::{Error, Format, QTensor, Result};

/// The values of a chunk, unless sixteen rows are more.
const CHUNK_VALUES: usize = 1 << 19;

impl Entry {
    /// The rows of a chunk.
    pub(super) fn chunk_rows(&self) -> usize {
        let [rows, cols] = self.matrix();
        match self.has_separate_rows() {
            true => rows.min((CHUNK_VALUES / cols.max(1)).max(1).next_multiple_of(LANES)),
            false => rows,
        }
    }

    /// The same bytes in rows so short that a chunk is bounded, each a multiple of `block` values.
    pub(super) fn in_short_rows(&self, block: usize) -> Self {
        let (cols, longest) = (self.matrix()[1], CHUNK_VALUES / LANES);
        let mut lengths = (1..=longest / block).rev().map(|blocks| blocks * block);
        let mut entry = self.clone();
        if cols > longest
            && self.has_separate_rows()
            && let Some(len) = lengths.find(|&len| cols.is_multiple_of(len))
        {
            entry.shape = vec![self.values() / len, len];
        }
        entry
    }
}

impl Checkpoint {
    /// A tensor's bytes, as [`QTensor::from_bytes`] or `TensorData` takes them, without its
    /// [scales](Entry::scales).
    ///
    /// # Errors
    ///
    /// If there is no such tensor, its type is unknown, or reading fails.
    pub fn read_bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (index, mut all) = (self.index(name)?, Vec::new());
        let read = self.for_each_chunk(index, None, |chunk| {
            all.extend(chunk.bytes);
            Ok(())
        });
        read.map(|()| all).map_err(|error| error.in_tensor(name))
    }

    /// A tensor in the format that the file has it in. Its leading axes all count as rows.
    ///
    /// # Errors
    ///
    /// As [`Checkpoint::read_bytes`], or if it is in no [`Format`] or is not finite.
    pub fn read_packed(&self, name: &str, device: &Device) -> Result<QTensor> {
        let entry = &self.entries[self.index(name)?];
        let read = || {
            entry.stored.bytes(&entry.shape)?;
            let format = entry.stored.format().ok_or_else(|| {
                Error::InvalidData(format!("it is {}, which cannot be held packed", entry.stored))
            })?;
            if entry.scales().len() > 1
                || matches!(format, Format::Scheme(_)) && entry.shape.len() != 2
            {
                let (shape, problem) =
                    (entry.shape.clone(), "has scales that one matrix cannot hold");
                return Err(Error::InvalidShape { shape, problem });
            }
            self.read_as(self.index(name)?, Target::Packed(format, Role::Embedding), device)
        };
        let Made::Packed(packed, _) = read().map_err(|error| error.in_tensor(name))? else {
            unreachable!("the target is packed")
        };
        Ok(packed)
    }

    /// A tensor's values as f32, in its own shape.
    ///
    /// # Errors
    ///
    /// As [`Checkpoint::read_bytes`], or if packed blocks are not finite.
    pub fn read_floats(&self, name: &str) -> Result<TensorData> {
        let made = self.read_as(self.index(name)?, Target::Dense(DType::F32), &Device::flex());
        let Made::Dense(data) = made.map_err(|error| error.in_tensor(name))? else {
            unreachable!("the target is dense")
        };
        Ok(data)
    }

    /// The SHA-256 digest of a tensor's bytes in hexadecimal, for [`Loader::verify`](super::Loader::verify).
    ///
    /// It covers a bitsandbytes weight's companions too, and any [scales](Entry::scales).
    ///
    /// # Errors
    ///
    /// As [`Checkpoint::read_bytes`].
    pub fn digest(&self, name: &str) -> Result<String> {
        let mut digest = Sha256::new();
        self.for_each_chunk(self.index(name)?, Some(&mut digest), |_| Ok(()))
            .map_err(|error| error.in_tensor(name))?;
        Ok(hex(digest))
    }

    pub(super) fn read_as(&self, index: usize, target: Target, device: &Device) -> Result<Made> {
        let (entry, route) = (&self.entries[index], Route::new(&self.entries[index]));
        self.refuse_foreign(&entry.name)?;
        entry.stored.bytes(&entry.shape)?;
        let mut sink = Sink::new(entry, &route, target, device)?;
        self.for_each_chunk(index, None, |chunk| sink.take(chunk))?;
        sink.finish()
    }

    pub(super) fn for_each_chunk(
        &self,
        index: usize,
        mut digest: Option<&mut Sha256>,
        visit: impl FnMut(&mut Chunk<'_>) -> Result<()>,
    ) -> Result<()> {
        let entry = &self.entries[index];
        self.for_each_chunk_as(index, entry, digest.as_deref_mut(), visit)?;
        digest
            .into_iter()
            .for_each(|digest| digest.update(bytemuck::cast_slice::<_, u8>(entry.scales())));
        Ok(())
    }

    /// Reads a tensor's bytes as those of `entry`, which has as many.
    pub(super) fn for_each_chunk_as(
        &self,
        index: usize,
        entry: &Entry,
        mut digest: Option<&mut Sha256>,
        mut visit: impl FnMut(&mut Chunk<'_>) -> Result<()>,
    ) -> Result<()> {
        let (len, [rows, _]) = (entry.stored.bytes(&entry.shape)?, entry.matrix());
        let mut read = |Extent { file, offset, len }, bytes: &mut Vec<u8>| {
            bytes
                .try_reserve_exact(usize::saturating_sub(len, bytes.len()))
                .map_err(|_| Error::Allocation { bytes: len })?;
            bytes.resize(len, 0);
            for (offset, part) in (offset..).step_by(CHUNK).zip(bytes.chunks_mut(CHUNK)) {
                self.files[file].read_at(offset, part)?;
                digest.iter_mut().for_each(|digest| digest.update(&*part));
            }
            Ok::<_, Error>(())
        };
        match self.extents[index][..] {
            _ if entry.values() == 0 => Ok(()),
            [extent] => {
                let (row_bytes, at_once, mut bytes) = (len / rows, entry.chunk_rows(), Vec::new());
                (0..rows).step_by(at_once).try_for_each(|first| {
                    let count = at_once.min(rows - first);
                    read(
                        Extent {
                            offset: extent.offset + (first * row_bytes) as u64,
                            len: if count == rows { len } else { count * row_bytes },
                            ..extent
                        },
                        &mut bytes,
                    )?;
                    visit(&mut Chunk::new(entry, first..first + count, &bytes))
                })
            }
            ref parts => {
                let mut bytes = vec![Vec::new(); parts.len()];
                parts.iter().zip(&mut bytes).try_for_each(|(&part, bytes)| read(part, bytes))?;
                visit(&mut Chunk::new(entry, 0..rows, &bitsandbytes::assemble(entry, bytes)?))
            }
        }
    }

    /// As [`Checkpoint::sample`], of the matrix that the tensor makes in this role.
    pub(super) fn sample_as(&self, index: usize, role: Role) -> Result<Tensor<2>> {
        let (entry, flex) = (&self.entries[index], Device::flex());
        if !matches!(role, Role::Rows | Role::Columns) {
            return self.sample(index);
        }
        let data = self.read_floats(&entry.name)?;
        let data =
            TensorData::from_bytes(data.into_bytes(), Role::Rows.matrix(&entry.shape), DType::F32);
        let values = role.oriented(Tensor::from_data(data, (&flex, DType::F32)));
        let rows =
            Vec::from_iter(crate::policy::sample_rows(values.dims()[0]).map(|row| row as i64));
        Ok(values.select(0, Tensor::from_data(&rows[..], &flex)))
    }

    /// Some rows of a float tensor, on which a budget can try formats.
    pub(super) fn sample(&self, index: usize) -> Result<Tensor<2>> {
        let (entry, mut values) = (&self.entries[index], Vec::<f32>::new());
        let ([rows, cols], extent) = (entry.matrix(), self.extents[index][0]);
        let picked: Vec<_> = crate::policy::sample_rows(rows).filter(|_| cols > 0).collect();
        if !entry.has_separate_rows() {
            self.for_each_chunk(index, None, |chunk| {
                let all = chunk.floats()?;
                picked.iter().for_each(|row| values.extend(&all[row * cols..][..cols]));
                Ok(())
            })?;
        } else {
            for &row in &picked {
                let row_bytes = Stored::bytes(&entry.stored, &[cols])?;
                let bytes = self.files[extent.file]
                    .read_some(extent.offset + (row * row_bytes) as u64, row_bytes)?;
                values.extend(Chunk::new(entry, row..row + 1, &bytes).floats()?);
            }
        }
        Ok(Tensor::from_data(
            TensorData::new(values, [picked.len(), cols]),
            (&Device::flex(), DType::F32),
        ))
    }
}
