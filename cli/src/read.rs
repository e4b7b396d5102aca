//! Reads small files whole, with errors that name them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

pub fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(read_text(path)?.trim_start_matches('\u{feff}'))
        .with_context(|| format!("cannot read {}", path.display()))
}
