//! Writes a Hugging Face model as llama.cpp's converter would, with its weights as they are.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::Device;
use burn_quant::Format;
use burn_quant::checkpoint::{
    Checkpoint, Entry, Metadata, Output, Plan, Stored, Transform, Value, Writer,
};
use burn_quant::transformer::Pairing;
use burn_quant_cli::files::ModelFiles;
use burn_quant_cli::progress;
use indexmap::IndexMap;

use super::vocabulary;
use crate::llama::config::{Config, Family};
use crate::llama::load;
use crate::llama::names::{self, ROPE_FACTORS};

/// A tensor of the GGUF file, and the tensors that it is made of: one, or one for each expert.
type Made<'a> = (Entry, Vec<(&'a Entry, &'a Output)>);

pub fn to_gguf(files: &ModelFiles, name: &str, path: &Path) -> Result<()> {
    let (config, checkpoint) = (Config::read(files)?, files.checkpoint()?);
    // The plan refuses tensors that do not fit the config, and knows where the others belong.
    let (_, plan) = load::plan(files, None, Pairing::Halves, &Device::flex())?;
    let tensors = tensors(&plan)?;
    check_loadable(&config, &tensors)?;
    let mut metadata = vocabulary::metadata(files, &config)?;
    metadata.extend(architecture(&config, name)?);
    metadata.extend(sampling(files)?);
    let divisors = config.rope.divisors(config.head_size() / 2);
    ensure!(
        divisors.is_none() || config.family == Family::Llama,
        "llama.cpp has no llama3 RoPE scaling for {}",
        config.architecture()
    );
    let extra = divisors.iter().map(|all| Entry::new(ROPE_FACTORS, vec![all.len()], Format::F32));

    let entries = tensors.iter().map(|(entry, _)| entry.clone()).chain(extra).collect();
    let mut writer = Writer::gguf(path, &metadata, entries)?;
    let bar = progress::bar("converting", tensors.len() as u64);
    for made in bar.wrap_iter(tensors.iter()) {
        writer.write(&with_neighbours_paired(&config, &made.0, bytes(checkpoint, made)?))?;
    }
    if let Some(divisors) = divisors {
        writer.write(bytemuck::cast_slice(&divisors))?;
    }
    Ok(writer.finish()?)
}

