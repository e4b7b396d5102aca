//! Reads a tensor's bytes, a chunk of rows at a time.

use sha2::{Digest, Sha256};

use super::chunk::Chunk;
use super::entry::Extent;
use super::handle::{CHUNK, hex};
use super::{Checkpoint, Entry, bitsandbytes};
use crate::format::LANES;
use crate::{Error, Result};

/// The values of a chunk, unless sixteen rows are more.
const CHUNK_VALUES: usize = 1 << 19;

impl Entry {
    /// The rows of a chunk.
    pub(crate) fn chunk_rows(&self) -> usize {
        let [rows, cols] = self.matrix();
        match self.has_separate_rows() {
            true => rows.min((CHUNK_VALUES / cols.max(1)).max(1).next_multiple_of(LANES)),
            false => rows,
        }
    }

    /// The same bytes in rows so short that a chunk is bounded, each a multiple of `block` values.
    pub(crate) fn in_short_rows(&self, block: usize) -> Self {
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
    /// A tensor's bytes, as [`QTensor::from_bytes`](crate::QTensor::from_bytes) or `TensorData` takes
    /// them, without its [scales](Entry::scales).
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

    /// The SHA-256 digest of a tensor's bytes in hexadecimal, for [`Loader::verify`](crate::checkpoint::Loader::verify).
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

    /// A small tensor's values.
    pub(super) fn values(&self, name: &str) -> Result<Vec<f32>> {
        let mut all = Vec::new();
        let read = self.for_each_chunk(self.index(name)?, None, |chunk| {
            all.extend(chunk.floats()?);
            Ok(())
        });
        read.map(|()| all).map_err(|error| error.in_tensor(name))
    }

    pub(crate) fn for_each_chunk(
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
    pub(crate) fn for_each_chunk_as(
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
}
