//! Keeps a command from writing over a file that it also reads or writes.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// Where a file is or would be, with links in its folder's path followed.
fn place(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

pub fn refuse_same(other: &Path, output: &Path) -> Result<()> {
    let both_exist = other.is_file() && output.is_file();
    let is_same = both_exist && same_file::is_same_file(other, output)?
        || place(other).is_some_and(|other| Some(other) == place(output));
    ensure!(!is_same, "{} is also {}, which would be lost", output.display(), other.display());
    Ok(())
}
