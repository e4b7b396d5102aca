//! Runs the program in a folder of its own.

use std::path::PathBuf;
use std::process::{Command, Output};

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// The arguments are the words of `line`. The program sees no cache, token or proxy of the user's.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_burn-quant"));
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("HF_") || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command
            .args(line.split(' '))
            .current_dir(self.path(""))
            .env("HF_HOME", self.path("home"))
            .env("HF_HUB_OFFLINE", "1");
        command
    }

    pub fn run(&self, line: &str) -> Outcome {
        outcome(&mut self.command(line))
    }

    /// The answer of the model at `model`.
    pub fn generate(&self, model: &str, prompt: &str) -> Outcome {
        outcome(
            self.command(&format!(
                "generate --format none --tokens 6 --logits logits --model {model}"
            ))
            .arg(prompt),
        )
    }

    #[track_caller]
    pub fn logits(&self, model: &str, prompt: &str) -> Vec<f32> {
        self.generate(model, prompt).unwrap();
        bytemuck::pod_collect_to_vec(&self.read("logits"))
    }
}

/// What was printed, or the message of a refusal.
pub type Outcome = Result<String, String>;

pub fn outcome(command: &mut Command) -> Outcome {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [out, message] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    match status.code() {
        Some(0) => Ok(out.strip_suffix('\n').unwrap_or(&out).to_owned()),
        Some(1) => Err(message),
        _ => panic!("{status}: {message}"),
    }
}

#[track_caller]
pub fn assert_refused(outcome: Outcome, words: &[&str]) {
    let message = outcome.unwrap_err();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} should have {words:?}");
}
