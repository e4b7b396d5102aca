//! How any file is replaced.

use std::fs;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::{Error, Result};

/// A file that takes its place whole, on [`OutputFile::finish`], or not at all.
///
/// A link at the path is followed, and a file that is there hands on its mode and owner. On Linux
/// the new one has no name until it is finished, so even a killed process leaves nothing behind.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("receipt.json");
/// let mut file = burn_quant::checkpoint::OutputFile::create(&path)?;
/// file.append(b"{}")?;
/// assert!(!path.exists());
/// file.finish()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct OutputFile {
    path: PathBuf,
    file: AtomicWriteFile,
}

impl OutputFile {
    /// Starts the file.
    ///
    /// # Errors
    ///
    /// If the path names a folder or a special file, or its folder cannot be written to.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let names_folder = path.to_string_lossy().ends_with(std::path::is_separator);
        match fs::metadata(path) {
            _ if names_folder || path.is_dir() => return Err(Error::file(path, "it is a folder")),
            Ok(old) if !old.is_file() => {
                return Err(Error::file(path, "it is a special file, such as a device or a pipe"));
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(Error::io(path, error));
            }
            _ => {}
        }
        // The last link may point to nothing yet. A loop of them has been refused above.
        let mut target = path.to_owned();
        while let Ok(next) = fs::read_link(&target) {
            target = target.with_file_name("").join(next);
        }
        let file = AtomicWriteFile::open(target).map_err(|error| Error::io(path, error))?;
        Ok(Self { path: path.to_owned(), file })
    }

    /// Writes `bytes` after those before.
    ///
    /// # Errors
    ///
    /// If writing fails.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| Error::io(&self.path, error))
    }

    pub(crate) fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.seek(SeekFrom::Start(offset)).map_err(|error| Error::io(&self.path, error))?;
        self.append(bytes)
    }

    pub(crate) fn set_len(&self, len: u64) -> Result<()> {
        self.file.set_len(len).map_err(|error| Error::io(&self.path, error))
    }

    /// Puts the file in its place.
    ///
    /// # Errors
    ///
    /// If it cannot be stored or renamed. Any file that was there then stays.
    pub fn finish(self) -> Result<()> {
        self.file.commit().map_err(|error| Error::io(&self.path, error))
    }
}
