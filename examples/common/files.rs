//! Finds a model's files in a folder or on the Hugging Face hub.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn_quant::Format;
use burn_quant::checkpoint::{Checkpoint, Entry, Metadata, OutputFile, Stored};
use serde::de::DeserializeOwned;

use crate::hub::HubModel;

pub struct ModelFiles {
    name: String,
    place: Place,
    checkpoint: OnceCell<Checkpoint>,
}

enum Place {
    Gguf,
    Folder(PathBuf),
    Hub(HubModel),
}

impl ModelFiles {
    pub fn find(name: &str) -> Result<Self> {
        let path = Path::new(name);
        let checkpoint = OnceCell::new();
        let place = if path.is_dir() {
            Place::Folder(path.to_owned())
        } else if path.exists() || name.ends_with(".gguf") {
            let opened = Checkpoint::open(path)?;
            ensure!(
                opened.is_gguf(),
                "the model {name} is not GGUF; for safetensors, name their folder"
            );
            checkpoint.get_or_init(|| opened);
            Place::Gguf
        } else {
            ensure!(
                is_hub_id(name),
                "there is no model folder {name}, and that is no hub id (owner/name)"
            );
            Place::Hub(HubModel::open(name)?)
        };
        Ok(Self { name: name.to_owned(), place, checkpoint })
    }

    /// The file, downloaded if need be, or `None` if the model does not have it.
    pub fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.place {
            Place::Folder(folder) => {
                Ok(Some(folder.join(file)).filter(|path| path.symlink_metadata().is_ok()))
            }
            Place::Hub(hub) => hub.get(file),
            Place::Gguf => Ok(None),
        }
    }

    /// Null if the model does not have the file.
    pub fn optional_json(&self, file: &str) -> Result<serde_json::Value> {
        self.optional(file)?.map_or(Ok(serde_json::Value::Null), |path| read_json(&path))
    }

    pub fn required(&self, file: &str) -> Result<PathBuf> {
        let name = &self.name;
        self.optional(file)?.with_context(|| match &self.place {
            Place::Folder(_) | Place::Gguf => format!("the model folder {name} has no {file}"),
            Place::Hub(hub) => match hub.obstacle() {
                Some(obstacle) => format!("{file} of {name} is not in the cache: {obstacle}"),
                None => format!("{name} is no folder, and the hub has no {file} for it"),
            },
        })
    }

    /// Starts a file, unless it would replace the weights.
    pub fn output(&self, path: &Path) -> Result<OutputFile> {
        self.checkpoint()?.check_output(path)?;
        Ok(OutputFile::create(path)?)
    }

    /// The metadata, if the model is a GGUF file.
    pub fn gguf(&self) -> Option<&Metadata> {
        self.checkpoint
            .get()
            .filter(|_| matches!(self.place, Place::Gguf))
            .map(Checkpoint::metadata)
    }

    /// The weights, downloaded if need be.
    pub fn checkpoint(&self) -> Result<&Checkpoint> {
        const WHOLE: &str = "model.safetensors";
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        if let Some(checkpoint) = self.checkpoint.get() {
            return Ok(checkpoint);
        }
        let path = match (&self.place, self.optional(WHOLE)?) {
            (Place::Folder(folder), _) => {
                self.required("config.json")?;
                folder.clone()
            }
            (_, Some(whole)) => whole,
            _ => match self.optional("model.safetensors.index.json")? {
                None => self.required(WHOLE)?,
                Some(index) => {
                    for shard in
                        read_json::<Index>(&index)?.weight_map.values().collect::<BTreeSet<_>>()
                    {
                        ensure!(
                            Path::new(shard).file_name() == Some(shard.as_ref()),
                            "the index names {shard:?}, outside its folder"
                        );
                        self.required(shard)?;
                    }
                    index
                }
            },
        };
        let mut opened = Checkpoint::open(&path)?;
        // Only a quantized model has use for these, so the hub is not asked for them sooner.
        if opened.check_kinds().is_err() || opened.tensors().iter().any(is_quantized) {
            for config in ["config.json", "quantize_config.json", "hf_quant_config.json"] {
                self.optional(config)?;
            }
            opened = Checkpoint::open(path)?;
        }
        opened.check_kinds()?;
        Ok(self.checkpoint.get_or_init(|| opened))
    }

    /// Whether it is GGUF or quantized already.
    pub fn is_used_as_stored(&self) -> Result<bool> {
        Ok(self.gguf().is_some() || self.checkpoint()?.tensors().iter().any(is_quantized))
    }
}

fn is_quantized(entry: &Entry) -> bool {
    use Format::{Absmax, Grouped, MXFP4, NVFP4};
    matches!(entry.stored, Stored::Format(Absmax(_) | Grouped(_) | MXFP4 | NVFP4))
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
