use std::collections::HashSet;
use std::path::Path;

use super::file::Pending;
use super::{Entry, Metadata, bitsandbytes, gguf, safetensors};
use crate::{Error, Result};

/// Writes a GGUF or safetensors file, one tensor at a time.
///
/// The file appears at its path, whole, on [`Writer::finish`]. Until then any file that was there
/// stays, and dropping the writer leaves nothing behind.
#[derive(Debug)]
pub struct Writer {
    file: Pending,
    len: u64,
    /// The entries still to write, each with the places of its parts.
    left: std::vec::IntoIter<(Entry, Vec<u64>)>,
}

type Header = core::result::Result<(Vec<u8>, Vec<u64>, u64), String>;

impl Writer {
    /// Starts a GGUF file of version 3.
    ///
    /// # Errors
    ///
    /// If GGUF cannot hold an entry, two have one name, or the file cannot be made.
    pub fn gguf(path: impl AsRef<Path>, metadata: &Metadata, entries: Vec<Entry>) -> Result<Self> {
        Self::new(path.as_ref(), entries, |_| None, |parts| gguf::header(metadata, parts))
    }

    /// Starts a safetensors file. Entries in NF4 or FP4 are written as bitsandbytes writes them.
    ///
    /// # Errors
    ///
    /// As [`Writer::gguf`]. bitsandbytes has no zero points, and its blocks are powers of two from 32
    /// to 4096.
    pub fn safetensors(path: impl AsRef<Path>, entries: Vec<Entry>) -> Result<Self> {
        Self::new(path.as_ref(), entries, bitsandbytes::parts, safetensors::header)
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
        let (header, offsets, len) = header(&all).map_err(|problem| Error::file(path, problem))?;
        let mut file = Pending::create(path)?;
        file.write_at(0, &header)?;
        let mut offsets = offsets.into_iter();
        let left: Vec<_> = entries
            .into_iter()
            .zip(parts)
            .map(|(entry, parts)| (entry, offsets.by_ref().take(parts.len()).collect()))
            .collect();
        Ok(Self { file, len, left: left.into_iter() })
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
        match offsets[..] {
            [offset] => self.file.write_at(offset, bytes)?,
            _ => offsets
                .iter()
                .zip(bitsandbytes::take_apart(entry, bytes))
                .try_for_each(|(&offset, part)| self.file.write_at(offset, &part))?,
        }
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
            None => self.file.commit(self.len),
        }
    }
}
