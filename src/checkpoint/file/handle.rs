//! Files that are read from the handle that was opened.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// The bytes that are read at once.
pub const CHUNK: usize = 2 << 20;

pub fn hex(digest: Sha256) -> String {
    digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub trait Reader: Read + Seek + Send {}

impl<R: Read + Seek + Send> Reader for R {}

enum Origin {
    File(File),
    Reader(Box<dyn Reader>),
}

impl Origin {
    fn reader(&mut self) -> &mut dyn Reader {
        match self {
            Self::File(file) => file,
            Self::Reader(reader) => reader,
        }
    }

    fn len(&mut self) -> io::Result<u64> {
        match self {
            Self::File(file) => Ok(file.metadata()?.len()),
            Self::Reader(reader) => reader.seek(SeekFrom::End(0)),
        }
    }
}

pub struct Handle {
    /// For a reader, only its name in messages.
    pub path: PathBuf,
    pub len: u64,
    origin: Mutex<Origin>,
    /// The header's length and digest, once it has been read.
    header: (u64, String),
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

impl Handle {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(path, Origin::File(File::open(path).map_err(|error| Error::io(path, error))?))
    }

    pub fn from_reader(name: &str, reader: Box<dyn Reader>) -> Result<Self> {
        Self::new(name.as_ref(), Origin::Reader(reader))
    }

    fn new(path: &Path, mut origin: Origin) -> Result<Self> {
        let len = origin.len().map_err(|error| Error::io(path, error))?;
        Ok(Self { path: path.to_owned(), len, origin: origin.into(), header: Default::default() })
    }

    fn origin(&self) -> MutexGuard<'_, Origin> {
        self.origin.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Where other files that belong to it would be. A reader has no such place.
    pub fn folder(&self) -> Option<PathBuf> {
        matches!(*self.origin(), Origin::File(_)).then(|| self.path.with_file_name(""))
    }

    pub fn refuse(&self, problem: impl ToString) -> Error {
        Error::file(&self.path, problem)
    }

    /// Whether `other` is this file, under whatever name.
    pub fn is(&self, other: &same_file::Handle) -> bool {
        let Origin::File(file) = &*self.origin() else { return false };
        file.try_clone().and_then(same_file::Handle::from_file).is_ok_and(|own| own == *other)
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let mut origin = self.origin();
        let file = origin.reader();
        file.seek(SeekFrom::Start(offset))
            .and_then(|_| file.read_exact(out))
            .map_err(|error| Error::io(&self.path, error))
    }

    /// Up to `len` bytes from `offset` on.
    pub fn read_some(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len.saturating_sub(offset).min(len as u64) as usize];
        self.read_at(offset, &mut bytes).map(|()| bytes)
    }

    fn digest_of_start(&self, len: u64) -> Result<String> {
        let mut digest = Sha256::new();
        for offset in (0..len).step_by(CHUNK) {
            digest.update(self.read_some(offset, (len - offset).min(CHUNK as u64) as usize)?);
        }
        Ok(hex(digest))
    }

    pub fn remember_header(&mut self, len: u64) -> Result<()> {
        self.header = (len, self.digest_of_start(len)?);
        Ok(())
    }

    pub fn header_digest(&self) -> &str {
        &self.header.1
    }

    /// Refuses a file that was written to in place, as far as its length and header show.
    pub fn check_unchanged(&self) -> Result<()> {
        let len = self.origin().len().map_err(|error| Error::io(&self.path, error))?;
        (len == self.len && self.digest_of_start(self.header.0)? == self.header.1)
            .then_some(())
            .ok_or_else(|| self.refuse("it has changed since it was opened"))
    }
}
