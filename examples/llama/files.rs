//! Finds a model's files in a folder or on the Hugging Face hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

use crate::hub::HubModel;

pub struct ModelFiles {
    name: String,
    place: Place,
}

enum Place {
    Folder(PathBuf),
    Hub(HubModel),
}

impl ModelFiles {
    pub fn find(name: &str) -> Result<Self> {
        let path = Path::new(name);
        let place = if path.is_dir() {
            Place::Folder(path.to_owned())
        } else {
            ensure!(!path.exists(), "the model {name} is a file, not a folder of safetensors");
            ensure!(
                is_hub_id(name),
                "there is no model folder {name}, and that is no hub id (owner/name)"
            );
            Place::Hub(HubModel::new(name))
        };
        Ok(Self { name: name.to_owned(), place })
    }

    /// The file, if it is there without asking the network.
    pub fn local(&self, file: &str) -> Option<PathBuf> {
        match &self.place {
            Place::Folder(folder) => Some(folder.join(file)).filter(|path| path.exists()),
            Place::Hub(hub) => hub.cached(file),
        }
    }

    /// The file, downloaded if need be, or `None` if the model does not have it.
    pub fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        match (self.local(file), &self.place) {
            (None, Place::Hub(hub)) => hub.download(file),
            (local, _) => Ok(local),
        }
    }

    pub fn required(&self, file: &str) -> Result<PathBuf> {
        self.optional(file)?.with_context(|| match self.place {
            Place::Folder(_) => format!("the model folder {} has no {file}", self.name),
            Place::Hub(..) => {
                format!("{} is no folder, and the hub has no {file} for it", self.name)
            }
        })
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.required("tokenizer.json")?;
        let unreadable = |error| anyhow!("cannot read {}: {error}", path.display());
        let mut tokenizer = Tokenizer::from_file(&path).map_err(unreadable)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
        Ok(tokenizer)
    }
}

fn is_hub_id(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}

pub fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(read_text(path)?.trim_start_matches('\u{feff}'))
        .with_context(|| format!("cannot read {}", path.display()))
}
