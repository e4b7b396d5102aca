//! What shapes the model, from a Hugging Face `config.json` or a GGUF file's metadata.

use anyhow::{Context, Result, bail, ensure};
use burn_quant::checkpoint::{Metadata, Value};
use burn_quant_cli::files::{ModelFiles, read_json};
use serde::Deserialize;
use serde_json::json;

use super::mixture::Mixture;
use super::rope::Rope;

/// The architectures that llama.cpp tells apart. Mistral and Mixtral are Llama there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
    Llama,
    Qwen2,
    Qwen3,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    /// These three are held against the tensors, where they are stated.
    pub tie_word_embeddings: Option<bool>,
    pub attention_bias: Option<bool>,
    pub mlp_bias: Option<bool>,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(skip)]
    pub family: Family,
    #[serde(skip)]
    pub mixture: Option<Mixture>,
    #[serde(skip)]
    pub quant_method: Option<String>,
    #[serde(skip)]
    pub rope: Rope,
}

/// What keeps a model from being run.
pub struct Obstacle {
    pub why: String,
    /// Whether it is of a family that runs, and only has a setting that does not.
    pub is_of_the_family: bool,
}

impl Family {
    fn of(model_type: &str) -> Option<Self> {
        match model_type {
            "llama" | "mistral" | "mixtral" => Some(Self::Llama),
            "qwen2" => Some(Self::Qwen2),
            "qwen3" | "qwen3_moe" => Some(Self::Qwen3),
            _ => None,
        }
    }
}

impl Config {
    /// Why the files hold no model that can be run, as far as their config tells.
    pub fn obstacle(files: &ModelFiles) -> Result<Option<Obstacle>> {
        let mut is_of_the_family = false;
        if files.gguf().is_none() {
            let Some(path) = files.optional("config.json")? else {
                let why = "it is no folder with a config.json".to_owned();
                return Ok(Some(Obstacle { why, is_of_the_family }));
            };
            // A config that is damaged is an error, and not another kind of model.
            let json: serde_json::Value = read_json(&path)?;
            is_of_the_family = json["model_type"].as_str().and_then(Family::of).is_some();
        }
        Ok(Self::read(files)
            .err()
            .map(|why| Obstacle { why: format!("{why:#}"), is_of_the_family }))
    }

