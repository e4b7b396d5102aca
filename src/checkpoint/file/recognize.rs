//! Tells what a file is, and which file of a folder is the model.

use std::io;
use std::path::{Path, PathBuf};

use super::handle::Handle;
use super::{burnpack, gguf};
use crate::{Error, Result};

pub enum Container {
    Gguf,
    Safetensors,
    Burnpack,
    Index,
}

/// Tells a file by its first bytes, and names what people get in place of a model.
pub fn container_of(file: &Handle) -> Result<Container> {
    let start = file.read_some(0, 256)?;
    let text = String::from_utf8_lossy(&start)
        .trim_start_matches('\u{feff}')
        .trim_start()
        .to_ascii_lowercase();
    let problem = match &start[..] {
        _ if start.starts_with(gguf::MAGIC) => return Ok(Container::Gguf),
        _ if start.starts_with(&burnpack::MAGIC) => return Ok(Container::Burnpack),
        [_, _, _, _, _, _, _, 0, b'{' | b' ' | b'\n', ..] => return Ok(Container::Safetensors),
        [] => "it is empty",
        _ if text.starts_with("version https://git-lfs") => {
            "it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
        }
        _ if text.starts_with('<') => "it is a web page, not a model; download the file itself",
        _ if text.starts_with('{') && !start.contains(&0) => return Ok(Container::Index),
        [b'P', b'K', ..] | [0x80, 2..=5, ..] => {
            "it is a PyTorch or zip file, and only GGUF and safetensors are read"
        }
        [_, _, _, _, _, _, _, _, b'{', ..] => return Ok(Container::Safetensors),
        _ if start.len() <= 8 => "it is cut short",
        _ => "it is neither GGUF nor safetensors",
    };
    Err(file.refuse(problem))
}

/// The usual file of a model's folder, or its only one.
pub fn model_in(folder: &Path) -> Result<PathBuf> {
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
