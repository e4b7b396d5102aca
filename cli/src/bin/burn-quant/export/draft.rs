//! A folder that is being written. It is named after its output, so the next run clears a killed one's.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

pub struct Draft {
    /// It holds the folder and the lock.
    home: PathBuf,
    /// The system lets go of it when a process dies.
    _lock: File,
}

impl Draft {
    pub fn beside(output: &Path) -> io::Result<Self> {
        let parts = [".".as_ref(), output.file_name().unwrap_or_default(), ".burn-quant".as_ref()];
        let home = output.with_file_name(OsString::from_iter(parts));
        match fs::create_dir(&home) {
            Err(_) if home.symlink_metadata().is_ok_and(|old| old.is_dir()) => {}
            made => made?,
        }
        let lock = File::create(home.join("lock"))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::other("another run is writing it"));
        }
        let draft = Self { home, _lock: lock };
        if draft.path().exists() {
            fs::remove_dir_all(draft.path())?;
        }
        fs::create_dir(draft.path()).map(|()| draft)
    }

    pub fn path(&self) -> PathBuf {
        self.home.join("draft")
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.home);
    }
}
