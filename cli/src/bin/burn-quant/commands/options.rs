//! The options of the commands that run a model.

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use burn::tensor::Device;
use burn_quant::transformer::{KvFormat, Pairing};
use burn_quant::{Adapters, Compute, Format, QuantizeModule};
use burn_quant_cli::device::DeviceName;
use burn_quant_cli::files::ModelFiles;
use burn_quant_cli::precision::{Precision, with_eight_bit_tables};
use burn_quant_cli::use_threads;
use clap::{Args, ValueEnum};

use crate::llama::load;
use crate::llama::model::Llama;

#[derive(Args)]
pub struct Options {
    /// A Hugging Face model id, a folder of safetensors, or a .gguf file.
    #[arg(long, default_value = USUAL_MODEL)]
    model: String,
    #[command(flatten)]
    precision: Precision,
    /// A folder of LoRA adapters, as `finetune` and PEFT write them.
    #[arg(long)]
    pub adapter: Option<PathBuf>,
    /// Keeps the activations in float.
    #[arg(long)]
    exact: bool,
    /// How the CPU stores keys and values.
    #[arg(long, value_enum, ignore_case = true, default_value_t = CacheName::F16)]
    cache: CacheName,
    /// The threads to use. The default is one for each core.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    /// Where the model runs: cpu, wgpu, cuda, a card such as cuda:1, or the URL of a server. Several,
    /// with commas between them, each hold a share of every weight.
    #[arg(long, value_delimiter = ',', default_value = "cpu")]
    pub device: Vec<DeviceName>,
}

#[derive(Clone, Copy, ValueEnum)]
enum CacheName {
    F16,
    #[value(name = "q8_0")]
    Q8,
}

pub const USUAL_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// For float weights, since small models lose much at four bits.
pub const USUAL_FORMAT: Format = Format::Q6_K;

impl Options {
    /// Checks the options before anything is downloaded.
    pub fn files(&self) -> Result<ModelFiles> {
        self.precision.policy()?;
        self.open_device()?;
        use_threads(self.threads)?;
        let files = ModelFiles::find(&self.model)?;
        if files.gguf().is_none() {
            files.required("config.json")?;
        }
        Ok(files)
    }

    pub fn open_device(&self) -> Result<Device> {
        let devices = self.device.iter().map(|name| burn_quant_cli::open_device!(name));
        match &devices.collect::<Result<Vec<_>>>()?[..] {
            [only] => Ok(only.clone()),
            several => Ok(burn_quant::device_across(several)?),
        }
    }

    /// Unless the options say otherwise, float safetensors get the `usual` format.
    pub fn load(&self, files: &ModelFiles, usual: Format) -> Result<Llama> {
        let usual = (!files.is_used_as_stored()?).then(|| with_eight_bit_tables(usual.into()));
        let mut model = load::load(
            files,
            self.precision.policy()?.or(usual),
            Pairing::Halves,
            &self.open_device()?,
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
