//! Files that are read from the handle that was opened.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use sha2::{Digest, Sha256};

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
        let (len, file) = open().map_err(|error| Error::io(path, error))?;
        Ok(Self { path: path.to_owned(), len, file: file.into(), header: Default::default() })
    }

    pub fn refuse(&self, problem: impl ToString) -> Error {
        Error::file(&self.path, problem)
    }

    /// Whether `other` is this file, under whatever name.
    pub fn is(&self, other: &same_file::Handle) -> bool {
        let own = self.file.lock().unwrap_or_else(PoisonError::into_inner).try_clone();
        own.and_then(same_file::Handle::from_file).is_ok_and(|own| own == *other)
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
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
        let len = self
            .file
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .metadata()
            .map_err(|error| Error::io(&self.path, error))?
            .len();
        (len == self.len && self.digest_of_start(self.header.0)? == self.header.1)
            .then_some(())
            .ok_or_else(|| self.refuse("it has changed since it was opened"))
    }
}
