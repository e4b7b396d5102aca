//! Runs a Llama-family model on packed weights.

mod answer;
mod bench;
mod calibrate;
mod chat;
#[path = "../common/cli.rs"]
mod cli;
mod config;
mod convert;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/files.rs"]
mod files;
mod finetune;
mod folder;
mod generate;
#[path = "../common/hub.rs"]
mod hub;
mod jinja;
mod load;
#[path = "../common/memory.rs"]
mod memory;
mod mixture;
mod model;
mod names;
#[path = "../common/paths.rs"]
mod paths;
mod perplexity;
#[path = "../common/precision.rs"]
mod precision;
#[path = "../common/progress.rs"]
mod progress;
mod quantize;
mod rope;
mod sampler;
mod stops;
mod tokenizer;
mod vocabulary;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use burn_quant::transformer::{KvFormat, Pairing};
use burn_quant::{Adapters, Compute, Format, QuantizeModule};
use clap::{Args, Parser, ValueEnum};

use crate::device::DeviceName;
use crate::files::ModelFiles;
use crate::model::Llama;
use crate::precision::{Precision, with_eight_bit_tables};

/// Runs a Llama-family model on packed weights.
#[derive(Parser)]
enum Command {
    /// Streams the model's answer to a prompt.
    Generate(generate::Generate),
    /// Prints, as JSON, the text and the tokens that `generate` gives the model for a prompt.
    Prompt(chat::Show),
    /// Scores the second half of each 512-token window of a text, as llama-perplexity does.
    Perplexity(perplexity::Perplexity),
    /// Times reading 256 tokens and, apart from that, generating 64.
    Bench(bench::Bench),
    /// Trains LoRA adapters on a text, by default over NF4 weights.
    Finetune(finetune::Finetune),
    /// Writes a GGUF file that llama.cpp runs, or a folder for vLLM and transformers.
    Quantize(quantize::Quantize),
}

#[derive(Args)]
struct Options {
    /// A Hugging Face model id, a folder of safetensors, or a .gguf file.
    #[arg(long, default_value = USUAL_MODEL)]
    model: String,
    #[command(flatten)]
    precision: Precision,
    /// A folder of LoRA adapters, as `finetune` and PEFT write them.
    #[arg(long)]
    adapter: Option<PathBuf>,
    /// Keeps the activations in float.
    #[arg(long)]
    exact: bool,
    /// How the CPU stores keys and values.
    #[arg(long, value_enum, ignore_case = true, default_value_t = CacheName::F16)]
    cache: CacheName,
    /// All cores by default.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    #[arg(long, value_enum, default_value_t = DeviceName::Cpu)]
    device: DeviceName,
}

#[derive(Clone, Copy, ValueEnum)]
enum CacheName {
    F16,
    #[value(name = "q8_0")]
    Q8,
}

const USUAL_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// For float weights, since small models lose much at four bits.
const USUAL_FORMAT: Format = Format::Q6_K;

impl Options {
    /// Checks the options before anything is downloaded.
    fn files(&self) -> Result<ModelFiles> {
        self.precision.policy()?;
        self.device.open()?;
        use_threads(self.threads)?;
        ModelFiles::find(&self.model)
    }

    /// Unless the options say otherwise, float safetensors get the `usual` format.
    fn load(&self, files: &ModelFiles, usual: Format) -> Result<Llama> {
        let usual = (!files.is_used_as_stored()?).then(|| with_eight_bit_tables(usual.into()));
        let mut model = load::load(
            files,
            self.precision.policy()?.or(usual),
            Pairing::Halves,
            &self.device.open()?,
        )?;
        if let Some(folder) = &self.adapter {
            model.load_adapters(folder)?;
        }
        if self.exact {
            model.set_compute(Compute::Exact);
        }
        model.cache_format = match self.cache {
            CacheName::F16 => KvFormat::F16,
            CacheName::Q8 => KvFormat::Q8_0,
        };
        Ok(model)
    }
}

fn use_threads(threads: Option<NonZero<usize>>) -> Result<()> {
    Ok(rayon::ThreadPoolBuilder::new()
        .num_threads(threads.map_or(0, NonZero::get))
        .build_global()?)
}

fn main() -> ExitCode {
    cli::run(|command| match command {
        Command::Generate(command) => command.run(),
        Command::Prompt(command) => command.run(),
        Command::Perplexity(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Finetune(command) => command.run(),
        Command::Quantize(command) => command.run(),
    })
}