/// llama.cpp lays out Qwen's tensors in fewer ways than transformers does.
fn check_loadable(config: &Config, tensors: &[Made<'_>]) -> Result<()> {
    let kind = config.architecture();
    ensure!(
        config.family != Family::Qwen2
            || config.head_size() * config.num_attention_heads == config.hidden_size,
        "llama.cpp runs {kind} only if its head_dim is the hidden size over the heads"
    );
    let has_a_place = |name: &str| match config.family {
        Family::Llama => true,
        Family::Qwen2 => {
            [".attn_q.", ".attn_k.", ".attn_v."].iter().any(|layer| name.contains(layer))
        }
        Family::Qwen3 => false,
    };
    let mut biases =
        tensors.iter().map(|(entry, _)| &entry.name).filter(|name| name.ends_with(".bias"));
    match biases.find(|name| !has_a_place(name)) {
        Some(name) => bail!(
            "llama.cpp runs {kind} without attention_bias or mlp_bias, and the model has {name}"
        ),
        None => Ok(()),
    }
}

/// The settings of `generation_config.json` that llama.cpp takes as its defaults.
fn sampling(files: &ModelFiles) -> Result<Metadata> {
    let (settings, mut all) = (files.optional_json("generation_config.json")?, Metadata::new());
    let counts = ["top_k", "penalty_last_n", "mirostat"];
    let numbers =
        "top_p min_p xtc_probability xtc_threshold mirostat_tau mirostat_eta penalty_repeat";
    let same =
        counts.into_iter().chain(numbers.split(' ')).chain(["sequence"]).map(|key| (key, key));
    for (key, own) in
        [("temperature", "temp"), ("repetition_penalty", "penalty_repeat")].into_iter().chain(same)
    {
        let value = match &settings[key] {
            serde_json::Value::Null => continue,
            value if key == "sequence" => value.as_str().map(|text| Value::String(text.to_owned())),
            value if counts.contains(&key) => value.as_f64().map(|count| Value::I32(count as i32)),
            value => value.as_f64().map(|number| Value::F32(number as f32)),
        };
        let value = value.with_context(|| format!("cannot use the model's {key}"))?;
        all.insert(format!("general.sampling.{own}"), value);
    }
    Ok(all)
}

fn architecture(config: &Config, name: &str) -> Result<Metadata> {
    let kind = config.architecture();
    let mut counts = vec![
        ("vocab_size", config.vocab_size),
        ("context_length", config.max_position_embeddings),
        ("embedding_length", config.hidden_size),
        ("feed_forward_length", config.intermediate_size),
        ("block_count", config.num_hidden_layers),
        ("attention.head_count", config.num_attention_heads),
        ("attention.head_count_kv", config.kv_heads()),
        ("attention.key_length", config.head_size()),
        ("attention.value_length", config.head_size()),
        ("rope.dimension_count", config.head_size()),
    ];
    if let Some(mixture) = &config.mixture {
        ensure!(
            mixture.normalizes && (0..config.num_hidden_layers).all(|block| mixture.is_in(block)),
            "llama.cpp runs a mixture only with norm_topk_prob, and with experts in every block"
        );
        counts.extend([("expert_count", mixture.experts), ("expert_used_count", mixture.choices)]);
        counts.extend(
            (config.family == Family::Qwen3)
                .then_some(("expert_feed_forward_length", mixture.inner)),
        );
    }
    let mut own = config.rope.metadata();
    own.push(("attention.layer_norm_rms_epsilon", Value::F32(config.rms_norm_eps as f32)));
    for (key, count) in counts {
        let count =
            count.try_into().with_context(|| format!("GGUF cannot hold a {key} of {count}"))?;
        own.push((key, Value::U32(count)));
    }
    let general = [("architecture", kind), ("type", "model"), ("name", name)]
        .map(|(key, text)| (format!("general.{key}"), Value::String(text.to_owned())));
    Ok(own
        .into_iter()
        .map(|(key, value)| (format!("{kind}.{key}"), value))
        .chain(general)
        .collect())
}

fn tensors(plan: &Plan) -> Result<Vec<Made<'_>>> {
    let mut all: IndexMap<String, BTreeMap<Option<usize>, _>> = IndexMap::new();
    for source in plan.sources() {
        for output in &source.outputs {
            let (layer, part) = output.name.rsplit_once('.').context("a parameter is a layer's")?;
            let layer =
                names::to_gguf(layer).with_context(|| format!("GGUF has no name for {layer}"))?;
            let (layer, expert) = match layer.split_once("_exps.") {
                Some((stack, expert)) => (format!("{stack}_exps"), Some(expert.parse()?)),
                None => (layer, None),
            };
            let name = format!("{layer}.{}", part.replace("gamma", "weight"));
            all.entry(name).or_default().insert(expert, (&source.entry, output));
        }
    }
    let made = |(name, parts): (String, BTreeMap<Option<usize>, (&Entry, &Output)>)| {
        let (expert, (source, output)) = parts.first_key_value().expect("a name has a part");
        let shape = [&expert.map_or(vec![], |_| vec![parts.len()])[..], &output.shape].concat();
        // llama.cpp needs vectors and routers in f32, and has no other tool's formats.
        let is_half = matches!(source.stored, Stored::Format(Format::F16 | Format::BF16))
            && parts.values().all(|(other, _)| other.stored == source.stored);
        let keeps_type = is_half && shape.len() > 1 && !name.contains("ffn_gate_inp");
        Entry::new(name, shape, if keeps_type { source.stored.clone() } else { Format::F32.into() })
    };
    let both = |(name, parts): (String, BTreeMap<_, _>)| {
        (made((name, parts.clone())), parts.into_values().collect())
    };
    Ok(all.into_iter().map(both).collect())
}

fn bytes(checkpoint: &Checkpoint, (entry, parts): &Made<'_>) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    // A stack of experts is read once for all of them.
    for parts in parts.chunk_by(|a, b| a.0.name == b.0.name) {
        let (source, output) = parts[0];
        let bytes = match source.stored == entry.stored {
            true => checkpoint.read_bytes(&source.name)?,
            false => checkpoint.read_floats(&source.name)?.as_bytes().to_vec(),
        };
        // Each expert of a fused stack has its gate first.
        let is_fused = output.transforms.iter().any(|one| matches!(one, Transform::Split { .. }));
        if is_fused {
            let halves = bytes.chunks(bytes.len() / (2 * parts.len()));
            all.extend(
                halves.skip(usize::from(entry.name.contains("ffn_up"))).step_by(2).flatten(),
            );
        } else {
            all.extend(&bytes);
        }
    }
    Ok(all)
}

/// transformers turns a head's first half with its second, and llama.cpp's Llama turns neighbours.
fn with_neighbours_paired(config: &Config, entry: &Entry, bytes: Vec<u8>) -> Vec<u8> {
    if config.family != Family::Llama
        || ![".attn_q.", ".attn_k."].iter().any(|part| entry.name.contains(part))
    {
        return bytes;
    }
    let (size, rows) =
        (config.head_size(), Vec::from_iter(bytes.chunks(bytes.len() / entry.shape[0])));
    let paired = rows
        .chunks(size)
        .flat_map(|head| (0..size).map(move |at| head[at % 2 * (size / 2) + at / 2]));
    paired.flatten().copied().collect()
}
