//! `quantize --distill`.

use serde_json::json;

use crate::models::{Model, WIDTH};
use crate::quantizing::folder;
use crate::run::{Scratch, assert_refused};

const TOKENS: &str = "--calibration-tokens 256";

fn figure(output: &str, key: &str) -> f64 {
    output.split_whitespace().find_map(|pair| pair.strip_prefix(key)).unwrap().parse().unwrap()
}

/// Gives the share of the loss that is left.
fn distil(scratch: &Scratch, ending: &str, options: &str) -> f64 {
    scratch.run(&format!("quantize model plain{ending} {options} --calibrate {TOKENS}")).unwrap();
    let output =
        scratch.run(&format!("quantize model tuned{ending} {options} --distill {TOKENS}")).unwrap();
    let [before, after] = ["loss_before=", "loss_after="].map(|key| figure(&output, key));
    assert!(after <= before, "{output}");
    let both = ["plain", "tuned"].map(|name| format!("{name}{ending}"));
    let [plain, tuned] =
        both.each_ref().map(|name| scratch.run(&format!("inspect {name}")).unwrap());
    assert_eq!(plain, tuned);
    let [plain, tuned] = both.map(|name| scratch.logits(&name, "abc"));
    assert!(after == before || plain != tuned, "{options}");
    after / before
}

const OUTPUTS: [(&str, &str); 2] =
    [(".gguf", "--format q4_0"), ("", "--runtime burn --format trellis2")];

#[test]
fn a_distilled_model_has_the_calibrated_ones_tensors_and_is_no_worse() {
    let scratch = folder(&Model::for_folder(), json!({}));
    for (ending, options) in OUTPUTS {
        distil(&scratch, ending, options);
    }
}

#[test]
fn a_mixture_with_stacked_experts_is_distilled() {
    let mut model = Model::for_folder();
    let mut rng = fastrand::Rng::with_seed(2);
    let mut random = |rows| Vec::from_iter((0..rows * WIDTH).map(|_| rng.f32() - 0.5));
    for layer in ["gate", "up", "down"] {
        model.tensors.remove(&format!("model.layers.0.mlp.{layer}_proj.weight"));
        model.tensors.insert(format!("model.layers.0.mlp.experts.{layer}_proj"), random(2 * WIDTH));
    }
    model.tensors.insert("model.layers.0.mlp.gate.weight".to_owned(), random(2));
    let config =
        json!({ "model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 2 });
    let scratch = folder(&model, config);
    for (ending, options) in OUTPUTS {
        assert!(distil(&scratch, ending, options) < 1.0, "{options}");
    }
}

#[test]
fn what_cannot_be_distilled_is_refused_and_leaves_nothing() {
    let scratch = folder(&Model::for_folder(), json!({}));
    assert_refused(scratch.run("quantize model out --distill"), &["--distill", "--runtime burn"]);
    assert_refused(
        scratch
            .run("quantize model out.gguf --distill --calibration-tokens 256 --distill-tokens 8"),
        &["two samples"],
    );
    assert_eq!(
        std::fs::read_dir(scratch.path(""))
            .unwrap()
            .filter(|entry| entry.as_ref().unwrap().file_name() != "home")
            .count(),
        1
    );
}
