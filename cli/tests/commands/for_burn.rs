//! Folders that only burn-quant reads.

use serde_json::json;

use crate::models::Model;
use crate::quantizing::folder;
use crate::run::assert_refused;

#[test]
fn every_command_opens_the_folder_and_uses_it_as_stored() {
    let scratch = folder(&Model::for_folder().saying("a b c </s>"), json!({}));
    scratch
        .run("quantize model out --runtime burn --bits 7 --calibrate --calibration-tokens 256")
        .unwrap();
    assert_eq!(scratch.run("generate --model out a").unwrap().trim(), "bc");
    scratch.run("quantize model small --runtime burn").unwrap();
    assert!(scratch.run("inspect small").unwrap().contains("trellis4"));
    scratch.run("generate --model small --exact --tokens 6 --logits logits abc").unwrap();
    let stored: Vec<f32> = bytemuck::pod_collect_to_vec(&scratch.read("logits"));
    scratch.run("quantize small again.gguf --format none").unwrap();
    assert!(
        scratch.logits("again.gguf", "abc").iter().zip(stored).all(|(a, b)| (a - b).abs() < 1e-2)
    );
    for line in [
        "dequantize small plain.safetensors",
        "prompt --model small a",
        "quantize small other --runtime burn --format q8_0",
    ] {
        scratch.run(line).unwrap();
    }
}

#[test]
fn other_runtimes_get_no_trellis() {
    let scratch = folder(&Model::for_folder(), json!({}));
    assert_refused(
        scratch.run("quantize model out.gguf --format trellis3"),
        &["trellis3", "only Burn"],
    );
    assert_refused(
        scratch.run("quantize model out --format trellis3"),
        &["trellis3", "--runtime burn"],
    );
    assert_refused(scratch.run("quantize model out.gguf --runtime burn"), &["out.gguf", "folder"]);
    assert!(!scratch.path("out").exists() && !scratch.path("out.gguf").exists());
}
