//! Downloads, from a hub that each test serves to itself.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::models::Model;
use crate::run::{Outcome, Scratch, assert_refused, outcome};

const SNAPSHOTS: &str = "home/hub/models--org--tiny/snapshots";
const WEIGHTS: &str = "model.safetensors";

#[derive(Clone, Copy)]
enum Fault {
    /// Half the body, with or without the length of the whole.
    BreaksOff {
        says_length: bool,
    },
    Status(u16),
    /// The storage that the hub points to has lost the file.
    Lost,
}

#[derive(Default)]
struct State {
    revision: &'static str,
    /// The digit that the weights' hash repeats, if the hub gives one.
    hash: &'static str,
    /// What the next requests for the weights meet, from the last to the first.
    faults: Vec<Fault>,
    /// Each one's lines.
    requests: Vec<String>,
}

struct Hub {
    scratch: Scratch,
    address: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    /// It serves the folder `model`.
    fn new(faults: &[Fault]) -> Self {
        let scratch = Model::for_folder().saying("a b </s>").folder(json!({}));
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), scratch.path("model"));
        let state = Arc::new(Mutex::new(State {
            revision: "one",
            faults: faults.into(),
            ..State::default()
        }));
        let hub = Self {
            scratch,
            address: format!("http://{}", listener.local_addr().unwrap()),
            state: state.clone(),
        };
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty());
                let (request, mut state) =
                    (Vec::from_iter(lines).join("\n"), state.lock().unwrap());
                let file = request.split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
                if request.starts_with("HEAD") {
                    let hash = state.hash.repeat(64);
                    let _ = write!(stream, "HTTP/1.1 302 -\r\nX-Linked-Etag: \"{hash}\"\r\n\r\n");
                    continue;
                }
                let mut body = std::fs::read(folder.join(file));
                let mut more = String::new();
                let start = request.lines().find_map(|line| line.strip_prefix("Range: bytes="));
                if let (Some(start), Ok(body)) = (start, &mut body) {
                    more = format!("Content-Range: bytes {start}{}/*\r\n", body.len() - 1);
                    body.drain(..start.trim_end_matches('-').parse::<usize>().unwrap());
                }
                let fine = if start.is_some() { 206 } else { 200 };
                let (status, body, sent, says_length) =
                    match (body, state.faults.pop_if(|_| file == WEIGHTS)) {
                        (_, Some(Fault::Lost)) => {
                            more += "Location: /storage/lost\r\n";
                            (302, Vec::new(), 0, true)
                        }
                        (_, Some(Fault::Status(status))) => (status, Vec::new(), 0, true),
                        (Err(_), _) => (404, Vec::new(), 0, true),
                        (Ok(body), Some(Fault::BreaksOff { says_length })) => {
                            (fine, body, 1, says_length)
                        }
                        (Ok(body), None) => (fine, body, 2, true),
                    };
                let length = if says_length {
                    format!("Content-Length: {}\r\n", body.len())
                } else {
                    String::new()
                };
                let head = format!(
                    "HTTP/1.1 {status} -\r\nConnection: close\r\nRateLimit: \"resolvers\";r=0;t=0\r\nX-Repo-Commit: {}\r\n{more}{length}\r\n",
                    state.revision
                );
                state.requests.push(request);
                let _ =
                    stream.write_all(&[head.as_bytes(), &body[..body.len() * sent / 2]].concat());
            }
        });
        hub
    }

    fn generate(&self, variables: &[(&str, &str)]) -> Outcome {
        self.run("generate --format none --model org/tiny a", variables)
    }

    fn run(&self, line: &str, variables: &[(&str, &str)]) -> Outcome {
        let mut command = self.scratch.command(line);
        outcome(
            command
                .env("HF_ENDPOINT", &self.address)
                .env_remove("HF_HUB_OFFLINE")
                .envs(variables.iter().copied()),
        )
    }

    /// Those since the last call that have `text`.
    fn requests_with(&self, text: &str) -> usize {
        self.state
            .lock()
            .unwrap()
            .requests
            .drain(..)
            .filter(|request| request.contains(text))
            .count()
    }
}

