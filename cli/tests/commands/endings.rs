//! A command that fails or is cut off loses no file.

use std::process::Stdio;

use serde_json::json;

use crate::models::Model;
use crate::run::{Scratch, assert_refused};

#[test]
fn no_command_writes_over_its_model() {
    let scratch = Model::for_gguf().gguf(&[]);
    let before = scratch.read("model.gguf");
    for line in [
        "quantize model.gguf ./model.gguf --format q4_0",
        "dequantize model.gguf model.gguf",
        "generate --model model.gguf --logits model.gguf a",
    ] {
        assert_refused(scratch.run(line), &["is the input"]);
    }
    assert_eq!(scratch.read("model.gguf"), before);
}

fn with_text(words: usize) -> Scratch {
    let scratch = Model::for_folder().folder(json!({}));
    scratch.put("text", "a b c d e b a d ".repeat(words / 8));
    scratch
}

#[test]
fn training_that_fails_keeps_the_old_adapter() {
    let scratch = with_text(400);
    let train = |more| scratch.run(&format!("finetune --model model --steps 1 {more} text"));
    train("--out out").unwrap();
    let before = scratch.read("out/adapter_model.safetensors");
    assert_refused(train("--out out --learning-rate 1e30"), &["--learning-rate"]);
    assert_refused(train("--out out --rank 1000000000000"), &["rank"]);
    assert_eq!(scratch.read("out/adapter_model.safetensors"), before);
    // There is no model now, so this is found first.
    std::fs::remove_dir_all(scratch.path("model")).unwrap();
    assert_refused(train("--out text/below"), &["cannot save adapters"]);
}

#[test]
fn perplexity_on_the_first_window_does_not_depend_on_the_rest() {
    let score = |words| with_text(words).run("perplexity --model model --chunks 1 text").unwrap();
    assert_eq!(score(520), score(1 << 20));
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let scratch = Model::for_gguf().saying("▁a b b").gguf(&[]);
    for line in ["inspect model.gguf", "generate --model model.gguf a"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = scratch.command(line).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]), "{line}");
    }
}
