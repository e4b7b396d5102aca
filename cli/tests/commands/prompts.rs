//! What the model is asked, and where its answer ends.

use burn_quant::checkpoint::{Array, Value};
use serde_json::json;

use crate::models::{Model, text};
use crate::run::{Scratch, assert_refused, outcome};

/// With the keys `text` and `tokens`.
fn prompt(scratch: &Scratch, model: &str, said: &str) -> serde_json::Value {
    outcome(scratch.command(&format!("prompt --model {model}")).arg(said)).unwrap().parse().unwrap()
}

#[test]
fn the_template_file_outranks_the_inline_one_and_adds_no_token_unasked() {
    let scratch = Model::for_folder().folder(json!({}));
    let inline = json!([{ "name": "tools", "template": "d" }, { "name": "default", "template": "{{ bos_token }} c" }]);
    scratch.put(
        "model/tokenizer_config.json",
        json!({ "chat_template": inline, "bos_token": { "content": "<s>" } }).to_string(),
    );
    assert_eq!(prompt(&scratch, "model", "b")["tokens"], json!([0, 5]));
    scratch.put("model/chat_template.jinja", "\u{feff}a {{ messages[0].content }}");
    assert_eq!(prompt(&scratch, "model", "b")["tokens"], json!([3, 4]));
}

#[test]
fn a_template_has_what_transformers_gives_it() {
    let scratch = Model::for_folder().folder(json!({}));
    let year = || jiff::Zoned::now().year().to_string();
    let render = |template| {
        scratch.put("model/chat_template.jinja", template);
        prompt(&scratch, "model", "<é>")["text"].clone()
    };
    let (before, printed) = (year(), render("{{ strftime_now('%Y') }}"));
    assert!(printed == before || printed == year());
    for (template, expected) in [
        ("{{ messages | tojson }}", r#"[{"role": "user", "content": "<é>"}]"#),
        ("{{ {'b': [1], 'a': {}} | tojson(indent=1) }}", "{\n \"b\": [\n  1\n ],\n \"a\": {}\n}"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("  {% for i in [1, 2] %}\n{{ i }}{% break %}\n  {% endfor %}\n", "1"),
        ("{{ tools is none }} {{ ' a '.strip().upper() }}", "True A"),
        ("{{ tools is iterable }} {{ 'a' is sequence }} {{ 1 is sequence }}", "False True False"),
    ] {
        assert_eq!(render(template), expected);
    }
    scratch.put("model/chat_template.jinja", "{{ raise_exception('no system role') }}");
    assert_refused(scratch.generate("model", "a"), &["chat template", "no system role"]);
}

#[test]
fn a_gguf_prompt_starts_with_one_bos_unless_the_file_wants_none() {
    for (template, adds, count) in [("a", true, 1), ("{{ bos_token }}a", true, 1), ("a", false, 0)]
    {
        let keys = [
            ("tokenizer.chat_template", text(template)),
            ("tokenizer.ggml.add_bos_token", Value::Bool(adds)),
        ];
        let tokens = prompt(&Model::for_gguf().gguf(&keys), "model.gguf", "b")["tokens"].clone();
        assert_eq!(tokens, json!([1, 7][1 - count..]), "{template}");
    }
}

#[test]
fn a_bpe_file_that_names_no_splitting_takes_digits_in_threes() {
    let strings =
        |all: &[&str]| Value::Array(Array::String(all.iter().map(|one| one.to_string()).collect()));
    let mut keys = vec![
        ("tokenizer.ggml.model", text("gpt2")),
        ("tokenizer.ggml.tokens", strings(&["1", "2", "3", "4", "12", "123", "1234"])),
        ("tokenizer.ggml.token_type", Value::Array(Array::I32(vec![1; 7]))),
        ("tokenizer.ggml.merges", strings(&["1 2", "12 3", "123 4"])),
    ];
    assert_eq!(
        prompt(&Model::for_gguf().gguf(&keys), "model.gguf", "1234")["tokens"],
        json!([5, 3])
    );
    keys.push(("tokenizer.ggml.pre", text("tekken")));
    assert_refused(Model::for_gguf().gguf(&keys).generate("model.gguf", "1"), &["tekken"]);
}

#[test]
fn an_answer_ends_where_the_files_runtime_ends_it() {
    let scratch = Model::for_folder().saying("a b <|im_end|> c d </s>").folder(json!({}));
    assert_eq!(scratch.generate("model", "a").unwrap(), "b c d");
    scratch.put("model/generation_config.json", r#"{"eos_token_id": [1, 2]}"#);
    assert_eq!(scratch.generate("model", "a").unwrap(), "b");
    scratch.put("model/generation_config.json", r#"{"stop_strings": "b c"}"#);
    assert_eq!(scratch.generate("model", "a").unwrap(), "b c");
    let scratch = Model::for_gguf().saying("▁a b <|im_end|> a </s>").gguf(&[]);
    assert_eq!(scratch.generate("model.gguf", "a").unwrap(), "b");
}

#[test]
fn bytes_that_are_no_character_become_a_replacement() {
    for (tokens, expected) in [
        ("<0x0A> <0xE2> b", "\n\u{fffd}b"),
        ("<0xE2> <0x82> <0xAC> <0xC3>", "€\u{fffd}"),
        ("<0xE2> <0xC3> <0xA9>", "\u{fffd}é"),
    ] {
        let scratch = Model::for_gguf().saying(&format!("▁a {tokens} </s>")).gguf(&[]);
        assert_eq!(scratch.generate("model.gguf", "a").unwrap(), expected);
    }
}

#[test]
fn a_prompt_beyond_the_context_is_refused_before_the_weights_are_read() {
    let scratch = Model::for_folder().folder(json!({ "max_position_embeddings": 4 }));
    assert_eq!(scratch.generate("model", "a a a a").unwrap(), "");
    std::fs::remove_file(scratch.path("model/model.safetensors")).unwrap();
    assert_refused(scratch.generate("model", "a a a a a"), &["5 tokens", "holds 4"]);
}
