//! A checkpoint's files, and where each tensor lies in them.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::assembly::Assembly;
use super::entry::Extent;
use super::handle::Handle;
use super::header::Header;
use super::{Entry, Metadata};
use crate::{Error, Result};

/// An open GGUF, safetensors or burnpack checkpoint, in one file or several.
///
/// It keeps its files open and reads from those, whatever happens to their paths.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(crate) files: Vec<Arc<Handle>>,
    pub(crate) entries: Vec<Entry>,
    /// Each entry's bytes: one run, or those of a bitsandbytes weight and its companions.
    pub(crate) extents: Vec<Vec<Extent>>,
    /// The entries that burn-store saved packed.
    pub(crate) saved_layers: HashSet<String>,
    /// The entries that another tool stored as several tensors, whose extents say nothing.
    pub(super) assemblies: HashMap<String, Assembly>,
    /// What each entry is that belongs to a layer of another tool's, and cannot be read.
    pub(super) foreign: HashMap<String, String>,
    /// The index of shards and the configs, which are only kept to be told from an output.
    pub(super) side_files: Vec<Arc<Handle>>,
    pub(super) metadata: Metadata,
    by_name: HashMap<String, usize>,
    pub(super) is_gguf: bool,
    pub(super) is_own: bool,
}

impl Checkpoint {
    pub(super) fn empty() -> Self {
        Self {
            files: Vec::new(),
            entries: Vec::new(),
            extents: Vec::new(),
            saved_layers: HashSet::new(),
            foreign: HashMap::new(),
            assemblies: HashMap::new(),
            side_files: Vec::new(),
            metadata: Metadata::new(),
            by_name: HashMap::new(),
            is_gguf: false,
            is_own: false,
        }
    }

    /// Takes entries off the list that have become a part of others.
    pub(crate) fn forget(&mut self, indices: &[usize]) {
        let gone: HashSet<_> = indices.iter().collect();
        let all = self.entries.drain(..).zip(self.extents.drain(..)).enumerate();
        (self.entries, self.extents) =
            all.filter(|(index, _)| !gone.contains(index)).map(|(_, both)| both).unzip();
        self.by_name = self.entries.iter().map(|entry| entry.name.clone()).zip(0..).collect();
    }

    /// Refuses a path to write to that leads to one of its own files, however it is spelt.
    ///
    /// # Errors
    ///
    /// If it does.
    pub fn check_output(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        // Opening a pipe would wait for its writer.
        let Some(Ok(output)) = path.is_file().then(|| same_file::Handle::from_path(path)) else {
            return Ok(());
        };
        match self.files.iter().chain(&self.side_files).find(|file| file.is(&output)) {
            Some(file) => Err(Error::file(
                path,
                format!("it is the input {:?}, which would be lost", file.path),
            )),
            None => Ok(()),
        }
    }

    /// The tensors, in the order of the files.
    pub fn tensors(&self) -> &[Entry] {
        &self.entries
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&Entry> {
        self.index(name).ok().map(|index| &self.entries[index])
    }

    /// The metadata of the first file.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Whether it is GGUF, and not safetensors.
    pub fn is_gguf(&self) -> bool {
        self.is_gguf
    }

    /// Whether it was written for [`Runtime::Burn`](crate::Runtime::Burn).
    pub fn is_for_burn(&self) -> bool {
        self.is_own
    }

    /// Whether another tool stored the entry as several tensors.
    pub(crate) fn is_assembled(&self, entry: &Entry) -> bool {
        self.assemblies.contains_key(&entry.name)
    }

    /// The memory that reading an entry takes beside a chunk.
    pub(crate) fn held_while_reading(&self, entry: &Entry) -> usize {
        self.assemblies.get(&entry.name).map_or(0, Assembly::scratch_bytes)
    }

    pub(crate) fn index(&self, name: &str) -> Result<usize> {
        self.by_name
            .get(name)
            .copied()
            .ok_or_else(|| self.files[0].refuse(format!("it has no tensor {name:?}")))
    }

    pub(super) fn add(&mut self, header: Header, mut file: Handle) -> Result<()> {
        let mut tensors = header.tensors;
        tensors.sort_by_key(|(entry, offset)| (*offset, entry.values() > 0));
        let (mut end, mut last) = (0, String::new());
        for (entry, offset) in tensors {
            // The size of an unknown type is unknown too.
            let (name, len) = (&entry.name, entry.bytes().unwrap_or(0));
            let own_end = offset.saturating_add(len as u64);
            if own_end > file.len && entry.values() > 0 {
                return Err(file.refuse(format!(
                    "it is cut short: tensor {name:?} ends at byte {own_end} of {}",
                    file.len
                )));
            }
            if len > 0 {
                if offset < end {
                    return Err(file.refuse(format!("the tensors {last:?} and {name:?} overlap")));
                }
                (end, last) = (own_end, name.clone());
            }
            if self.by_name.insert(name.clone(), self.entries.len()).is_some() {
                return Err(file.refuse(format!("there are two tensors named {name:?}")));
            }
            self.extents.push(vec![Extent { file: self.files.len(), offset, len }]);
            self.entries.push(entry);
        }
        if self.files.is_empty() {
            self.metadata = header.metadata;
        }
        file.remember_header(header.len)?;
        self.files.push(file.into());
        Ok(())
    }
}
