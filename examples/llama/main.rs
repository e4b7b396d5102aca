//! Runs a Llama-family model on packed weights.

mod bench;
mod chat;
mod config;
#[path = "../common/device.rs"]
mod device;
mod files;
mod generate;
mod hub;
mod load;
mod model;
mod perplexity;
mod progress;
mod shards;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use burn_quant::{Compute, Format, QuantizeModule};
use clap::{Args, Parser};

use crate::device::DeviceName;
use crate::files::ModelFiles;
use crate::model::Llama;

/// Runs a Llama-family model on packed weights.
#[derive(Parser)]
enum Command {
    /// Streams the model's answer to a prompt.
    Generate {
        #[command(flatten)]
        options: Options,
        /// The most tokens to generate.
        #[arg(long, default_value_t = 256)]
        tokens: usize,
        prompt: String,
    },
    /// Scores the second half of each 512-token window of a text, as llama-perplexity does.
    Perplexity {
        #[command(flatten)]
        options: Options,
        /// The most windows to score. All by default.
        #[arg(long)]
        chunks: Option<NonZero<usize>>,
        text_file: PathBuf,
    },
    /// Times reading 256 tokens and, apart from that, generating 64.
    Bench {
        #[command(flatten)]
        options: Options,
        /// The tokens already in the cache when generation starts.
        #[arg(long, default_value_t = 0)]
        depth: usize,
    },
}

#[derive(Args)]
struct Options {
    /// A Hugging Face model id, or a folder of safetensors.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The format of the weights, or `none` for float. The embedding keeps at least eight bits.
    #[arg(long, default_value = "Q6_K")]
    format: String,
    /// Keeps the activations in float.
    #[arg(long)]
    exact: bool,
    /// All cores by default.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    #[arg(long, value_enum, default_value_t = DeviceName::Cpu)]
    device: DeviceName,
}

impl Options {
    fn format(&self) -> Result<Option<Format>> {
        if self.format.trim().eq_ignore_ascii_case("none") {
            return Ok(None);
        }
        self.format.parse().map(Some).map_err(|error| anyhow::anyhow!("{error}, or none for float"))
    }

    /// Checks the options before anything is downloaded.
    fn files(&self) -> Result<ModelFiles> {
        self.format()?;
        self.device.open()?;
        let threads = self.threads.map_or(0, NonZero::get);
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
        ModelFiles::find(&self.model)
    }

    fn load(&self, files: &ModelFiles) -> Result<Llama> {
        let mut model = load::load(files, self.format()?, &self.device.open()?)?;
        model.set_compute(if self.exact { Compute::Exact } else { Compute::Int8 });
        Ok(model)
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Generate { options, tokens, prompt } => generate::run(&options, &prompt, tokens),
        Command::Perplexity { options, chunks, text_file } => {
            perplexity::run(&options, &text_file, chunks.map_or(usize::MAX, NonZero::get))
        }
        Command::Bench { options, depth } => bench::run(&options, depth),
    }
}

fn main() -> ExitCode {
    let command = Command::try_parse().unwrap_or_else(|error| {
        let _ = error.print();
        std::process::exit(error.use_stderr().into())
    });
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
