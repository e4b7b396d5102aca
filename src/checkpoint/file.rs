//! Files that are read from the handle that was opened, and written whole or not at all.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::{Error, Result};

/// The bytes that are read at once.
pub const CHUNK: usize = 2 << 20;

pub fn hex(digest: Sha256) -> String {
    digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[derive(Debug)]
pub struct Handle {
    pub path: PathBuf,
    pub len: u64,
    file: Mutex<File>,
    /// The header's length and digest, once it has been read.
    header: (u64, String),
}

impl Handle {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (len, file) = open().map_err(|error| Error::file(path, error))?;
        Ok(Self { path: path.to_owned(), len, file: file.into(), header: Default::default() })
    }

    pub fn refuse(&self, problem: impl ToString) -> Error {
        Error::file(&self.path, problem)
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset))
            .and_then(|_| file.read_exact(out))
            .map_err(|error| self.refuse(error))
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
        let len = self
            .file
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .metadata()
            .map_err(|error| self.refuse(error))?
            .len();
        (len == self.len && self.digest_of_start(self.header.0)? == self.header.1)
            .then_some(())
            .ok_or_else(|| self.refuse("it has changed since it was opened"))
    }
}

/// A file that only gets its name once it is whole. Dropped before that, it is removed.
#[derive(Debug)]
pub struct Pending {
    path: PathBuf,
    file: NamedTempFile,
}

impl Pending {
    pub fn create(path: &Path) -> Result<Self> {
        let folder =
            path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        if path.is_dir() {
            return Err(Error::file(path, "it is a folder"));
        }
        // Made as any file is, since a temporary file's own permissions would shut others out.
        let file = tempfile::Builder::new()
            .make_in(folder, |path| File::create_new(path))
            .map_err(|error| Error::file(path, error))?;
        Ok(Self { path: path.to_owned(), file })
    }

    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let file = self.file.as_file_mut();
        file.seek(SeekFrom::Start(offset))
            .and_then(|_| file.write_all(bytes))
            .map_err(|error| Error::file(&self.path, error))
    }

    pub fn commit(self, len: u64) -> Result<()> {
        let Self { path, file } = self;
        let synced = file.as_file().set_len(len).and_then(|()| file.as_file().sync_all());
        synced
            .and_then(|()| file.persist(&path).map(drop).map_err(|failed| failed.error))
            .map_err(|error| Error::file(&path, error))
    }
}

pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = Pending::create(path)?;
    file.write_at(0, bytes)?;
    file.commit(bytes.len() as u64)
}
