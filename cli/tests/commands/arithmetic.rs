//! Every key that changes a model's arithmetic is followed or refused.

use burn_quant::checkpoint::Value;
use serde_json::json;

use crate::models::{HEAD, Model, WIDTH, text};
use crate::run::assert_refused;

const PROMPT: &str = "a b b a b a a b";

#[test]
fn a_head_in_the_file_is_used_and_one_that_is_missing_is_refused() {
    let mut model = Model::for_folder().saying("a b c </s>");
    assert_eq!(
        model.folder(json!({ "tie_word_embeddings": true })).generate("model", "a").unwrap(),
        "b c"
    );
    model.tensors.remove(HEAD);
    assert_eq!(
        model.folder(json!({ "tie_word_embeddings": true })).generate("model", "a").unwrap(),
        "a a a a a a"
    );
    assert_refused(
        model.folder(json!({ "tie_word_embeddings": false })).generate("model", "a"),
        &[HEAD, "tie_word_embeddings"],
    );
}

#[test]
fn rope_scaling_outranks_rope_parameters() {
    let logits = |config| Model::for_folder().folder(config).logits("model", PROMPT);
    let linear = |factor| json!({ "rope_type": "linear", "factor": factor });
    let both = logits(json!({ "rope_scaling": linear(4), "rope_parameters": linear(2) }));
    assert_eq!(both, logits(json!({ "rope_scaling": null, "rope_parameters": linear(4) })));
    assert_ne!(both, logits(json!({ "rope_parameters": linear(2) })));
}

#[test]
fn the_older_key_for_linear_rope_scaling_counts() {
    let logits = |keys: &[_]| Model::for_gguf().gguf(keys).logits("model.gguf", PROMPT);
    let older = logits(&[("llama.rope.scale_linear", Value::F32(4.0))]);
    assert_eq!(
        older,
        logits(&[
            ("llama.rope.scaling.type", text("linear")),
            ("llama.rope.scaling.factor", Value::F32(4.0))
        ])
    );
    assert_ne!(older, logits(&[]));
}

#[test]
fn a_setting_that_is_not_followed_is_refused_by_name() {
    for (key, value, word) in [
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("rope_scaling", json!({ "rope_type": "yarn", "factor": 2 }), "yarn"),
        ("rope_theta", json!(0), "rope_theta"),
        ("rms_norm_eps", json!(-1), "rms_norm_eps"),
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("attention_bias", json!(true), "attention_bias"),
        ("quantization_config", json!({ "quant_method": "gptq" }), "gptq"),
    ] {
        assert_refused(
            Model::for_folder().folder(json!({ key: value })).generate("model", "a"),
            &[word],
        );
    }
    for (key, value) in [
        ("llama.rope.dimension_count", Value::U32(8)),
        ("llama.rope.scaling.attn_factor", Value::F32(1.5)),
        ("llama.expert_count", Value::U32(4)),
        ("llama.attention.causal", Value::Bool(false)),
    ] {
        assert_refused(Model::for_gguf().gguf(&[(key, value)]).generate("model.gguf", "a"), &[key]);
    }
    let harmless = json!({ "partial_rotary_factor": 1.0, "pretraining_tp": 2, "attention_dropout": 0.1, "new": 1 });
    let logits = |config| Model::for_folder().folder(config).logits("model", PROMPT);
    assert_eq!(logits(harmless), logits(json!({})));
}

#[test]
fn what_would_make_the_logits_nan_is_an_error() {
    let with_weight = |name: &str, value| {
        let mut model = Model::for_folder().saying("a b </s>");
        model.tensors.get_mut(name).unwrap()[..WIDTH].fill(value);
        model.folder(json!({})).generate("model", "a")
    };
    assert_refused(
        with_weight("model.layers.0.self_attn.v_proj.weight", 2e4),
        &["keys or values", "f16"],
    );
    assert_refused(with_weight(HEAD, 1e38 / 32.0 * 30.0), &["infinity"]);
}
