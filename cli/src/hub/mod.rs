//! A model's files from the Hugging Face hub, all of one revision, in the cache that its tools share.
//!
//! hf-hub knows the cache. Its downloads are left out. Up to version 1.0 they keep a body without
//! checking its length, do not try again when one breaks off, and ignore `HF_HUB_OFFLINE`.

mod download;
mod request;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow};
use hf_hub::{Cache, Repo};

use self::download::{download, is_whole};
use self::request::{Address, Failure, retried};

const ATTEMPTS: u32 = 5;

pub struct HubModel {
    id: String,
    /// The model's folder in the cache.
    cache: PathBuf,
    /// Where its files are.
    snapshot: PathBuf,
    /// The revision to download from, or why nothing can be.
    revision: Result<String, String>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The cache under `HF_HOME`, which the token lies beside.
fn usual_cache() -> Cache {
    match variable("XDG_CACHE_HOME").filter(|_| variable("HF_HOME").is_none()) {
        Some(caches) => Cache::new(Path::new(&caches).join("huggingface/hub")),
        None => Cache::from_env(),
    }
}

impl HubModel {
    /// Takes the hub's newest revision or, if it cannot be asked, the one in the cache.
    pub fn open(id: &str) -> Result<Self> {
        let shared =
            variable("HF_HUB_CACHE").map_or_else(usual_cache, |path| Cache::new(path.into()));
        let cached = shared.model(id.to_owned()).get("");
        let cache = shared.path().join(Repo::model(id.to_owned()).folder_name());

        let offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|text| ["1", "true", "yes", "on"].contains(&&*text.to_lowercase()));
        let newest = match offline {
            true => Err(anyhow!("HF_HUB_OFFLINE is set")),
            false => retried(if cached.is_some() { 1 } else { ATTEMPTS }, || newest_revision(id)),
        };
        let (snapshot, revision) = match (newest, cached) {
            (Ok(revision), _) => (cache.join("snapshots").join(&revision), Ok(revision)),
            (Err(cause), Some(snapshot)) => (snapshot, Err(format!("{cause:#}"))),
            (Err(cause), None) => {
                return Err(cause.context(format!("{id} is no folder, and is not in the cache")));
            }
        };
        let model = Self { id: id.to_owned(), cache, snapshot, revision };
        if let Ok(revision) = &model.revision
            && shared.model(id.to_owned()).get("").as_ref() != Some(&model.snapshot)
        {
            model.get("config.json")?;
            let refs = shared.model(id.to_owned());
            refs.create_ref(revision)
                .with_context(|| format!("cannot write to {}", model.cache.display()))?;
        }
        Ok(model)
    }

    /// Why a file may be missing that the model has.
    pub fn obstacle(&self) -> Option<&str> {
        self.revision.as_ref().err().map(String::as_str)
    }

    /// The file, downloaded if need be. `None` if the hub has none, or cannot be asked for it.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.snapshot.join(file);
        let Ok(revision) = &self.revision else { return Ok(path.exists().then_some(path)) };
        let absence = self.cache.join(".no_exist").join(revision).join(file);
        if is_whole(&path) || absence.exists() {
            return Ok(path.exists().then_some(path));
        }
        let address = Address::new(&self.id, revision, file);
        // Weights seldom change with a revision, and the cache has them by their content too.
        let content = file.ends_with(".safetensors").then(|| address.content_id()).flatten();
        let blob = content.map(|id| self.cache.join("blobs").join(id));
        if blob.as_ref().is_some_and(|blob| link(blob, &path)) && is_whole(&path) {
            return Ok(Some(path));
        }
        let found = download(&address, &path)
            .with_context(|| format!("cannot download {file} of {}", self.id))?;
        if found && let Some(blob) = blob {
            link(&path, &blob);
        }
        if !found {
            // It only spares a request, so a cache that cannot be written to may go without.
            let _ = absence.parent().map(fs::create_dir_all).map(|_| fs::write(&absence, ""));
        }
        Ok(found.then_some(path))
    }
}

/// Whether the file now has its second name. That only spares a download, so it may fail.
fn link(file: &Path, name: &Path) -> bool {
    file.is_file()
        && name.parent().is_some_and(|folder| fs::create_dir_all(folder).is_ok())
        && fs::hard_link(file, name).is_ok()
}

fn newest_revision(id: &str) -> Result<String, Failure> {
    let response = Address::new(id, "main", "config.json")
        .get(0)?
        .ok_or_else(|| Failure::Lasting(anyhow!("the hub has no config.json for it")))?;
    let is_hash = |text: &&str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric());
    // A plain mirror names none.
    Ok(response.header("X-Repo-Commit").filter(is_hash).unwrap_or("main").to_owned())
}
