//! Builds the model, packing each weight as it is read, so the float model is never whole.

use anyhow::{Result, bail, ensure};
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, FloatDType, Tensor};
use burn_quant::checkpoint::{Checkpoint, Entry, Loader, Plan, Stored, Transform};
use burn_quant::transformer::Pairing;
use burn_quant::{Format, Mode, Policy};
use burn_quant_cli::files::ModelFiles;
use burn_quant_cli::progress;

use super::config::Config;
use super::model::{Llama, Parts};
use super::names::{self, HEAD, ROPE_FACTORS, TABLE};

/// Whether the model's head is its embedding again, which it then need not store.
fn repeats_table(config: &Config, checkpoint: &Checkpoint) -> Result<bool> {
    Ok(match (config.tie_word_embeddings, checkpoint.tensor(HEAD), checkpoint.tensor(TABLE)) {
        (Some(false), None, _) => {
            bail!("the model has no {HEAD}, and its tie_word_embeddings is false")
        }
        // A head that differs is used, as in transformers.
        (Some(true), Some(head), Some(table)) => {
            head.stored == table.stored && checkpoint.digest(HEAD)? == checkpoint.digest(TABLE)?
        }
        _ => false,
    })
}

/// AutoGPTQ gives every layer a bias. These are the layers whose biases are all zeros.
fn padding_biases(checkpoint: &Checkpoint) -> Result<Vec<&'static str>> {
    // A model has all biases of such a group, or none.
    const GROUPS: [&[&str]; 3] = [
        &["q_proj", "k_proj", "v_proj"],
        &["o_proj"],
        &["gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate"],
    ];

    let has_groups = |entry: &Entry| matches!(entry.stored, Stored::Format(Format::Grouped(_)));
    let mut found = Vec::new();
    for group in GROUPS.into_iter().filter(|_| checkpoint.tensors().iter().any(has_groups)) {
        let is_own = |entry: &&Entry| {
            group.iter().any(|layer| entry.name.ends_with(&format!(".{layer}.bias")))
        };
        let biases = checkpoint
            .tensors()
            .iter()
            .filter(is_own)
            .map(|entry| checkpoint.read_floats(&entry.name));
        let biases: Vec<_> = biases.collect::<Result<_, _>>()?;
        if !biases.is_empty()
            && biases.iter().all(|bias| bias.iter::<f32>().all(|value| value == 0.0))
        {
            found.extend(group);
        }
    }
    Ok(found)
}

/// How the file's rows of queries and keys pair up.
pub fn stored_pairing(files: &ModelFiles) -> Pairing {
    match files.gguf().and_then(|metadata| metadata.get("general.architecture")?.as_str()) {
        Some("llama") => Pairing::Neighbours,
        _ => Pairing::Halves,
    }
}

