//! Stores one of the hub's files whole, going on from where a body broke off.

use std::path::Path;
use std::{fs, io};

use anyhow::{Result, anyhow, bail};
use burn_quant::checkpoint::{Checkpoint, OutputFile};
use ureq::Response;

use super::ATTEMPTS;
use super::request::{Address, Failure, retried};
use crate::progress;
use crate::read::read_json;

/// A file so far, and its length.
type Partial = Option<(OutputFile, u64)>;

/// Gives whether the hub has the file.
pub fn download(address: &Address, path: &Path) -> Result<bool> {
    let mut partial = None;
    retried(ATTEMPTS, || {
        let start = partial.as_ref().map_or(0, |&(_, len)| len);
        let Some(response) = address.get(start)? else { return Ok(false) };
        save(response, path, &mut partial).map(|()| true).map_err(|error| {
            match error.is::<io::Error>() {
                true => Failure::Passing(error, None),
                false => Failure::Lasting(error),
            }
        })
    })
}

fn save(response: Response, path: &Path, partial: &mut Partial) -> Result<()> {
    let range = response.header("Content-Range").unwrap_or_default();
    let goes_on = |(_, len): &(_, u64)| range.starts_with(&format!("bytes {len}-"));
    let so_far = match partial.take().filter(goes_on) {
        Some(so_far) => so_far,
        None if response.status() == 206 => bail!(io::Error::other("another part of it came")),
        None => {
            let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
            folder.map_err(|error| anyhow!("{}: {error}", path.display()))?;
            (OutputFile::create(path)?, 0)
        }
    };
    let (file, len) = partial.insert(so_far);
    let left = response.header("Content-Length").and_then(|left| left.parse::<u64>().ok());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let bar = progress::bar(&name, left.map_or(0, |left| left.saturating_add(*len)));
    let bar = bar.with_position(*len);
    let (mut body, mut buffer) = (bar.wrap_read(response.into_reader()), vec![0; 1 << 16]);
    while let read @ 1.. = io::Read::read(&mut body, &mut buffer)? {
        file.append(&buffer[..read])?;
        *len += read as u64;
    }
    partial.take().map_or(Ok(()), |(file, _)| file.finish())?;
    // With no length given, a body that breaks off looks like a whole one.
    if !is_whole(path) {
        fs::remove_file(path)?;
        bail!(io::Error::other("it is cut short or damaged"));
    }
    Ok(())
}

/// Whether a file is there to its end, as far as its kind can tell.
pub fn is_whole(path: &Path) -> bool {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("safetensors") => {
            !matches!(Checkpoint::open(path), Err(burn_quant::Error::File { .. }))
        }
        Some("json") => read_json::<serde::de::IgnoredAny>(path).is_ok(),
        _ => path.exists(),
    }
}