    pub fn read(files: &ModelFiles) -> Result<Self> {
        if let Some(metadata) = files.gguf() {
            let table = files
                .checkpoint()?
                .tensor("token_embd.weight")
                .context("the file has no token_embd.weight, so it is no language model")?;
            let json = as_config_json(metadata, table.shape.first());
            return json.and_then(Self::parse).context("cannot use the file's metadata");
        }
        let path = files.required("config.json")?;
        Self::parse(read_json(&path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(mut json: serde_json::Value) -> Result<Self> {
        let kind = &*json["model_type"].as_str().unwrap_or("llama").to_owned();
        let family =
            Family::of(kind).with_context(|| format!("{kind} is not a Llama-family model"))?;
        // These are transformers' defaults.
        let keys = json.as_object_mut().context("it is no JSON object")?;
        match kind {
            "qwen3" => drop(keys.entry("head_dim").or_insert(json!(128))),
            "mixtral" => drop(keys.entry("rope_theta").or_insert(json!(1e6))),
            _ => {}
        }
        let only = [("/hidden_act", json!(["silu", "swish"])), ("/is_causal", json!([true]))];
        for (key, known) in only {
            if let Some(found) = json.pointer(key).filter(|found| !found.is_null()) {
                let fits = known.as_array().is_some_and(|known| known.contains(found));
                ensure!(fits, "its {} is {found}, and burn-quant runs {known}", &key[1..]);
            }
        }
        let mut layer_types = json["layer_types"].as_array().into_iter().flatten();
        if let Some(other) =
            layer_types.find(|one| *one != "full_attention" && *one != "sliding_attention")
        {
            bail!("its layer_types has {other}, which burn-quant lacks");
        }

        let mut config = Self::deserialize(&json)?;
        config.rope = Rope::of(&json, config.max_position_embeddings)?;
        (config.family, config.mixture) = (family, Mixture::of(kind, &json)?);
        config.quant_method =
            json["quantization_config"]["quant_method"].as_str().map(str::to_owned);
        config.mlp_bias.take_if(|_| kind != "llama");
        config.attention_bias.take_if(|_| kind != "llama" && family != Family::Qwen3);
        // Within its window, sliding attention is plain causal attention.
        let slides = json["use_sliding_window"].as_bool().unwrap_or(family == Family::Llama);
        let window = json
            .get("sliding_window")
            .map_or((kind != "llama" && kind != "mixtral").then_some(4096), |window| {
                window.as_u64()
            });
        for limit in
            window.filter(|_| slides).into_iter().chain(json["attention_chunk_size"].as_u64())
        {
            config.max_position_embeddings = config.max_position_embeddings.min(limit as usize);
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
        let epsilon = config.rms_norm_eps;
        ensure!(
            epsilon > 0.0 && (epsilon as f32).is_finite(),
            "its rms_norm_eps is {epsilon}, which is no positive number"
        );
        Ok(config)
    }

    /// Refuses more tokens than the model's context holds.
    pub fn check_fits(&self, what: &str, tokens: usize) -> Result<()> {
        let context = self.max_position_embeddings;
        ensure!(
            tokens <= context,
            "{what} has {tokens} tokens, and the model's context holds {context}"
        );
        Ok(())
    }

    /// What GGUF calls it.
    pub fn architecture(&self) -> &'static str {
        match self.family {
            Family::Llama => "llama",
            Family::Qwen2 => "qwen2",
            Family::Qwen3 if self.mixture.is_some() => "qwen3moe",
            Family::Qwen3 => "qwen3",
        }
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }
}

/// Takes each key that llama.cpp reads for these architectures as it does, or refuses it.
fn as_config_json(metadata: &Metadata, vocabulary: Option<&usize>) -> Result<serde_json::Value> {
    let kind = metadata.get("general.architecture").and_then(Value::as_str).unwrap_or("unnamed");
    let own = |key: &str| metadata.get(&format!("{kind}.{key}"));
    let count = |key| {
        own(key)
            .map(|value| {
                value.as_usize().with_context(|| format!("its {kind}.{key} is not one count"))
            })
            .transpose()
    };
    let number = |key| {
        let finite = |value: &Value| value.as_f64().filter(|number| number.is_finite());
        own(key)
            .map(|value| {
                finite(value).with_context(|| format!("its {kind}.{key} is no finite number"))
            })
            .transpose()
    };

    let (width, heads) = (count("embedding_length")?, count("attention.head_count")?);
    let head_size = count("attention.key_length")?.or_else(|| width?.checked_div(heads?));
    let only = [
        ("attention.value_length", head_size),
        ("rope.dimension_count", head_size),
        ("embedding_length_out", width),
        ("rope.scaling.attn_factor", Some(1)),
        ("expert_shared_count", Some(0)),
        ("expert_weights_scale", Some(1)),
        ("nextn_predict_layers", Some(0)),
    ];
    for (key, known) in only {
        if let Some((found, known)) = number(key)?.zip(known) {
            ensure!(
                found == known as f64,
                "its {kind}.{key} is {found}, and burn-quant runs {known}"
            );
        }
    }
    ensure!(
        own("attention.causal") != Some(&Value::Bool(false)),
        "its {kind}.attention.causal is false"
    );

    let factor = number("rope.scaling.factor")?
        .or(number("rope.scale_linear")?)
        .filter(|&factor| factor != 0.0);
    let scaling = match own("rope.scaling.type").map_or(Some("linear"), Value::as_str) {
        Some("none") => json!(null),
        scaling => {
            json!({ "rope_type": scaling.unwrap_or("unnamed"), "factor": factor.unwrap_or(1.0) })
        }
    };
    let experts = count("expert_count")?.filter(|&experts| experts > 0);
    let model_type = match (kind, experts) {
        ("llama", Some(_)) => "mixtral",
        ("qwen3moe", _) => "qwen3_moe",
        (_, Some(experts)) => {
            bail!("its {kind}.expert_count is {experts}, and burn-quant runs 0")
        }
        (_, None) => kind,
    };
    let (inner, choices) = (count("feed_forward_length")?, count("expert_used_count")?);
    ensure!(
        experts.is_none() || choices.is_some(),
        "it has a {kind}.expert_count, and no {kind}.expert_used_count"
    );
    let mut json = json!({
        "model_type": model_type,
        "num_experts": experts,
        "num_experts_per_tok": choices,
        "moe_intermediate_size": count("expert_feed_forward_length")?.or_else(|| inner?.checked_div(choices?)),
        "norm_topk_prob": true,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": count("block_count")?,
        "num_attention_heads": heads,
        "num_key_value_heads": count("attention.head_count_kv")?,
        "head_dim": head_size,
        "max_position_embeddings": count("context_length")?,
        "rms_norm_eps": number("attention.layer_norm_rms_epsilon")?,
        "rope_theta": number("rope.freq_base")?.unwrap_or(10_000.0),
        "rope_scaling": scaling,
        "use_sliding_window": false,
    });
    // An absent field is refused by its name, and a null one is not.
    json.as_object_mut().expect("it is an object").retain(|_, value| !value.is_null());
    Ok(json)
}
