//! Writes a model as a folder: for Burn, or as compressed-tensors' packed integers for vLLM and transformers.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::{Device, FloatDType};
use burn_quant::checkpoint::{Checkpoint, Entry, Stored, Value};
use burn_quant::transformer::Pairing;
use burn_quant::{Format, Grouped, Mode, Policy, Protection, Report, Runtime};
use burn_quant_cli::files::{ModelFiles, read_json};

use super::draft::Draft;
use crate::llama::load;

const CONFIG_KEY: &str = "quantization_config";

/// What goes along as it is.
const COPIED: [&str; 18] = [
    "preprocessor_config.json",
    "processor_config.json",
    "normalizer.json",
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
    "spiece.model",
    "vocab.txt",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
];

/// The policy for a folder. By default it has four bits, in the largest group that fits every layer.
pub fn policy(files: &ModelFiles, asked: Option<Policy>, can_run: bool) -> Result<Policy> {
    ensure!(
        files.gguf().is_none(),
        "a folder is made from a Hugging Face model, and not from GGUF"
    );
    // Other runtimes would refuse tensors that do not fit the config, and planning a load finds them.
    let plan =
        can_run.then(|| load::plan(files, None, Pairing::Halves, &Device::flex())).transpose()?;
    if let Some(policy) = asked.as_ref().filter(|policy| policy.runtime == Runtime::Burn) {
        return Ok(policy.clone());
    }
    let all = match &plan {
        Some((_, plan)) => Vec::from_iter(plan.sources().iter().map(|source| &source.entry)),
        None => files.checkpoint()?.tensors().iter().collect(),
    };
    if let Some(Entry { name, .. }) = all.iter().find(|entry| can_run && entry.shape.len() > 2) {
        bail!("{name:?} is a stack of experts, and compressed-tensors needs a tensor for each");
    }
    let matrices = all.iter().filter(|entry| entry.shape.len() == 2);
    let fits = |&len: &usize| matrices.clone().all(|entry| entry.shape[1].is_multiple_of(len));
    // Runtimes hold scales in the model's type, which would round those of another.
    let is_bf16 = matrices.clone().any(|entry| entry.stored == Stored::Format(Format::BF16));
    let int4 = |group| {
        Grouped::INT4.with_group(group)?.with_scales(if is_bf16 {
            FloatDType::BF16
        } else {
            FloatDType::F16
        })
    };

    let is_given = asked.is_some();
    let mut policy = asked.unwrap_or_default();
    ensure!(
        policy.bits.is_none(),
        "--bits picks formats that vLLM cannot read; end the output in .gguf, or give --runtime burn"
    );
    policy.mode = match policy.mode {
        Mode::None if !is_given => {
            Format::from(int4([128, 64].into_iter().find(fits).unwrap_or(32))?).into()
        }
        Mode::Format(Format::Q4_0) => Format::from(int4(32)?).into(),
        mode @ Mode::Format(Format::Grouped(_)) => mode,
        other => bail!(
            "a folder holds a format such as int4:group=128, and not {other}; for GGUF, end the output in .gguf, and for any format give --runtime burn"
        ),
    };
    for rule in &mut policy.rules {
        rule.mode = match rule.mode {
            Mode::Format(Format::Q4_0) => Format::from(int4(32)?).into(),
            mode @ (Mode::None | Mode::Format(Format::Grouped(_))) => mode,
            other => bail!(
                "a folder holds a format such as int4:group=128, and the rule {:?} has {other}",
                rule.pattern
            ),
        };
    }
    (policy.embeddings, policy.heads) = (Some(Protection::Float), Some(Protection::Float));
    Ok(policy)
}

/// The layers that vLLM multiplies as one, when they stand side by side.
const FUSED: [&[&str]; 3] =
    [&["q_proj", "k_proj", "v_proj"], &["gate_proj", "up_proj"], &["w1", "w3"]];

/// Refuses layers that vLLM fuses, unless they share a format or are all float.
pub fn check_fused(report: &Report) -> Result<()> {
    let mut firsts = HashMap::new();
    for layer in &report.layers {
        let (parent, name) = layer.path.rsplit_once('.').unwrap_or(("", &layer.path));
        // All experts of a mixture are one layer there.
        let group = match parent.split_once(".experts.") {
            Some((mixture, _)) => Some((mixture, FUSED.len())),
            None => {
                FUSED.iter().position(|names| names.contains(&name)).map(|group| (parent, group))
            }
        };
        let Some(group) = group else { continue };
        let format = layer.format.filter(|format| matches!(format, Format::Grouped(_)));
        let (path, first) = *firsts.entry(group).or_insert((&layer.path, format));
        ensure!(
            first == format,
            "vLLM fuses {path} with {}, so the policy must give them one format",
            layer.path
        );
    }
    Ok(())
}

/// A folder that takes its place whole, or not at all.
pub struct Folder {
    path: PathBuf,
    draft: Draft,
}

impl Folder {
    pub fn create(path: &Path) -> Result<Self> {
        let is_free = match fs::read_dir(path) {
            Ok(mut entries) => entries.next().is_none(),
            Err(_) => path.symlink_metadata().is_err(),
        };
        ensure!(is_free, "{} is there already, and is no empty folder", path.display());
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let draft =
            Draft::beside(&path).with_context(|| format!("cannot make {}", path.display()))?;
        Ok(Self { path, draft })
    }

    pub fn weights(&self) -> PathBuf {
        self.draft.path().join("model.safetensors")
    }

    /// Adds the config and the tokenizer to the weights, and gives where all that waits.
    pub fn fill(&self, files: &ModelFiles) -> Result<PathBuf> {
        let written = Checkpoint::open(self.weights())?;
        let own = written.metadata().get(CONFIG_KEY).and_then(Value::as_str);
        ensure!(own.is_some() || written.is_for_burn(), "no layer was quantized");
        let mut config: serde_json::Map<_, _> = files
            .optional("config.json")?
            .map(|path| read_json(&path))
            .transpose()?
            .unwrap_or_default();
        config.retain(|key, _| {
            !["quantization", "compression_config", CONFIG_KEY].contains(&key.as_str())
        });
        if let Some(own) = own {
            config.insert(CONFIG_KEY.to_owned(), serde_json::from_str(own)?);
        }
        fs::write(
            self.draft.path().join("config.json"),
            serde_json::to_string_pretty(&config)? + "\n",
        )?;
        for name in COPIED {
            if let Some(source) = files.optional(name)? {
                let bytes = fs::read(&source)
                    .with_context(|| format!("cannot read {}", source.display()))?;
                let path = self.draft.path().join(name);
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::write(path, bytes)?;
            }
        }
        Ok(self.draft.path())
    }

    pub fn finish(self) -> Result<()> {
        fs::rename(self.draft.path(), &self.path)
            .with_context(|| format!("cannot make {}", self.path.display()))
    }
}