#[test]
fn a_download_that_breaks_off_or_must_wait_is_made_again() {
    for fault in [
        Fault::BreaksOff { says_length: true },
        Fault::BreaksOff { says_length: false },
        Fault::Status(429),
        Fault::Lost,
    ] {
        let hub = Hub::new(&[fault]);
        assert_eq!((hub.generate(&[]).unwrap().as_str(), hub.requests_with(WEIGHTS)), ("b", 2));
    }
    let hub = Hub::new(&[Fault::Status(403), Fault::BreaksOff { says_length: true }]);
    assert_refused(hub.generate(&[]), &[WEIGHTS, "403"]);
    hub.scratch.put(&format!("{SNAPSHOTS}/one/tokenizer.json"), "{\"cut\": ");
    assert_eq!(hub.generate(&[]).unwrap(), "b");
}

#[test]
fn a_download_goes_on_from_where_it_broke_off() {
    let hub = Hub::new(&[Fault::BreaksOff { says_length: true }; 2]);
    assert_eq!((hub.generate(&[]).unwrap().as_str(), hub.requests_with("Range: bytes=")), ("b", 2));
    let [fetched, own] = [format!("{SNAPSHOTS}/one"), "model".to_owned()]
        .map(|folder| hub.scratch.read(&format!("{folder}/{WEIGHTS}")));
    assert_eq!(fetched, own);
}

#[test]
fn a_new_revision_fetches_only_weights_that_changed() {
    let hub = Hub::new(&[]);
    for (revision, hash, requests) in [("one", "a", 1), ("two", "a", 0), ("three", "b", 1)] {
        *hub.state.lock().unwrap() = State { revision, hash, ..State::default() };
        assert_eq!(
            (hub.generate(&[]).unwrap().as_str(), hub.requests_with(WEIGHTS)),
            ("b", requests)
        );
    }
}

#[test]
fn a_cached_model_needs_no_hub() {
    let hub = Hub::new(&[]);
    let offline = ("HF_HUB_OFFLINE", "1");
    assert_refused(hub.generate(&[offline]), &["not in the cache", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.requests_with("GET"), 0);
    hub.generate(&[]).unwrap();
    assert_eq!(hub.requests_with(WEIGHTS), 1);
    assert_eq!((hub.generate(&[offline]).unwrap().as_str(), hub.requests_with("GET")), ("b", 0));

    std::fs::rename(hub.scratch.path("home/hub"), hub.scratch.path("elsewhere")).unwrap();
    std::fs::remove_dir_all(hub.scratch.path("model")).unwrap();
    assert_eq!(hub.generate(&[("HF_HUB_CACHE", "elsewhere")]).unwrap(), "b");
}

#[test]
fn a_missing_file_comes_from_the_revision_of_the_others() {
    let hub = Hub::new(&[]);
    hub.generate(&[]).unwrap();
    std::fs::remove_file(hub.scratch.path(&format!("{SNAPSHOTS}/one/{WEIGHTS}"))).unwrap();
    hub.requests_with("");
    hub.generate(&[]).unwrap();
    assert_eq!(hub.requests_with("/resolve/one/"), 1);

    hub.state.lock().unwrap().revision = "two";
    hub.generate(&[]).unwrap();
    for file in ["config.json", "tokenizer.json", WEIGHTS] {
        assert!(hub.scratch.path(&format!("{SNAPSHOTS}/two/{file}")).exists(), "{file}");
    }
    assert_eq!(hub.scratch.read(&format!("{SNAPSHOTS}/../refs/main")), b"two");
}

#[test]
fn a_token_is_trimmed_and_never_printed() {
    let hub = Hub::new(&[]);
    let message = hub.generate(&[("HF_TOKEN", "hf_sec\rret")]).unwrap_err();
    assert!(message.contains("HF_TOKEN") && !message.contains("hf_sec"), "{message}");
    hub.generate(&[("HF_TOKEN", "hf_secret\r")]).unwrap();
    assert!(hub.requests_with("Bearer hf_secret") > 2);
}

#[test]
fn the_commands_for_any_model_take_a_hub_id() {
    let hub = Hub::new(&[]);
    for line in [
        "inspect MODEL",
        "dequantize MODEL out.safetensors",
        "quantize MODEL out.safetensors --format nf4 --json",
    ] {
        let [fetched, local] =
            ["org/tiny", "model"].map(|model| hub.run(&line.replace("MODEL", model), &[]).unwrap());
        assert_eq!(fetched, local);
    }
}
