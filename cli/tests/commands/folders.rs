//! What transformers reads from a folder beside the weights, and what of it llama.cpp can have.

use serde_json::json;

use crate::models::{HEAD, Model};
use crate::quantizing::folder;
use crate::run::{Scratch, assert_refused};

const TABLE: &str = "model.embed_tokens.weight";

fn tokens(scratch: &Scratch, prompt: &str) -> serde_json::Value {
    let printed = scratch.run(&format!("prompt --model model {prompt}")).unwrap();
    serde_json::from_str::<serde_json::Value>(&printed).unwrap()["tokens"].take()
}

#[test]
fn a_tied_model_may_store_only_its_head() {
    let (mut table, mut head) = (Model::for_folder(), Model::for_folder());
    table.tensors.retain(|name, _| name != HEAD);
    head.tensors.retain(|name, _| name != TABLE);
    head.tensors.insert(HEAD.to_owned(), table.tensors[TABLE].clone());
    let [table, head] =
        [table, head].map(|model| folder(&model, json!({ "tie_word_embeddings": true })));
    assert_eq!(head.logits("model", "abc"), table.logits("model", "abc"));
    for scratch in [&table, &head] {
        scratch.run("quantize model out.gguf --format q8_0").unwrap();
    }
    assert_eq!(head.read("out.gguf"), table.read("out.gguf"));
}

#[test]
fn a_token_may_stand_only_beside_the_tokenizer() {
    let next = Model::for_folder().vocabulary.len();
    for (file, content) in [
        (
            "tokenizer_config.json",
            json!({ "added_tokens_decoder": { next.to_string(): { "content": "<tool>" } } }),
        ),
        ("tokenizer_config.json", json!({ "additional_special_tokens": ["<tool>"] })),
        ("special_tokens_map.json", json!({ "additional_special_tokens": ["<tool>"] })),
        ("added_tokens.json", json!({ "<tool>": next })),
    ] {
        let scratch = Model::for_folder().folder(json!({}));
        scratch.put(&format!("model/{file}"), content.to_string());
        assert_eq!(tokens(&scratch, "<tool>"), json!([next]), "{content}");
    }
}

#[test]
fn a_pad_token_is_not_printed() {
    let scratch = Model::for_folder().saying("a b c </s>").folder(json!({}));
    scratch.put("model/tokenizer_config.json", r#"{ "pad_token": "b" }"#);
    assert_eq!(scratch.generate("model", "a").unwrap(), "c");
}

#[test]
fn a_repetition_penalty_applies_and_other_such_settings_are_refused() {
    let mut model = Model::for_folder().saying("a a");
    let id = |text| model.vocabulary.iter().position(|token| token == text).unwrap();
    let (width, b) = (model.tensors[HEAD].len() / model.vocabulary.len(), id("b"));
    model.tensors.get_mut(HEAD).unwrap()[b * width] = 0.9;
    let scratch = model.folder(json!({}));
    let first = |settings: serde_json::Value| {
        scratch.put("model/generation_config.json", settings.to_string());
        scratch.run("generate --model model --tokens 1 a").map(|text| text.trim().to_owned())
    };
    assert_eq!(first(json!({ "repetition_penalty": 1.05, "num_beams": 1 })).unwrap(), "a");
    assert_eq!(first(json!({ "repetition_penalty": 1.3 })).unwrap(), "b");
    assert_refused(first(json!({ "no_repeat_ngram_size": 2 })), &["no_repeat_ngram_size"]);
    assert_refused(first(json!({ "repetition_penalty": 0 })), &["repetition_penalty"]);
}

#[test]
fn suppressed_tokens_go_into_the_gguf_file() {
    let scratch = folder(&Model::for_folder().saying("a b"), json!({}));
    scratch.put("model/generation_config.json", r#"{ "suppress_tokens": [4] }"#);
    scratch.run("quantize model out.gguf --format q8_0").unwrap();
    assert!(!scratch.generate("out.gguf", "a").unwrap().starts_with('b'));
}

#[test]
fn what_llama_cpp_would_not_follow_gets_no_gguf_file() {
    let scratch = folder(&Model::for_folder(), json!({ "vocab_size": 10_000_000_000_000u64 }));
    assert_refused(scratch.run("quantize model out.gguf"), &["shape"]);
    let line = "quantize model out.gguf --calibrate --calibration-tokens 10000000000000";
    assert_refused(scratch.run(line), &["--calibration-tokens"]);

    let scratch = folder(&Model::for_folder(), json!({}));
    let mut tokenizer: serde_json::Value =
        serde_json::from_slice(&scratch.read("model/tokenizer.json")).unwrap();
    tokenizer["added_tokens"][0]["single_word"] = true.into();
    scratch.put("model/tokenizer.json", tokenizer.to_string());
    assert_refused(scratch.run("quantize model out.gguf"), &["single_word", "<s>"]);

    let mut biased = Model::for_folder();
    let width = biased.tensors[HEAD].len() / biased.vocabulary.len();
    biased.tensors.insert("model.layers.0.self_attn.o_proj.bias".to_owned(), vec![0.5; width]);
    let scratch = folder(&biased, json!({ "model_type": "qwen2" }));
    assert_refused(scratch.run("quantize model out.gguf"), &["llama.cpp", "attn_output.bias"]);
    assert!(!scratch.path("out.gguf").exists());
}

#[test]
fn the_draft_of_a_killed_run_is_cleared_and_that_of_a_living_one_is_not() {
    let scratch = folder(&Model::for_folder(), json!({}));
    scratch.put(".out.burn-quant/draft/stale.json", "{}");
    let living = std::fs::File::create(scratch.path(".out.burn-quant/lock")).unwrap();
    living.lock().unwrap();
    let line = "quantize model out --format int4:group=32";
    assert_refused(scratch.run(line), &["another run"]);
    assert!(scratch.path(".out.burn-quant/draft/stale.json").exists());
    living.unlock().unwrap();
    scratch.run(line).unwrap();
    assert!(!scratch.path(".out.burn-quant").exists() && !scratch.path("out/stale.json").exists());
}
