//! Qwen3 and mixtures of experts. `.ci/peers` holds them against transformers and llama.cpp.

use serde_json::json;

use crate::models::{Model, WIDTH};
use crate::quantizing::folder;
use crate::run::{Scratch, assert_refused};

const PROMPT: &str = "abcbacca";

/// Its four experts are the dense model's MLP if they are `alike`.
fn mixture(kind: &str, alike: bool, changes: serde_json::Value) -> Scratch {
    let (mut model, mut rng) = (Model::for_folder(), fastrand::Rng::with_seed(2));
    let (parent, names) = match kind {
        "mixtral" => ("model.layers.0.block_sparse_moe", ["w1", "w3", "w2"]),
        _ => ("model.layers.0.mlp", ["gate_proj", "up_proj", "down_proj"]),
    };
    for (dense, name) in ["gate", "up", "down"].into_iter().zip(names) {
        let mut weight =
            model.tensors.remove(&format!("model.layers.0.mlp.{dense}_proj.weight")).unwrap();
        for expert in 0..4 {
            weight.rotate_left(usize::from(!alike));
            model
                .tensors
                .insert(format!("{parent}.experts.{expert}.{name}.weight"), weight.clone());
        }
    }
    model
        .tensors
        .insert(format!("{parent}.gate.weight"), (0..4 * WIDTH).map(|_| rng.f32() - 0.5).collect());
    let mut config =
        json!({ "model_type": kind, "num_local_experts": 4, "num_experts_per_tok": 2 });
    if kind == "qwen3_moe" {
        for norm in ["q_norm", "k_norm"] {
            model.tensors.insert(
                format!("model.layers.0.self_attn.{norm}.weight"),
                (0..WIDTH).map(|_| rng.f32()).collect(),
            );
        }
        let own = json!({ "num_attention_heads": 1, "moe_intermediate_size": WIDTH, "norm_topk_prob": true });
        config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    }
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    folder(&model, config)
}

fn are_close(a: &[f32], b: &[f32]) -> bool {
    a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4)
}

#[test]
fn experts_that_are_alike_compute_what_one_mlp_does() {
    let dense = folder(&Model::for_folder(), json!({ "rope_theta": 1e6 })).logits("model", PROMPT);
    assert!(are_close(&mixture("mixtral", true, json!({})).logits("model", PROMPT), &dense));
    assert!(!are_close(&mixture("mixtral", false, json!({})).logits("model", PROMPT), &dense));
}

#[test]
fn a_mixture_converts_to_gguf_and_calibrates() {
    for kind in ["mixtral", "qwen3_moe"] {
        let scratch = mixture(kind, false, json!({}));
        scratch.run("quantize model --format none out.gguf").unwrap();
        assert!(
            are_close(&scratch.logits("model", PROMPT), &scratch.logits("out.gguf", PROMPT)),
            "{kind}"
        );
        for options in ["--bits 7 --save-imatrix imatrix small.gguf", "packed"] {
            let report = scratch
                .run(&format!("quantize model --calibrate --calibration-tokens 256 {options}"));
            // A random router may never choose some expert, which a folder has as layers of its own.
            let report = report.unwrap();
            let (unseen, seen): (Vec<_>, Vec<_>) =
                report.lines().partition(|line| line.contains("no product of it was seen"));
            let is_expert = |line: &&str| line.contains("exp");
            assert!(unseen.iter().all(is_expert) && seen.iter().any(is_expert), "{kind}: {report}");
            scratch.generate(options.rsplit(' ').next().unwrap(), "a").unwrap();
        }
        scratch.run("quantize out.gguf small.gguf --format q4_0 --imatrix imatrix").unwrap();
    }
}

#[test]
fn a_router_stays_float_in_a_folder_for_burn() {
    for (kind, size) in [("mixtral", "--format trellis2"), ("qwen3_moe", "--bits 12")] {
        let scratch = mixture(kind, false, json!({}));
        scratch.run(&format!("quantize model out --runtime burn {size}")).unwrap();
        let listing = scratch.run("inspect out").unwrap();
        let is_float =
            |name| listing.lines().find(|line| line.contains(name)).unwrap().contains("F32");
        assert!(is_float(".gate.weight") && !is_float(".experts.0."), "{listing}");
        scratch.generate("out", "a").unwrap();
    }
}

#[test]
fn settings_that_do_not_fit_the_experts_are_refused() {
    for (changes, word) in [
        (json!({ "num_experts_per_tok": 5 }), "5 of 4"),
        (json!({ "num_local_experts": 3 }), "takes [3, 32]"),
        (json!({ "num_local_experts": 1u64 << 40 }), "experts"),
        (json!({ "mlp_only_layers": [0] }), "mlp.gate_proj"),
    ] {
        assert_refused(mixture("qwen3_moe", false, changes).generate("model", "a"), &[word]);
    }
    let unnormalized = mixture("qwen3_moe", false, json!({ "norm_topk_prob": false }));
    assert_refused(unnormalized.run("quantize model --format none out.gguf"), &["norm_topk_prob"]);
}