/// An empty model, and how [`load`] would fill it.
pub fn plan(
    files: &ModelFiles,
    policy: Option<Policy>,
    pairing: Pairing,
    device: &Device,
) -> Result<(Llama, Plan)> {
    let (config, checkpoint) = (Config::read(files)?, files.checkpoint()?);
    ensure!(
        config.num_hidden_layers <= checkpoint.tensors().len(),
        "the model claims {} layers, and has {} tensors",
        config.num_hidden_layers,
        checkpoint.tensors().len()
    );
    if let Some(method) = config.quant_method.as_ref().filter(|&method| method != "bitsandbytes") {
        ensure!(
            files.is_used_as_stored()?,
            "the model's quant_method is {method}, and none of its tensors is stored so"
        );
    }
    let mut loader = Loader::new()
        .float_dtype(FloatDType::F32)
        .skip(r"^rope_freqs\.|\.inv_freq$", "it belongs to the rotary encoding")
        .skip(r"\.input_scale$", "it is for activations in four bits")
        .skip(r"\.[qkv]_(scale|zero_point)$", "it is for keys and values in eight bits")
        .tie(HEAD, TABLE);
    if files.gguf().is_some() {
        loader = names::from_gguf().fold(loader, |loader, (from, to)| loader.rename(from, to));
    }
    // Of two tied tensors, a tool may have kept either.
    if config.tie_word_embeddings == Some(true)
        && files.gguf().is_none()
        && checkpoint.tensor(TABLE).is_none()
    {
        loader = loader.rename(r"^lm_head\.weight$", TABLE);
    }
    if let Some(mixture) = &config.mixture {
        ensure!(
            mixture.experts
                <= checkpoint.tensors().iter().filter_map(|entry| entry.shape.first()).sum(),
            "the model claims {} experts, and its tensors have no room for them",
            mixture.experts
        );
        loader = names::MIXTURES.iter().fold(loader, |loader, &(from, to)| loader.rename(from, to));
        if checkpoint.tensors().iter().any(|entry| entry.name.contains("gate_up_")) {
            let parts =
                ["gate_proj", "up_proj"].map(|name| (name.to_owned(), mixture.inner)).into();
            loader =
                loader.transform("gate_up_proj", Transform::Split { axis: 1, parts, turns: 1 });
        }
    }
    let padding = padding_biases(checkpoint)?;
    if !padding.is_empty() {
        loader = loader.skip(format!(r"\.({})\.bias$", padding.join("|")), "it is all zeros");
    }
    if pairing != stored_pairing(files) {
        let rope = |heads| Transform::Rope { heads, to: pairing };
        loader = loader
            .transform(r"\.q_proj\.", rope(config.num_attention_heads))
            .transform(r"\.k_proj\.", rope(config.kv_heads()));
    }
    if repeats_table(&config, checkpoint)? {
        loader = loader.skip(r"^lm_head\.weight$", "the head is the embedding");
    }
    loader = match policy {
        Some(policy) if policy.mode == Mode::None && policy.bits.is_none() => {
            loader.unpack().policy(policy)
        }
        Some(policy) => loader.policy(policy),
        None => loader,
    };

    let has = |names: [&str; 2]| {
        let is_bias =
            |entry: &Entry| names.iter().any(|name| entry.name.ends_with(&format!("{name}.bias")));
        !padding.contains(&names[0]) && checkpoint.tensors().iter().any(is_bias)
    };
    let parts = Parts {
        input_biases: has(["q_proj", "attn_q"]),
        output_bias: has(["o_proj", "attn_output"]),
        mlp_biases: has(["up_proj", "ffn_up"]),
    };
    for (key, stated, found) in [
        ("attention_bias", config.attention_bias, parts.input_biases),
        ("mlp_bias", config.mlp_bias, parts.mlp_biases),
    ] {
        ensure!(
            stated != Some(!found) || !(found || padding.is_empty()),
            "the model's {key} is {}, which its tensors contradict",
            !found
        );
    }
    let model = Llama::new(&config, parts, device);
    let plan = loader.plan(checkpoint, &model)?;
    ensure!(
        plan.unused().is_empty(),
        "the model has tensors that burn-quant has no use for, such as {:?}",
        plan.unused()[0]
    );
    Ok((model, plan))
}

/// Without a policy, the weights are used as stored. Adapters are for a model that pairs halves.
pub fn load(
    files: &ModelFiles,
    policy: Option<Policy>,
    pairing: Pairing,
    device: &Device,
) -> Result<Llama> {
    let ((mut model, plan), checkpoint) =
        (plan(files, policy, pairing, device)?, files.checkpoint()?);
    let bar = progress::bar("loading", plan.total_bytes());
    plan.load_with(checkpoint, &mut model, |step| {
        progress::follow(&bar, step);
        true
    })?;
    let mut finite = FiniteCheck::default();
    model.visit(&mut finite);
    if let Some(name) = finite.first_bad {
        bail!("tensor {name} holds a NaN or an infinity");
    }

    model.pairing = pairing;
    model.frequencies = model.config.rope.frequencies(model.config.head_size() / 2);
    if checkpoint.tensor(ROPE_FACTORS).is_some() {
        let factors = checkpoint.read_floats(ROPE_FACTORS)?;
        ensure!(
            factors.shape()[..] == [model.frequencies.len()]
                && factors.iter::<f32>().all(|factor| factor > 0.0),
            "{ROPE_FACTORS} is not a positive number for each pair of a head"
        );
        model
            .frequencies
            .iter_mut()
            .zip(factors.iter::<f32>())
            .for_each(|(frequency, factor)| *frequency /= factor);
    }
    Ok(model)
}

/// Packed weights are checked as they are loaded, and float parameters are not.
#[derive(Default)]
struct FiniteCheck {
    path: Vec<String>,
    first_bad: Option<String>,
}

impl ModuleVisitor for FiniteCheck {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !param.val().sum().into_scalar::<f32>().is_finite() {
            self.first_bad.get_or_insert_with(|| self.path.join("."));
        }
    }
}
