//! A model's files from the Hugging Face hub, all of one revision, in the cache that its tools share.
//!
//! hf-hub knows the cache. Its downloads are left out. Up to version 1.0 they keep a body without
//! checking its length, do not try again when one breaks off, and ignore `HF_HUB_OFFLINE`.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn_quant::checkpoint::{Checkpoint, OutputFile};
use hf_hub::{Cache, Repo};
use ureq::{AgentBuilder, RedirectAuthHeaders, Response};

use crate::progress;
use crate::read::read_json;

const ATTEMPTS: u32 = 5;
const LONGEST_WAIT: u64 = 300;

pub struct HubModel {
    id: String,
    /// The model's folder in the cache.
    cache: PathBuf,
    /// Where its files are.
    snapshot: PathBuf,
    /// The revision to download from, or why nothing can be.
    revision: Result<String, String>,
}

/// What went wrong with one request.
enum Failure {
    /// Another may succeed, after the seconds that the hub asks for.
    Passing(anyhow::Error, Option<u64>),
    Lasting(anyhow::Error),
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
        let download = || match request(&self.id, revision, file)? {
            Some(response) => save(response, &path).map(|()| true),
            None => Ok(false),
        };
        let found = retried(ATTEMPTS, download)
            .with_context(|| format!("cannot download {file} of {}", self.id))?;
        if !found {
            // It only spares a request, so a cache that cannot be written to may go without.
            let _ = absence.parent().map(fs::create_dir_all).map(|_| fs::write(&absence, ""));
        }
        Ok(found.then_some(path))
    }
}

fn retried<T>(attempts: u32, attempt: impl Fn() -> Result<T, Failure>) -> Result<T> {
    let mut made = 0;
    loop {
        made += 1;
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Passing(_, asked)) if made < attempts => {
                let wait = Duration::from_millis(250 << made);
                thread::sleep(
                    asked.map_or(wait, |seconds| Duration::from_secs(seconds.min(LONGEST_WAIT))),
                );
            }
            Err(Failure::Passing(error, _) | Failure::Lasting(error)) => return Err(error),
        }
    }
}

fn newest_revision(id: &str) -> Result<String, Failure> {
    let response = request(id, "main", "config.json")?
        .ok_or_else(|| Failure::Lasting(anyhow!("the hub has no config.json for it")))?;
    let is_hash = |text: &&str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric());
    // A plain mirror names none.
    Ok(response.header("X-Repo-Commit").filter(is_hash).unwrap_or("main").to_owned())
}

fn token() -> Result<Option<String>> {
    let token = variable("HF_TOKEN").or_else(|| usual_cache().token());
    // The HTTP client would print such a token in its own refusal.
    ensure!(
        token.iter().flat_map(|token| token.chars()).all(|c| c.is_ascii_graphic()),
        "HF_TOKEN or the saved token has a character that no token has"
    );
    Ok(token)
}

/// `None` if the hub has no such file.
fn request(id: &str, revision: &str, file: &str) -> Result<Option<Response>, Failure> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
    let agent = AgentBuilder::new()
        .timeout_connect(Duration::from_secs(10))
        .timeout_read(Duration::from_secs(300))
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .build();
    let url = format!("{}/{id}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'));
    // A compressed body has no length to check.
    let mut request = agent.get(&url).set("Accept-Encoding", "identity");
    if let Some(token) = token().map_err(Failure::Lasting)? {
        request = request.set("Authorization", &format!("Bearer {token}"));
    }
    Err(match request.call() {
        Ok(response) => return Ok(Some(response)),
        Err(ureq::Error::Status(404, _)) => return Ok(None),
        Err(ureq::Error::Status(status @ (401 | 403), _)) => Failure::Lasting(anyhow!(
            "the hub has no such model, or wants an HF_TOKEN for it (HTTP {status})"
        )),
        Err(ureq::Error::Status(status @ (429 | 500..), response)) => {
            let wait = response.header("Retry-After").and_then(|seconds| seconds.parse().ok());
            Failure::Passing(anyhow!("the hub is busy (HTTP {status})"), wait)
        }
        Err(ureq::Error::Transport(cause)) => {
            let error =
                anyhow!("cannot reach the hub; check the network, or name a folder: {cause}");
            if cause.kind() == ureq::ErrorKind::Io {
                Failure::Passing(error, None)
            } else {
                Failure::Lasting(error)
            }
        }
        Err(other) => Failure::Lasting(other.into()),
    })
}

fn save(response: Response, path: &Path) -> Result<(), Failure> {
    let len = response.header("Content-Length").and_then(|len| len.parse().ok());
    let bar =
        progress::bar(&path.file_name().unwrap_or_default().to_string_lossy(), len.unwrap_or(0));
    let (mut body, mut buffer) = (bar.wrap_read(response.into_reader()), vec![0; 1 << 16]);
    let mut write = || {
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .map_err(|error| anyhow!("{}: {error}", path.display()))?;
        let mut file = OutputFile::create(path)?;
        while let len @ 1.. = io::Read::read(&mut body, &mut buffer)? {
            file.append(&buffer[..len])?;
        }
        file.finish()?;
        // With no length given, a body that breaks off looks like a whole one.
        if !is_whole(path) {
            fs::remove_file(path)?;
            bail!(io::Error::other("it is cut short or damaged"));
        }
        Ok(())
    };
    write().map_err(|error| {
        if error.is::<io::Error>() {
            Failure::Passing(error, None)
        } else {
            Failure::Lasting(error)
        }
    })
}

/// Whether a file is there to its end, as far as its kind can tell.
fn is_whole(path: &Path) -> bool {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("safetensors") => {
            !matches!(Checkpoint::open(path), Err(burn_quant::Error::File { .. }))
        }
        Some("json") => read_json::<serde::de::IgnoredAny>(path).is_ok(),
        _ => path.exists(),
    }
}
