//! Reads a tensor's bytes, a chunk of rows at a time.

use core::ops::Range;

use burn_quant_kernels::cpu::cut;
use burn_quant_kernels::format::{LANES, Layout};
use sha2::{Digest, Sha256};

use super::chunk::Chunk;
use super::entry::Extent;
use super::handle::{CHUNK, hex};
use super::kinds::Reader;
use super::{Checkpoint, Entry, bitsandbytes};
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

/// Gives any of a tensor's rows, or all at once if they are not separate.
pub struct Rows<'a> {
    checkpoint: &'a Checkpoint,
    entry: &'a Entry,
    origin: Origin<'a>,
    /// The size of all rows.
    len: usize,
    order: Vec<u8>,
}

enum Origin<'a> {
    Run(Extent),
    Bitsandbytes(&'a [Extent]),
    Assembled(Box<Reader<'a>>),
}

fn resize(bytes: &mut Vec<u8>, len: usize) -> Result<()> {
    let more = len.saturating_sub(bytes.len());
    bytes.try_reserve_exact(more).map_err(|_| Error::allocation(len))?;
    bytes.resize(len, 0);
    Ok(())
}

impl Rows<'_> {
    /// Also hashes what it reads, if there is a digest.
    fn read<'a>(
        &'a self,
        rows: Range<usize>,
        bytes: &'a mut Vec<u8>,
        mut digest: Option<&mut Sha256>,
    ) -> Result<Chunk<'a>> {
        let (all, mut hash) = (self.entry.matrix()[0], |bytes: &[u8]| {
            digest.iter_mut().for_each(|digest| digest.update(bytes));
        });
        let len = if rows.len() == all { self.len } else { rows.len() * (self.len / all) };
        match &self.origin {
            Origin::Run(extent) => {
                let offset = extent.offset + (rows.start * (self.len / all)) as u64;
                self.checkpoint.read_extent(Extent { offset, len, ..*extent }, bytes)?;
                hash(bytes);
            }
            Origin::Assembled(reader) => {
                resize(bytes, len)?;
                reader.read(rows.clone(), bytes)?;
                hash(bytes);
            }
            Origin::Bitsandbytes(extents) => {
                let mut parts = vec![Vec::new(); extents.len()];
                for (&extent, part) in extents.iter().zip(&mut parts) {
                    self.checkpoint.read_extent(extent, part)?;
                    hash(part);
                }
                *bytes = bitsandbytes::assemble(self.entry, parts)?;
            }
        }
        Ok(Chunk::new(self.entry, rows, bytes, &self.order))
    }

    pub fn floats(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        Ok(self.read(rows, &mut Vec::new(), None)?.floats()?.to_vec())
    }
}

impl Checkpoint {
    /// A tensor's bytes, as [`QTensor::from_bytes`](crate::QTensor::from_bytes) or `TensorData` takes
    /// them, without its [scales](Entry::scales). Those of gpt-oss's experts have a row for each
    /// output, although their shape is listed with the inputs first.
    ///
    /// # Errors
    ///
    /// If there is no such tensor, its type is unknown, or reading fails.
    pub fn read_bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (index, mut all) = (self.index(name)?, Vec::new());
        let read = self.for_each_chunk(index, None, |chunk| {
            all.extend(chunk.bytes);
            if chunk.rows.end == self.entries[index].matrix()[0] {
                all.extend(chunk.order);
            }
            Ok(())
        });
        read.map(|()| all).map_err(|error| error.in_tensor(name))
    }

    /// The SHA-256 digest of a tensor's bytes in hexadecimal, for [`Loader::verify`](crate::checkpoint::Loader::verify).
    ///
    /// It covers all that a weight's companions add to it, and any [scales](Entry::scales).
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
        entry.stored.bytes(&entry.shape)?;
        if entry.values() == 0 {
            return Ok(());
        }
        let (source, mut bytes) = (self.rows_as(index, entry)?, Vec::new());
        for rows in cut(0..entry.matrix()[0], entry.chunk_rows()) {
            visit(&mut source.read(rows, &mut bytes, digest.as_deref_mut())?)?;
        }
        digest.into_iter().for_each(|digest| digest.update(&source.order));
        Ok(())
    }

    /// The tensor must not be empty.
    pub(crate) fn rows(&self, index: usize) -> Result<Rows<'_>> {
        self.rows_as(index, &self.entries[index])
    }

    fn rows_as<'a>(&'a self, index: usize, entry: &'a Entry) -> Result<Rows<'a>> {
        let (shape, mut order) = (&entry.as_stored().shape, Vec::new());
        let order_bytes = match entry.stored.format() {
            Some(format) if !shape.is_empty() => Layout::new(format, shape)?.order_bytes(),
            _ => 0,
        };
        let len = entry.stored.bytes(shape)? - order_bytes;
        let origin = match (self.assemblies.get(&entry.name), &self.extents[index][..]) {
            (Some(assembly), _) => {
                order.extend(bytemuck::cast_slice::<_, u8>(&assembly.order));
                Origin::Assembled(Reader::new(self, assembly)?.into())
            }
            (None, &[run]) => {
                let offset = run.offset + len as u64;
                self.read_extent(Extent { offset, len: order_bytes, ..run }, &mut order)?;
                Origin::Run(run)
            }
            (None, parts) => Origin::Bitsandbytes(parts),
        };
        Ok(Rows { checkpoint: self, entry, origin, len, order })
    }

    pub(super) fn read_extent(&self, extent: Extent, bytes: &mut Vec<u8>) -> Result<()> {
        resize(bytes, extent.len)?;
        let mut parts = (extent.offset..).step_by(CHUNK).zip(bytes.chunks_mut(CHUNK));
        parts.try_for_each(|(offset, part)| self.files[extent.file].read_at(offset, part))
    }
}
