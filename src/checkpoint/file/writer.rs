//! Writes a GGUF or safetensors file, one tensor at a time.

use std::collections::HashSet;
use std::path::Path;

use super::kinds::written::{self, CONFIG_KEY};
use super::{
    Entry, Metadata, OutputFile, Value, bitsandbytes, gguf, own, safetensors, tensor_scales,
};
use crate::{Error, Format, Result};

/// Writes a GGUF or safetensors file, one tensor at a time.
///
/// It is an [`OutputFile`], which appears at its path on [`Writer::finish`]. The bytes are written
/// as they are given, whatever they decode to.
#[derive(Debug)]
pub struct Writer {
    file: OutputFile,
    len: u64,
    /// The entries still to write, each with the places of its parts.
    left: std::vec::IntoIter<(Entry, Vec<u64>)>,
    /// The bytes of the first of them that are written.
    written: usize,
    /// Its rows so far, if it can only be written whole.
    waiting: Vec<u8>,
}

type Header = core::result::Result<(Vec<u8>, Vec<u64>, u64), String>;

impl Writer {
    /// Starts a GGUF file of version 3.
    ///
    /// # Errors
    ///
    /// If GGUF cannot hold an entry, two have one name, or the file cannot be made.
    pub fn gguf(path: impl AsRef<Path>, metadata: &Metadata, entries: Vec<Entry>) -> Result<Self> {
        Self::new(path.as_ref(), entries, tensor_scales::parts, |parts| {
            gguf::header(metadata, parts)
        })
    }

    /// Starts a safetensors file. Entries in NF4 or FP4 are written as bitsandbytes writes them.
    ///
    /// A matrix `NAME.weight` of [`Grouped`](crate::Grouped) integers is written as compressed-tensors'
    /// `pack-quantized`. The metadata then has the `quantization_config` that a `config.json` needs.
    ///
    /// # Errors
    ///
    /// As [`Writer::gguf`]. bitsandbytes has no zero points, and its blocks are powers of two from 32
    /// to 4096.
    pub fn safetensors(path: impl AsRef<Path>, entries: Vec<Entry>) -> Result<Self> {
        Self::safetensors_with(path, &Metadata::new(), entries)
    }

    /// As [`Writer::safetensors`], with the file's `__metadata__`.
    ///
    /// # Errors
    ///
    /// As [`Writer::safetensors`], or if a value is no text.
    pub fn safetensors_with(
        path: impl AsRef<Path>,
        metadata: &Metadata,
        entries: Vec<Entry>,
    ) -> Result<Self> {
        if let Some(Entry { name, .. }) = entries.iter().find(|entry| !entry.scales().is_empty()) {
            return Err(Error::file(
                path.as_ref(),
                format!("safetensors cannot hold the scale of tensor {name:?}"),
            ));
        }
        let mut metadata = metadata.clone();
        metadata.extend(
            written::config(&entries).map(|json| (CONFIG_KEY.to_owned(), Value::String(json))),
        );
        let parts_of = |entry: &Entry| bitsandbytes::parts(entry).or_else(|| written::parts(entry));
        Self::new(path.as_ref(), entries, parts_of, |parts| safetensors::header(&metadata, parts))
    }

    /// Starts a safetensors file that only this crate understands, and in which an entry may have any format.
    ///
    /// # Errors
    ///
    /// If two entries have one name, a value of the metadata is no text, or the file cannot be made.
    pub fn for_burn(
        path: impl AsRef<Path>,
        metadata: &Metadata,
        entries: Vec<Entry>,
    ) -> Result<Self> {
        let mut metadata = metadata.clone();
        let entries = own::as_bytes(&entries, &mut metadata);
        Self::new(path.as_ref(), entries, |_| None, |parts| safetensors::header(&metadata, parts))
    }

    fn new(
        path: &Path,
        entries: Vec<Entry>,
        parts_of: fn(&Entry) -> Option<Vec<Entry>>,
        header: impl FnOnce(&[Entry]) -> Header,
    ) -> Result<Self> {
        entries.iter().try_for_each(Entry::check_shape)?;
        let parts: Vec<_> = entries
            .iter()
            .map(|entry| parts_of(entry).unwrap_or_else(|| vec![entry.clone()]))
            .collect();
        let (all, mut names) = (parts.concat(), HashSet::new());
        if let Some(twice) = all.iter().find(|entry| !names.insert(&entry.name)) {
            return Err(Error::file(path, format!("there are two tensors named {:?}", twice.name)));
        }
        if let Some(Entry { name, .. }) = all.iter().find(|entry| !entry.scales().is_empty()) {
            return Err(Error::file(
                path,
                format!("tensor {name:?} has a scale, and is no weight"),
            ));
        }
        let (header, offsets, len) = header(&all).map_err(|problem| Error::file(path, problem))?;
        let mut file = OutputFile::create(path)?;
        file.write_at(0, &header)?;
        let mut offsets = offsets.into_iter();
        let left: Vec<_> = entries
            .into_iter()
            .zip(parts)
            .map(|(entry, parts)| (entry, offsets.by_ref().take(parts.len()).collect()))
            .collect();
        Ok(Self { file, len, left: left.into_iter(), written: 0, waiting: Vec::new() })
    }

    /// Writes the next entry's bytes, as [`QTensor::to_bytes`](crate::QTensor::to_bytes) or `TensorData` has them.
    ///
    /// # Errors
    ///
    /// If they are not as many as the entry takes, all entries are written, or writing fails.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let (entry, offsets) = self.left.as_slice().first().ok_or_else(|| {
            Error::InvalidData("every tensor has been written already".to_owned())
        })?;
        let expected = entry.stored.bytes(&entry.shape)?;
        if bytes.len() != expected {
            return Err(Error::InvalidData(format!(
                "it takes {expected} bytes, and {} were given",
                bytes.len()
            ))
            .in_tensor(&entry.name));
        }
        let parts = match entry.stored.format() {
            Some(Format::Grouped(_)) => written::take_apart(entry, bytes),
            _ if entry.has_separate_rows() => return self.write_rows(bytes),
            _ => bitsandbytes::take_apart(entry, bytes),
        };
        let mut parts = offsets.iter().zip(parts);
        parts.try_for_each(|(&offset, part)| self.file.write_at(offset, &part))?;
        self.left.next();
        Ok(())
    }

    /// Writes some more of the next entry's rows.
    pub(crate) fn write_rows(&mut self, bytes: &[u8]) -> Result<()> {
        let (entry, offsets) = &self.left.as_slice()[0];
        if let Some(Format::Grouped(_)) = entry.stored.format() {
            self.waiting.extend(bytes);
            if Some(self.waiting.len()) != entry.bytes() {
                return Ok(());
            }
            let whole = core::mem::take(&mut self.waiting);
            return self.write(&whole);
        }
        self.file.write_at(offsets[0] + self.written as u64, bytes)?;
        if Some(self.written + bytes.len()) != entry.bytes() {
            self.written += bytes.len();
            return Ok(());
        }
        if let Some(&offset) = offsets.get(1) {
            self.file.write_at(offset, bytemuck::cast_slice(entry.scales()))?;
        }
        self.written = 0;
        self.left.next();
        Ok(())
    }

    /// Gives the file its name.
    ///
    /// # Errors
    ///
    /// If an entry has not been written, or the file cannot be renamed.
    pub fn finish(mut self) -> Result<()> {
        match self.left.next() {
            Some((entry, _)) => {
                Err(Error::InvalidData("it has not been written".to_owned()).in_tensor(&entry.name))
            }
            None => self.file.set_len(self.len).and_then(|()| self.file.finish()),
        }
    }
}
