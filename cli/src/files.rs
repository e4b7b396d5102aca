//! Finds a model's files in a folder or on the Hugging Face hub.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use burn::tensor::FloatDType;
use burn_quant::checkpoint::{Checkpoint, Entry, Loader, Metadata, OutputFile, Stored};
use burn_quant::{Format, Policy};

use crate::hub::HubModel;
use crate::progress;
pub use crate::read::{read_json, read_text};

pub struct ModelFiles {
    name: String,
    place: Place,
    checkpoint: OnceCell<Checkpoint>,
}

enum Place {
    File,
    Folder(PathBuf),
    Hub(HubModel),
}

impl ModelFiles {
    /// A model that comes with its settings: a hub id, a folder or a GGUF file.
    pub fn find(name: &str) -> Result<Self> {
        let files = Self::find_any(name)?;
        ensure!(
            files.gguf().is_some() || !matches!(files.place, Place::File),
            "the model {name} is not GGUF; for safetensors, name their folder"
        );
        Ok(files)
    }

    /// The same, or any other file of tensors.
    pub fn find_any(name: &str) -> Result<Self> {
        let (path, checkpoint) = (Path::new(name), OnceCell::new());
        let names_a_file =
            [".gguf", ".safetensors", ".bpk", ".json"].map(|end| name.ends_with(end));
        let place = if path.is_dir() {
            Place::Folder(path.to_owned())
        } else if path.exists() || names_a_file.contains(&true) {
            let opened = Checkpoint::open(path)?;
            checkpoint.get_or_init(|| opened);
            Place::File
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
            Place::File => Ok(None),
        }
    }

    /// Null if the model does not have the file.
    pub fn optional_json(&self, file: &str) -> Result<serde_json::Value> {
        self.optional(file)?.map_or(Ok(serde_json::Value::Null), |path| read_json(&path))
    }

    pub fn required(&self, file: &str) -> Result<PathBuf> {
        let name = &self.name;
        self.optional(file)?.with_context(|| match &self.place {
            Place::Folder(_) | Place::File => format!("the model folder {name} has no {file}"),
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
            .filter(|opened| opened.is_gguf() && matches!(self.place, Place::File))
            .map(Checkpoint::metadata)
    }

    /// The weights, downloaded if need be. They are refused if a layer is of a kind that cannot be read.
    pub fn checkpoint(&self) -> Result<&Checkpoint> {
        let opened = match self.checkpoint.get() {
            Some(opened) => return Ok(opened),
            None => self.open_weights()?,
        };
        opened.check_kinds()?;
        Ok(self.checkpoint.get_or_init(|| opened))
    }

    /// The weights, whatever they hold.
    pub fn open_weights(&self) -> Result<Checkpoint> {
        const WHOLE: &str = "model.safetensors";
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let path = match (&self.place, self.optional(WHOLE)?) {
            (Place::Folder(_) | Place::File, _) => return Ok(Checkpoint::open(&self.name)?),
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
            for config in
                ["config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json"]
            {
                self.optional(config)?;
            }
            opened = Checkpoint::open(path)?;
        }
        Ok(opened)
    }

    /// Fills a model, with a progress bar. Each weight is packed as it is read.
    pub fn load<M: Module>(
        &self,
        loader: Loader,
        policy: Option<Policy>,
        mut model: M,
    ) -> Result<M> {
        let loader = policy.into_iter().fold(loader.float_dtype(FloatDType::F32), Loader::policy);
        let (checkpoint, bar) = (self.checkpoint()?, progress::bar("loading", 0));
        loader.plan(checkpoint, &model)?.load_with(checkpoint, &mut model, |done| {
            progress::follow(&bar, done);
            true
        })?;
        Ok(model)
    }

    /// Whether it is GGUF or quantized already.
    pub fn is_used_as_stored(&self) -> Result<bool> {
        Ok(self.gguf().is_some()
            || self.checkpoint()?.is_for_burn()
            || self.checkpoint()?.tensors().iter().any(is_quantized))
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
