//! Reads a sentence-transformers model, and refuses one that [`Bert`] does not compute.

use anyhow::{Result, anyhow, ensure};
use burn::tensor::Device;
use burn_quant::Policy;
use burn_quant::checkpoint::Loader;
use burn_quant_cli::files::{ModelFiles, read_json};
use serde_json::{Value, json};
use tokenizers::{Tokenizer, TruncationParams};

use crate::model::{Bert, Sizes};

/// From the names of transformers to those of Burn's blocks.
const RENAMES: [(&str, &str); 12] = [
    (r"^bert\.", ""),
    (r"^embeddings\.word_embeddings", "words"),
    (r"^embeddings\.position_embeddings", "positions"),
    (r"^embeddings\.token_type_embeddings", "segments"),
    (r"^embeddings\.LayerNorm", "norm"),
    (r"^encoder\.layer\.", "encoder.layers."),
    (r"attention\.self", "mha"),
    (r"attention\.output\.dense", "mha.output"),
    (r"attention\.output\.LayerNorm", "norm_1"),
    (r"intermediate\.dense", "pwff.linear_inner"),
    (r"output\.dense", "pwff.linear_outer"),
    (r"output\.LayerNorm", "norm_2"),
];

pub fn sizes(files: &ModelFiles) -> Result<Sizes> {
    let path = files.required("config.json")?;
    let config: Value = read_json(&path)?;
    let only = [
        ("model_type", json!("bert")),
        ("hidden_act", json!("gelu")),
        ("position_embedding_type", json!("absolute")),
        ("is_decoder", json!(false)),
    ];
    for (key, known) in only {
        let found = config.get(key).unwrap_or(&known);
        ensure!(*found == known, "config.json has {key}: {found}, and this example runs {known}");
    }
    for step in files.optional_json("modules.json")?.as_array().into_iter().flatten() {
        let kind = step["type"].as_str().and_then(|kind| kind.rsplit('.').next());
        let known = matches!(kind, Some("Transformer" | "Pooling" | "Normalize"));
        ensure!(known, "modules.json has the step {}, which this example lacks", step["type"]);
    }
    for (key, value) in
        files.optional_json("1_Pooling/config.json")?.as_object().into_iter().flatten()
    {
        let known = match key.as_str() {
            "pooling_mode" => value == "mean",
            "pooling_mode_mean_tokens" => value == true,
            other => !other.starts_with("pooling_mode") || value == false,
        };
        ensure!(
            known,
            "the model has {key}: {value}, and this example takes the mean of the tokens"
        );
    }
    let sizes: Sizes = read_json(&path)?;
    let Sizes { hidden_size: width, num_attention_heads: heads, layer_norm_eps: epsilon, .. } =
        sizes;
    ensure!(
        width > 0 && width.is_multiple_of(heads),
        "config.json has {heads} heads, which do not divide a hidden_size of {width}"
    );
    ensure!(epsilon > 0.0, "config.json has a layer_norm_eps of {epsilon}, which is not positive");
    Ok(sizes)
}

/// Each weight is packed as it is read.
pub fn model(
    files: &ModelFiles,
    sizes: &Sizes,
    policy: Option<Policy>,
    device: &Device,
) -> Result<Bert> {
    let loader =
        RENAMES.into_iter().fold(Loader::new(), |loader, (from, to)| loader.rename(from, to));
    files.load(loader, policy, Bert::new(sizes, device))
}

/// It cuts a text where sentence-transformers would, and pads none.
pub fn tokenizer(files: &ModelFiles, sizes: &Sizes) -> Result<Tokenizer> {
    let trained = files.optional_json("sentence_bert_config.json")?["max_seq_length"].as_u64();
    let max_length =
        sizes.max_position_embeddings.min(trained.map_or(usize::MAX, |len| len as usize));
    let failed = |cause| anyhow!("cannot read tokenizer.json: {cause}");
    let mut tokenizer = Tokenizer::from_file(files.required("tokenizer.json")?).map_err(failed)?;
    let truncation = TruncationParams { max_length, ..Default::default() };
    tokenizer.with_padding(None).with_truncation(Some(truncation)).map_err(failed)?;
    Ok(tokenizer)
}
