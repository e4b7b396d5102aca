//! Wraps a prompt in the model's chat template.

use anyhow::{Context, Result};
use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;

use crate::files::{ModelFiles, read_json, read_text};

/// The text that asks the model to answer `prompt`, or `None` for a model with no template.
pub fn ask(files: &ModelFiles, prompt: &str) -> Result<Option<String>> {
    let settings: Value = match (files.gguf(), files.optional("tokenizer_config.json")?) {
        (Some(metadata), _) => {
            let token =
                |name| crate::tokenizer::special_token(metadata, name).map(|(_, text)| text);
            let template = metadata.get("tokenizer.chat_template").and_then(|value| value.as_str());
            serde_json::json!({ "chat_template": template, "bos_token": token("bos"), "eos_token": token("eos") })
        }
        (_, Some(path)) => read_json(&path)?,
        _ => Value::Null,
    };
    let inline = match &settings["chat_template"] {
        Value::Array(named) => {
            named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
        }
        single => Some(single),
    };
    let template = match inline.and_then(Value::as_str) {
        Some(template) => template.to_owned(),
        None => match files.optional("chat_template.jinja")? {
            Some(path) => read_text(&path)?,
            None => return Ok(None),
        },
    };

    let token = |name: &str| {
        settings[name].as_str().or(settings[name]["content"].as_str()).unwrap_or("").to_owned()
    };
    let variables = context! {
        messages => vec![context! { role => "user", content => prompt }],
        add_generation_prompt => true,
        bos_token => token("bos_token"),
        eos_token => token("eos_token"),
    };
    environment()?
        .render_str(&template, variables)
        .map(Some)
        .context("cannot apply the model's chat template")
}

/// Jinja as the transformers library sets it up.
fn environment() -> Result<Environment<'static>> {
    let mut jinja = Environment::new();
    jinja.set_syntax(
        minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?,
    );
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    Ok(jinja)
}
