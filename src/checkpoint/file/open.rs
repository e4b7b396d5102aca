//! Opens a checkpoint: finds its files, reads their headers and checks them against each other.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Cursor, Read, Seek};
use std::path::{Path, PathBuf};

use super::handle::Handle;
use super::header::Header;
use super::recognize::{Container, container_of, model_in};
use super::{Checkpoint, Value, bitsandbytes, burnpack, gguf, own, safetensors};
use crate::Result;

const MAX_PARTS: usize = 99_999;

impl Checkpoint {
    /// Reads the headers of a GGUF file or any part of a split one, a safetensors or burnpack file, an index of
    /// shards, or a folder that holds one of these.
    ///
    /// A weight and its companions are listed as one tensor: GGUF's scale, the header of a layer that
    /// burn-store saved packed, and the parts of a layer of bitsandbytes, GPTQ, AWQ, compressed-tensors,
    /// MLX and the like. For those, the quantization config is read from the file's folder.
    ///
    /// # Errors
    ///
    /// If a file is missing, cut short, of another kind, or inconsistent. `docs/files.md` has the limits.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = if path.as_ref().is_dir() { &model_in(path.as_ref())? } else { path.as_ref() };
        Self::from_handle(Handle::open(path)?)
    }

    /// As [`Checkpoint::open`], for one whole file that is in memory, such as a GGUF that a browser
    /// has fetched. Errors and receipts call it `name`.
    ///
    /// ```
    /// # use burn_quant::checkpoint::Checkpoint;
    /// let error = Checkpoint::from_bytes("model.gguf", b"<html>Not found</html>").unwrap_err();
    /// assert!(error.to_string().contains("model.gguf"));
    /// ```
    ///
    /// # Errors
    ///
    /// As [`Checkpoint::open`], and if it needs other files: further parts or shards, or a config.
    pub fn from_bytes(name: &str, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        Self::from_reader(name, Cursor::new(bytes))
    }

    /// As [`Checkpoint::from_bytes`], for a file that starts at position zero of a reader. Tensors are
    /// read from it when they are wanted.
    ///
    /// # Errors
    ///
    /// As [`Checkpoint::from_bytes`].
    pub fn from_reader(name: &str, reader: impl Read + Seek + Send + 'static) -> Result<Self> {
        Self::from_handle(Handle::from_reader(name, Box::new(reader))?)
    }

    fn from_handle(file: Handle) -> Result<Self> {
        let (mut this, folder) = (Self::empty(), file.folder());
        match container_of(&file)? {
            Container::Gguf => this.open_gguf(file)?,
            Container::Safetensors => this.add(safetensors::read_header(&file)?, file)?,
            Container::Burnpack => this.add(burnpack::read_header(&file)?, file)?,
            Container::Index => {
                this.open_shards(&file)?;
                this.side_files.push(file.into());
            }
        }
        if this.is_gguf {
            this.join_tensor_scales()?;
        } else if this.metadata.contains_key(own::KEY) {
            this.join_own()?;
        } else {
            bitsandbytes::join_companions(&mut this)?;
            this.join_saved_layers()?;
            this.join_kinds(folder.as_deref())?;
        }
        for (name, kind) in this.find_foreign() {
            this.foreign.entry(name).or_insert(kind);
        }
        Ok(this)
    }

    fn open_gguf(&mut self, file: Handle) -> Result<()> {
        self.is_gguf = true;
        let number =
            |header: &Header, key: &str| header.metadata.get(key).and_then(Value::as_usize);
        let header = gguf::read_header(&file)?;
        let parts @ 2.. = number(&header, "split.count").unwrap_or(1) else {
            return self.add(header, file);
        };
        let folder = folder_of(&file)?;
        let suffix = |part: usize| format!("-{:05}-of-{parts:05}.gguf", part.saturating_add(1));
        let (own, total) =
            (number(&header, "split.no").unwrap_or(0), number(&header, "split.tensors.count"));
        let name = file
            .path
            .file_name()
            .and_then(|name| name.to_str())
            .filter(|_| own < parts && parts <= MAX_PARTS);
        let Some(stem) = name.and_then(|name| name.strip_suffix(&suffix(own))) else {
            return Err(file.refuse(format!(
                "it is one of {parts} parts, but its name does not end in {}",
                suffix(own)
            )));
        };
        for part in 0..parts {
            let file = Handle::open(&folder.join(format!("{stem}{}", suffix(part))))?;
            let header = match container_of(&file)? {
                Container::Gguf => gguf::read_header(&file)?,
                _ => return Err(file.refuse("it is not GGUF")),
            };
            if [number(&header, "split.no"), number(&header, "split.count")]
                != [Some(part), Some(parts)]
            {
                return Err(file.refuse(format!("it is not part {} of {parts}", part + 1)));
            }
            self.add(header, file)?;
        }
        match total.filter(|&total| total != self.entries.len()) {
            Some(total) => Err(file.refuse(format!(
                "its parts should have {total} tensors, and have {}",
                self.entries.len()
            ))),
            None => Ok(()),
        }
    }

    fn open_shards(&mut self, index: &Handle) -> Result<()> {
        let shards: BTreeMap<_, _> = safetensors::read_index(index)?;
        if shards.is_empty() {
            return Err(index.refuse("it names no tensors"));
        }
        for shard in shards.values().collect::<BTreeSet<_>>() {
            let file = Handle::open(&folder_of(index)?.join(shard))?;
            let header = match container_of(&file)? {
                Container::Safetensors => safetensors::read_header(&file)?,
                _ => return Err(file.refuse("it is not safetensors")),
            };
            self.add(header, file)?;
        }
        match shards.iter().find(|(name, _)| self.tensor(name).is_none()) {
            Some((name, shard)) => Err(index
                .refuse(format!("it places tensor {name:?} in {shard:?}, which does not have it"))),
            None => Ok(()),
        }
    }
}

fn folder_of(file: &Handle) -> Result<PathBuf> {
    file.folder().ok_or_else(|| file.refuse("it needs other files, so open it by its path"))
}
