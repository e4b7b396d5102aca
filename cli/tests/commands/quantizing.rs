use burn_quant::checkpoint::{Checkpoint, Value};
use serde_json::json;

use crate::models::{HEAD, Model};
use crate::run::{Scratch, assert_refused};

/// A folder whose tokenizer GGUF can hold.
pub fn folder(model: &Model, changes: serde_json::Value) -> Scratch {
    let scratch = model.folder(changes);
    let mut tokenizer: serde_json::Value =
        serde_json::from_slice(&scratch.read("model/tokenizer.json")).unwrap();
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true });
    (tokenizer["pre_tokenizer"], tokenizer["decoder"]) = (bytes.clone(), bytes);
    let vocab = json!({ "<s>": 0, "</s>": 1, "<|im_end|>": 2, "a": 3, "b": 4, "c": 5, "ab": 6 });
    tokenizer["model"] = json!({ "type": "BPE", "vocab": vocab, "merges": [["a", "b"]] });
    scratch.put("model/tokenizer.json", tokenizer.to_string());
    scratch
}

fn names(scratch: &Scratch) -> Vec<String> {
    let all = scratch.path("").read_dir().unwrap();
    let mut names =
        Vec::from_iter(all.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

const QUANTIZE: &str = "quantize model";
const CALIBRATE: &str = "--format q4_0 --calibrate --calibration-tokens 256";

#[test]
fn a_converted_folder_computes_what_the_folder_does() {
    let llama3 = json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 16 });
    let cases = [
        json!({}),
        json!({ "model_type": "mistral", "rope_scaling": { "type": "linear", "factor": 3 } }),
        json!({ "model_type": "qwen2", "rope_theta": 50 }),
        json!({ "rope_scaling": llama3 }),
        json!({ "tie_word_embeddings": true }),
    ];
    for changes in cases {
        let mut model = Model::for_folder();
        model.tensors.retain(|name, _| name != HEAD || changes["tie_word_embeddings"] != true);
        let scratch = folder(&model, changes.clone());
        scratch.put("model/chat_template.jinja", "<s>{{ messages[0].content }}c");
        scratch.run(&format!("{QUANTIZE} --format none out.gguf")).unwrap();
        assert_eq!(names(&scratch), ["model", "out.gguf"]);
        let [folder, file] = ["model", "out.gguf"].map(|model| scratch.logits(model, "abcbacca"));
        assert!(folder.iter().zip(&file).take(8).all(|(a, b)| (a - b).abs() < 1e-4), "{changes}");
    }
}

