//! `quantize` on what is no model that the program can run, and the program's own help.

use burn_quant::checkpoint::Checkpoint;
use serde_json::json;

use crate::models::{HEAD, Model};
use crate::run::{Scratch, assert_refused};

fn of_another_family() -> Scratch {
    Model::for_folder().folder(json!({ "model_type": "bert" }))
}

#[test]
fn its_tensors_keep_their_names_in_a_gguf_file_and_a_warning_says_why() {
    let scratch = of_another_family();
    for (model, why) in [("model", "bert"), ("model/model.safetensors", "config.json")] {
        let done =
            scratch.command(&format!("quantize {model} out.gguf --format q8_0")).output().unwrap();
        let notes = String::from_utf8(done.stderr).unwrap();
        assert!(
            done.status.success() && notes.contains("llama.cpp cannot") && notes.contains(why),
            "{notes}"
        );
        let written = Checkpoint::open(scratch.path("out.gguf")).unwrap();
        assert_eq!(written.tensor(HEAD).unwrap().stored.to_string(), "Q8_0");
    }
}

#[test]
fn a_llama_with_a_setting_that_cannot_be_converted_gets_no_gguf_file() {
    let scratch =
        Model::for_folder().folder(json!({ "model_type": "llama", "hidden_act": "gelu" }));
    assert_refused(scratch.run("quantize model out.gguf"), &["llama.cpp", "hidden_act"]);
    assert!(!scratch.path("out.gguf").exists());
}

#[test]
fn it_becomes_safetensors_or_a_folder_with_the_figures_last() {
    let scratch = of_another_family();
    scratch.put("model/1_Pooling/config.json", "{}");
    for (line, out, format) in [
        ("model out.safetensors --format nf4", "out.safetensors", "NF4"),
        ("model packed", "packed", "INT4"),
        ("model/model.safetensors bare", "bare", "INT4"),
    ] {
        let printed = scratch.run(&format!("quantize {line}")).unwrap();
        let figures = printed.lines().last().unwrap().split(' ');
        let keys = Vec::from_iter(figures.map(|pair| pair.split_once('=').unwrap().0));
        assert_eq!(keys, ["tensors", "weights", "bytes", "bits", "seconds", "peak_mib"]);
        assert!(scratch.run(&format!("inspect {out}")).unwrap().contains(format), "{line}");
    }
    assert_eq!(scratch.read("packed/1_Pooling/config.json"), b"{}");
}

#[test]
fn it_cannot_be_calibrated_and_a_damaged_config_is_no_other_family() {
    let scratch = of_another_family();
    assert_refused(
        scratch.run("quantize model out.gguf --bits 6 --calibrate"),
        &["cannot run", "bert"],
    );
    scratch.put("model/config.json", "{\"model_type\": ");
    assert_refused(scratch.run("quantize model out.gguf --bits 6"), &["config.json"]);
    assert_refused(scratch.run("inspect absent.safetensors"), &["absent.safetensors"]);
    assert!(!scratch.path("out.gguf").exists());
}

#[test]
fn the_help_says_what_every_argument_is_for() {
    let (scratch, commands) =
        (Scratch::new(), "inspect quantize dequantize generate prompt perplexity bench finetune");
    for command in commands.split(' ') {
        assert!(scratch.run("--help").unwrap().contains(command));
        let help = scratch.run(&format!("{command} -h")).unwrap();
        let lines = Vec::from_iter(help.lines().map(str::trim));
        for (index, line) in
            lines.iter().enumerate().filter(|(_, line)| line.starts_with(['-', '<']))
        {
            let text =
                line.split_once("  ").map_or_else(|| lines[index + 1], |(_, text)| text.trim());
            assert!(text.starts_with(char::is_alphabetic), "{command}: {line}");
        }
    }
}
