//! Opens a checkpoint: finds its files, reads their headers and checks them against each other.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::entry::Extent;
use super::file::Handle;
use super::{Entry, Metadata, Value, bitsandbytes, burnpack, gguf, safetensors};
use crate::{Error, Result};

pub(super) const MAX_TENSORS: usize = 1 << 20;
const MAX_PARTS: usize = 99_999;

/// One file's header, with the place where each tensor starts.
pub(super) struct Header {
    pub len: u64,
    pub metadata: Metadata,
    pub tensors: Vec<(Entry, u64)>,
}

/// An open GGUF, safetensors or burnpack checkpoint, in one file or several.
///
/// It keeps its files open and reads from those, whatever happens to their paths.
#[derive(Debug)]
pub struct Checkpoint {
    pub(super) files: Vec<Handle>,
    pub(super) entries: Vec<Entry>,
    /// Each entry's bytes: one run, or those of a bitsandbytes weight and its companions.
    pub(super) extents: Vec<Vec<Extent>>,
    /// The entries that burn-store saved packed.
    pub(super) saved_layers: HashSet<String>,
    /// The kinds of the entries that are another tool's codes.
    pub(super) foreign: HashMap<String, &'static str>,
    /// The index of shards, which is only kept to be told from an output.
    shard_index: Option<Handle>,
    metadata: Metadata,
    by_name: HashMap<String, usize>,
    is_gguf: bool,
}

impl Checkpoint {
    /// Reads the headers of a GGUF file or any part of a split one, a safetensors or burnpack file, an index of
    /// shards, or a folder that holds one of these.
    ///
    /// A weight and its companions are listed as one tensor: those of bitsandbytes, GGUF's scale, and
    /// the header of a layer that burn-store saved packed.
    ///
    /// # Errors
    ///
    /// If a file is missing, cut short, of another kind, or inconsistent. `docs/files.md` has the limits.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = if path.as_ref().is_dir() { &model_in(path.as_ref())? } else { path.as_ref() };
        let mut this = Self {
            files: Vec::new(),
            entries: Vec::new(),
            extents: Vec::new(),
            saved_layers: HashSet::new(),
            foreign: HashMap::new(),
            shard_index: None,
            metadata: Metadata::new(),
            by_name: HashMap::new(),
            is_gguf: false,
        };
        let file = Handle::open(path)?;
        match kind_of(&file)? {
            Kind::Gguf => this.open_gguf(file)?,
            Kind::Safetensors => this.add(safetensors::read_header(&file)?, file)?,
            Kind::Burnpack => this.add(burnpack::read_header(&file)?, file)?,
            Kind::Index => {
                this.open_shards(&file)?;
                this.shard_index = Some(file);
            }
        }
        if this.is_gguf {
            this.join_tensor_scales()?;
        } else {
            bitsandbytes::join_companions(&mut this)?;
            this.join_saved_layers()?;
        }
        this.foreign = this.find_foreign();
        Ok(this)
    }

    /// Takes entries off the list that have become a part of others.
    pub(super) fn forget(&mut self, indices: &[usize]) {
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
        match self.files.iter().chain(&self.shard_index).find(|file| file.is(&output)) {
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

    pub(super) fn index(&self, name: &str) -> Result<usize> {
        self.by_name
            .get(name)
            .copied()
            .ok_or_else(|| self.files[0].refuse(format!("it has no tensor {name:?}")))
    }

    fn open_gguf(&mut self, file: Handle) -> Result<()> {
        self.is_gguf = true;
        let number =
            |header: &Header, key: &str| header.metadata.get(key).and_then(Value::as_usize);
        let header = gguf::read_header(&file)?;
        let parts @ 2.. = number(&header, "split.count").unwrap_or(1) else {
            return self.add(header, file);
        };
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
            let file = Handle::open(&file.path.with_file_name(format!("{stem}{}", suffix(part))))?;
            let header = match kind_of(&file)? {
                Kind::Gguf => gguf::read_header(&file)?,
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
            let file = Handle::open(&index.path.with_file_name("").join(shard))?;
            let header = match kind_of(&file)? {
                Kind::Safetensors => safetensors::read_header(&file)?,
                _ => return Err(file.refuse("it is not safetensors")),
            };
            self.add(header, file)?;
        }
        match shards.iter().find(|(name, _)| !self.by_name.contains_key(*name)) {
            Some((name, shard)) => Err(index
                .refuse(format!("it places tensor {name:?} in {shard:?}, which does not have it"))),
            None => Ok(()),
        }
    }

    fn add(&mut self, header: Header, mut file: Handle) -> Result<()> {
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
        self.files.push(file);
        Ok(())
    }
}

enum Kind {
    Gguf,
    Safetensors,
    Burnpack,
    Index,
}

/// Tells a file by its first bytes, and names what people get in place of a model.
fn kind_of(file: &Handle) -> Result<Kind> {
    let start = file.read_some(0, 256)?;
    let text = String::from_utf8_lossy(&start)
        .trim_start_matches('\u{feff}')
        .trim_start()
        .to_ascii_lowercase();
    let problem = match &start[..] {
        _ if start.starts_with(gguf::MAGIC) => return Ok(Kind::Gguf),
        _ if start.starts_with(&burnpack::MAGIC) => return Ok(Kind::Burnpack),
        [_, _, _, _, _, _, _, 0, b'{' | b' ' | b'\n', ..] => return Ok(Kind::Safetensors),
        [] => "it is empty",
        _ if text.starts_with("version https://git-lfs") => {
            "it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
        }
        _ if text.starts_with('<') => "it is a web page, not a model; download the file itself",
        _ if text.starts_with('{') && !start.contains(&0) => return Ok(Kind::Index),
        [b'P', b'K', ..] | [0x80, 2..=5, ..] => {
            "it is a PyTorch or zip file, and only GGUF and safetensors are read"
        }
        [_, _, _, _, _, _, _, _, b'{', ..] => return Ok(Kind::Safetensors),
        _ if start.len() <= 8 => "it is cut short",
        _ => "it is neither GGUF nor safetensors",
    };
    Err(file.refuse(problem))
}

/// The usual file of a model's folder, or its only one.
fn model_in(folder: &Path) -> Result<PathBuf> {
    let usual = ["model.safetensors", "model.safetensors.index.json"].map(|name| folder.join(name));
    if let Some(path) = usual.into_iter().find(|path| path.exists()) {
        return Ok(path);
    }
    let files: Vec<_> = folder
        .read_dir()
        .map_err(|error| Error::io(folder, error))?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .collect();
    let ending = |suffixes: &[&str]| {
        Vec::from_iter(
            files.iter().filter(|name| suffixes.iter().any(|suffix| name.ends_with(suffix))),
        )
    };
    let mut models = ending(&[".safetensors.index.json"]);
    if models.is_empty() {
        models = ending(&[".safetensors", ".gguf"]);
        models.retain(|name| {
            !name.ends_with(".gguf") || !name.contains("-of-") || name.contains("-00001-of-")
        });
    }
    match models[..] {
        [only] => Ok(folder.join(only)),
        [] => Err(Error::io(
            folder,
            io::Error::new(io::ErrorKind::NotFound, "it holds no GGUF or safetensors file"),
        )),
        _ => Err(Error::file(
            folder,
            format!("it holds {} models, so name one of its files", models.len()),
        )),
    }
}
