//! One request to the hub, and when to make it again.

use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use ureq::{AgentBuilder, RedirectAuthHeaders, Request, Response};

use super::{usual_cache, variable};

const LONGEST_WAIT: u64 = 300;

/// What went wrong with one request.
pub enum Failure {
    /// Another may succeed, after the seconds that the hub asks for.
    Passing(anyhow::Error, Option<u64>),
    Lasting(anyhow::Error),
}

pub fn retried<T>(attempts: u32, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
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

fn token() -> Result<Option<String>> {
    let token = variable("HF_TOKEN").or_else(|| usual_cache().token());
    // The HTTP client would print such a token in its own refusal.
    ensure!(
        token.iter().flat_map(|token| token.chars()).all(|c| c.is_ascii_graphic()),
        "HF_TOKEN or the saved token has a character that no token has"
    );
    Ok(token)
}

/// A file of one revision.
pub struct Address(String);

impl Address {
    pub fn new(id: &str, revision: &str, file: &str) -> Self {
        let endpoint =
            variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self(format!("{}/{id}/resolve/{revision}/{file}", endpoint.trim_end_matches('/')))
    }

    fn request(&self, method: &str, redirects: u32) -> Result<Request> {
        let agent = AgentBuilder::new()
            .timeout_connect(Duration::from_secs(10))
            .timeout_read(Duration::from_secs(300))
            .redirects(redirects)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .build();
        // A compressed body has no length to check.
        let request = agent.request(method, &self.0).set("Accept-Encoding", "identity");
        Ok(match token()? {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        })
    }

    /// The hash by which the hub knows the file's content, if it says.
    pub fn content_id(&self) -> Option<String> {
        let response = self.request("HEAD", 0).ok()?.call().ok()?;
        let id = response.header("X-Linked-Etag")?.trim_matches('"');
        (id.len() >= 40 && id.chars().all(|c| c.is_ascii_hexdigit())).then(|| id.to_owned())
    }

    /// Asks for the bytes from `start` on. `None` if the hub has no such file.
    pub fn get(&self, start: u64) -> Result<Option<Response>, Failure> {
        let mut request = self.request("GET", 5).map_err(Failure::Lasting)?;
        if start > 0 {
            request = request.set("Range", &format!("bytes={start}-"));
        }
        Err(match request.call() {
            Ok(response) => return Ok(Some(response)),
            Err(ureq::Error::Status(404, response)) if is_from_the_hub(&response) => {
                return Ok(None);
            }
            Err(ureq::Error::Status(404, _)) => Failure::Passing(
                anyhow!("the hub has it, and its storage does not (HTTP 404)"),
                None,
            ),
            Err(ureq::Error::Status(status @ (401 | 403), _)) => Failure::Lasting(anyhow!(
                "the hub has no such model, or wants an HF_TOKEN for it (HTTP {status})"
            )),
            Err(ureq::Error::Status(status @ (429 | 500..), response)) => {
                Failure::Passing(anyhow!("the hub is busy (HTTP {status})"), asked_wait(&response))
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
}

/// The hub's own addresses all have this form, even after a model has been renamed.
fn is_from_the_hub(response: &Response) -> bool {
    response.header("X-Error-Code").is_some() || response.get_url().contains("/resolve/")
}

/// In seconds. The hub's own header reads `"resolvers";r=0;t=55`.
fn asked_wait(response: &Response) -> Option<u64> {
    let until_reset = response.header("RateLimit").filter(|_| response.status() == 429);
    let until_reset =
        until_reset.and_then(|all| all.split(';').find_map(|one| one.trim().strip_prefix("t=")));
    until_reset.or(response.header("Retry-After"))?.parse().ok()
}
