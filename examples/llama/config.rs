//! What shapes the model, from a Hugging Face `config.json` or a GGUF file's metadata.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use burn_quant::checkpoint::{Metadata, Value};
use serde::Deserialize;
use serde_json::json;

use crate::files::{ModelFiles, read_json};

#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    eos_token_id: Option<TokenIds>,
}

#[derive(Clone, Debug, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

impl Config {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        if let Some(metadata) = files.gguf() {
            let table = files
                .checkpoint()?
                .tensor("token_embd.weight")
                .context("the file has no token_embd.weight, so it is no language model")?;
            return Self::parse(as_config_json(metadata, table.shape.first()))
                .context("cannot use the file's metadata");
        }
        let path = files.required("config.json")?;
        Self::parse(read_json(&path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(json: serde_json::Value) -> Result<Self> {
        let kind = json["model_type"].as_str().unwrap_or("llama");
        ensure!(
            ["llama", "mistral", "qwen2"].contains(&kind),
            "{kind} is not a Llama-family model"
        );
        let activation = json["hidden_act"].as_str().unwrap_or("silu");
        ensure!(activation == "silu", "the activation is {activation}, not silu");
        let window =
            json["sliding_window"].as_u64().filter(|_| json["use_sliding_window"] != false);

        let mut config: Self = serde_json::from_value(json)?;
        // Within its window, sliding attention is plain causal attention.
        if let Some(window) = window {
            config.max_position_embeddings = config.max_position_embeddings.min(window as usize);
        }
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "{heads} heads do not group into {kv_heads}"
        );
        let head_size = config.head_size();
        ensure!(
            head_size > 0 && head_size.is_multiple_of(2),
            "a head of {head_size} values cannot be rotated in pairs"
        );
        ensure!(
            config.vocab_size > 0 && config.hidden_size > 0,
            "the vocabulary or the hidden size is zero"
        );
        Ok(config)
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn ends_text(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Some(TokenIds::One(id)) => *id == token,
            Some(TokenIds::Many(ids)) => ids.contains(&token),
            None => false,
        }
    }

    /// The angle by which each pair of a head turns from one position to the next.
    pub fn rotary_frequencies(&self) -> Result<Vec<f32>> {
        let rope = self.rope_parameters.as_ref().or(self.rope_scaling.as_ref());
        let theta = rope.and_then(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(10_000.0);
        let pairs = self.head_size() / 2;
        let plain = (0..pairs).map(|pair| theta.powf(-(pair as f32) / pairs as f32));
        plain.map(|frequency| rope.map_or(Ok(frequency), |rope| rope.scale(frequency))).collect()
    }
}

fn as_config_json(metadata: &Metadata, vocabulary: Option<&usize>) -> serde_json::Value {
    let kind = metadata.get("general.architecture").and_then(Value::as_str).unwrap_or("unnamed");
    let own = |key: &str| metadata.get(&format!("{kind}.{key}"));
    let (count, number) =
        (|key| own(key).and_then(Value::as_usize), |key| own(key).and_then(Value::as_f64));
    let ends = ["eos", "eot", "eom"].map(|end| {
        metadata.get(&format!("tokenizer.ggml.{end}_token_id")).and_then(Value::as_usize)
    });
    let scaling = own("rope.scaling.type").and_then(Value::as_str).filter(|&kind| kind != "none");
    let mut json = json!({
        "model_type": kind,
        "vocab_size": vocabulary,
        "hidden_size": count("embedding_length"),
        "intermediate_size": count("feed_forward_length"),
        "num_hidden_layers": count("block_count"),
        "num_attention_heads": count("attention.head_count"),
        "num_key_value_heads": count("attention.head_count_kv"),
        "head_dim": count("attention.key_length"),
        "max_position_embeddings": count("context_length"),
        "rms_norm_eps": number("attention.layer_norm_rms_epsilon"),
        "rope_theta": number("rope.freq_base"),
        "rope_scaling": { "rope_type": scaling, "factor": number("rope.scaling.factor") },
        "eos_token_id": Vec::from_iter(ends.into_iter().flatten()),
    });
    // An absent field is refused by its name, and a null one is not.
    json.as_object_mut().expect("it is an object").retain(|_, value| !value.is_null());
    json
}

impl Rope {
    fn scale(&self, frequency: f32) -> Result<f32> {
        let given =
            |value: Option<f32>| value.context("the model lacks a setting of its RoPE scaling");
        Ok(
            match self.rope_type.as_ref().or(self.r#type.as_ref()).map_or("default", String::as_str)
            {
                "default" => frequency,
                "linear" => frequency / given(self.factor)?,
                "llama3" => {
                    let (low, high) = (given(self.low_freq_factor)?, given(self.high_freq_factor)?);
                    let turns = given(self.original_max_position_embeddings)? * frequency / TAU;
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    frequency * (kept + (1.0 - kept) / given(self.factor)?)
                }
                other => {
                    bail!("the model asks for {other} RoPE scaling, which this example lacks")
                }
            },
        )
    }
}
