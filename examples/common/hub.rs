//! Downloads a model's files from the Hugging Face hub, once.
//!
//! hf-hub finds the token and the files that other tools have fetched. Its own clients are left
//! out: the light one fails behind caching proxies, and the other doubles the build time.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use hf_hub::Cache;
use ureq::{AgentBuilder, RedirectAuthHeaders};

use crate::progress;

pub struct HubModel {
    id: String,
    shared: Cache,
    /// Where our own downloads go, beside the shared cache.
    folder: PathBuf,
}

impl HubModel {
    pub fn new(id: &str) -> Self {
        let shared = Cache::from_env();
        Self {
            id: id.to_owned(),
            folder: shared.path().with_file_name("burn-quant").join(id),
            shared,
        }
    }

    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        let own = Some(self.folder.join(file)).filter(|path| path.exists());
        own.or_else(|| self.shared.model(self.id.clone()).get(file))
    }

    /// `None` if the hub has no such file.
    pub fn download(&self, file: &str) -> Result<Option<PathBuf>> {
        let id = &self.id;
        let endpoint =
            env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
        let agent = AgentBuilder::new()
            .timeout_read(Duration::from_secs(300))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .build();
        let mut request =
            agent.get(&format!("{}/{id}/resolve/main/{file}", endpoint.trim_end_matches('/')));
        if let Some(token) = env::var("HF_TOKEN").ok().or_else(|| self.shared.token()) {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        let response = match request.call() {
            Ok(response) => response,
            Err(ureq::Error::Status(404, _)) => return Ok(None),
            Err(ureq::Error::Status(status @ (401 | 403), _)) => {
                bail!(
                    "{id} is no folder, and the hub has no such model or wants an HF_TOKEN for it (HTTP {status})"
                )
            }
            Err(ureq::Error::Transport(cause)) => {
                bail!(
                    "cannot reach the hub for {id}; check the network, or pass a folder as --model: {cause}"
                )
            }
            Err(other) => bail!("cannot download {file} of {id}: {other}"),
        };
        let path = self.folder.join(file);
        self.save(response, file)
            .with_context(|| format!("cannot download {file} of {id} to {}", path.display()))?;
        Ok(Some(path))
    }

    /// The file only gets its name once it is whole.
    fn save(&self, response: ureq::Response, file: &str) -> io::Result<()> {
        let len = response.header("Content-Length").and_then(|len| len.parse().ok());
        let bar = progress::bar(file, len.unwrap_or(0));
        let path = self.folder.join(file);
        fs::create_dir_all(path.parent().unwrap_or(&self.folder))?;
        let mut partial = tempfile::NamedTempFile::new_in(&self.folder)?;
        io::copy(&mut bar.wrap_read(response.into_reader()), &mut partial)?;
        partial.persist(path)?;
        Ok(())
    }
}