#[test]
fn an_end_that_only_the_generation_config_names_goes_into_the_file() {
    let scratch = folder(&Model::for_folder().saying("a b c a"), json!({}));
    scratch.put("model/generation_config.json", r#"{ "eos_token_id": [1, 5] }"#);
    scratch.run(&format!("{QUANTIZE} --format q8_0 out.gguf")).unwrap();
    assert_eq!(scratch.generate("out.gguf", "a").unwrap(), "b");
    let file = Checkpoint::open(scratch.path("out.gguf")).unwrap();
    assert_eq!(file.metadata()["general.file_type"], Value::U32(7));
}

#[test]
fn a_gguf_file_gets_q4_k_unless_a_format_is_given() {
    let scratch = folder(&Model::for_folder(), json!({}));
    scratch.run(&format!("{QUANTIZE} usual.gguf")).unwrap();
    scratch.run(&format!("{QUANTIZE} --format q4_k given.gguf")).unwrap();
    assert_eq!(scratch.read("usual.gguf"), scratch.read("given.gguf"));
}

#[test]
fn calibration_repeats_on_any_threads_and_through_its_saved_files() {
    let scratch = folder(&Model::for_folder(), json!({}));
    let made = |options: &str| {
        let printed = scratch.run(&format!("{options} out.gguf")).unwrap();
        (scratch.read("out.gguf"), printed.contains("output error"))
    };
    let saves = "--save-statistics saved --save-imatrix imatrix --save-text text";
    let first = made(&format!("{QUANTIZE} {CALIBRATE} --threads 1 {saves}"));
    assert!(first.1 && first == made(&format!("{QUANTIZE} {CALIBRATE} --threads 3")));
    assert!(first == made(&format!("{QUANTIZE} --format q4_0 --statistics saved")));
    for other in
        [format!("{CALIBRATE} --seed 1"), "--format q4_0 --calibration-text text".to_owned()]
    {
        let other = made(&format!("{QUANTIZE} {other}"));
        assert!(other.1 && other != first);
    }

    scratch.run(&format!("{QUANTIZE} --format none float.gguf")).unwrap();
    let weighted = made("quantize float.gguf --format q4_0 --imatrix imatrix");
    assert!(weighted.1 && weighted != made("quantize float.gguf --format q4_0"));
    assert_eq!(names(&scratch), ["float.gguf", "imatrix", "model", "out.gguf", "saved", "text"]);
}

#[test]
fn what_cannot_work_is_refused_and_leaves_the_files_as_they_were() {
    let scratch = folder(&Model::for_folder(), json!({}));
    scratch.run(&format!("{QUANTIZE} --format none float.gguf")).unwrap();
    scratch.put("empty", "");
    scratch.put("out.gguf", "old");
    let cases = [
        ("--calibrate out.safetensors", "--format"),
        ("--bits 1 --calibrate out.gguf", "too small"),
        ("--format nf4 --calibrate out.gguf", "cannot hold"),
        ("--format q4_k out.safetensors", "cannot hold"),
        ("--bits 6 absent/out.gguf", "absent"),
        ("--bits 6 --calibration-text empty out.gguf", "no text"),
        ("--bits 6 --calibration-text empty --save-text ./empty out.gguf", "would be lost"),
        ("--bits 6 --calibrate --save-imatrix new.gguf ./new.gguf", "would be lost"),
        ("--bits 6 --calibrate --calibration-tokens 0 out.gguf", "--calibration-tokens"),
        ("--bits 6 --save-imatrix new out.gguf", "--calibrate"),
        ("--bits 6 --imatrix float.gguf out.gguf", "no importance matrix"),
    ];
    for (options, why) in cases {
        assert_refused(scratch.run(&format!("{QUANTIZE} {options}")), &[why]);
    }
    assert_refused(scratch.run("quantize float.gguf --bits 6 float.gguf"), &["would be lost"]);
    assert_eq!(names(&scratch), ["empty", "float.gguf", "model", "out.gguf"]);
    assert_eq!(scratch.read("out.gguf"), b"old");

    let line = format!("{QUANTIZE} --bits 6 out.gguf");
    assert_refused(Model::for_folder().folder(json!({})).run(&line), &["merges pairs"]);
    assert_refused(
        folder(&Model::for_folder(), json!({ "intermediate_size": 64 })).run(&line),
        &["shape"],
    );
}

#[test]
fn a_folder_of_packed_groups_runs_and_appears_whole_or_not_at_all() {
    let scratch = folder(&Model::for_folder(), json!({}));
    let distance = |model: &str| {
        scratch
            .run(&format!("generate --tokens 0 --logits logits --model {model} abcbacca"))
            .unwrap();
        let ours: Vec<f32> = bytemuck::pod_collect_to_vec(&scratch.read("logits"));
        ours.iter()
            .zip(scratch.logits("model", "abcbacca"))
            .map(|(a, b)| (a - b).abs())
            .fold(0.0, f32::max)
    };
    for (options, out, bound) in
        [("--format int8:group=32:zero", "fine", 0.1), (CALIBRATE, "calibrated", 1.5)]
    {
        scratch.run(&format!("{QUANTIZE} {options} {out}")).unwrap();
        assert!((1e-4..bound).contains(&distance(out)), "{options}");
    }
    scratch.run(&format!("{QUANTIZE} plain/")).unwrap();
    assert_eq!(scratch.read("plain/tokenizer.json"), scratch.read("model/tokenizer.json"));
    assert!(scratch.run("inspect plain").unwrap().contains("INT4:group=32"));
    scratch.run("quantize plain --format none plain.gguf").unwrap();
    let [folder, file] = ["plain", "plain.gguf"].map(|model| scratch.logits(model, "abc"));
    assert!(folder.iter().zip(&file).all(|(a, b)| (a - b).abs() < 1e-4));

    for (options, why) in [
        ("plain", "no empty folder"),
        ("model", "no empty folder"),
        ("--bits 5 new", ".gguf"),
        ("--format q4_k new", "int4"),
        ("--format int4:group=64 new", "no layer"),
        ("--calibrate --save-text new/text new", "inside"),
    ] {
        assert_refused(scratch.run(&format!("{QUANTIZE} {options}")), &[why]);
    }
    assert_refused(scratch.run("quantize plain.gguf new"), &["GGUF"]);
    assert_eq!(names(&scratch), ["calibrated", "fine", "logits", "model", "plain", "plain.gguf"]);
}

#[test]
fn sampling_settings_and_every_end_token_go_into_the_file() {
    let scratch = folder(&Model::for_folder().saying("a b c a"), json!({}));
    let settings = json!({ "eos_token_id": [0, 1, 3, 4, 5], "temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25 });
    scratch.put("model/generation_config.json", settings.to_string());
    scratch.put("model/tokenizer_config.json", r#"{ "clean_up_tokenization_spaces": false }"#);
    scratch.run(&format!("{QUANTIZE} --format q8_0 out.gguf")).unwrap();
    let file = Checkpoint::open(scratch.path("out.gguf")).unwrap();
    let keys = [
        "general.sampling.temp",
        "general.sampling.top_k",
        "general.sampling.penalty_repeat",
        "tokenizer.ggml.clean_spaces",
    ];
    let values = [Value::F32(0.5), Value::I32(20), Value::F32(1.25), Value::Bool(false)];
    assert_eq!(keys.map(|key| file.metadata()[key].clone()), values);
    for prompt in ["a", "b", "c"] {
        assert_eq!(scratch.generate("out.gguf", prompt).unwrap(), "");
    }
}

#[test]
fn a_folder_refuses_a_policy_that_vllm_could_not_load() {
    let scratch = folder(&Model::for_folder(), json!({}));
    let run = |pattern: &str, mode: &str| {
        let policy =
            json!({ "mode": "int4:group=32", "rules": [{ "pattern": pattern, "mode": mode }] });
        scratch.put("policy.json", policy.to_string());
        scratch.run(&format!("{QUANTIZE} --policy policy.json out"))
    };
    assert_refused(run("v_proj", "int8:group=32"), &["fuses", "v_proj"]);
    assert_refused(run("up_proj", "none"), &["fuses", "up_proj"]);
    assert_refused(run("o_proj", "nf4"), &["o_proj", "NF4"]);
    assert_eq!(names(&scratch), ["model", "policy.json"]);
    run("o_proj", "int8:group=32").unwrap();
}

#[test]
fn the_own_text_of_a_model_that_loops_does_not() {
    let scratch = folder(&Model::for_folder().saying("a b c a"), json!({}));
    let options = "--format q4_0 --calibrate --calibration-tokens 32 --save-text text";
    scratch.run(&format!("{QUANTIZE} {options} out.gguf")).unwrap();
    let text = String::from_utf8(scratch.read("text")).unwrap();
    assert!(text.contains("bc") && !text.contains("abcabcabc"), "{text}");
}
