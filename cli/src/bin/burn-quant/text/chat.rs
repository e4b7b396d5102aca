//! Wraps a prompt in the model's chat template, as the runtime that its files are made for does.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use burn_quant::checkpoint::Metadata;
use burn_quant_cli::files::{ModelFiles, read_text};
use serde_json::Value;
use tokenizers::Tokenizer;

use super::{jinja, tokenizer};

#[derive(clap::Args)]
pub struct Question {
    /// A system message, in place of the chat template's own.
    #[arg(long)]
    pub system: Option<String>,
    /// What to ask the model.
    pub prompt: String,
}

#[derive(serde::Serialize)]
pub struct Prompt {
    text: String,
    pub tokens: Vec<u32>,
}

/// A template, and the texts of special tokens by names such as `bos_token`.
pub type Template = (String, BTreeMap<String, String>);

/// What asks the model to answer. For a model with no template that is the prompt itself.
pub fn ask(files: &ModelFiles, tokenizer: &Tokenizer, question: &Question) -> Result<Prompt> {
    let Question { system, prompt } = question;
    let encode = |text: &str, add_special| tokenizer::encode(tokenizer, text, add_special);
    let template =
        files.gguf().map_or_else(|| of_folder(files), |metadata| Ok(of_gguf(metadata)))?;
    let Some((template, names)) = template else {
        ensure!(system.is_none(), "the model has no chat template, so it takes no --system");
        return Ok(Prompt { text: prompt.to_owned(), tokens: encode(prompt, true)? });
    };
    let text = jinja::render(&template, system.as_deref(), prompt, &names)
        .context("cannot apply the model's chat template")?;
    // transformers leaves special tokens to the template. llama.cpp adds those that it lacks.
    let mut tokens = encode(&text, false)?;
    if let Some([first, last]) = files.gguf().map(tokenizer::added_around) {
        tokens.splice(..0, first.filter(|first| tokens.first() != Some(first)));
        tokens.extend(last.filter(|last| tokens.last() != Some(last)));
    }
    Ok(Prompt { text, tokens })
}

fn of_gguf(metadata: &Metadata) -> Option<Template> {
    let template =
        metadata.get("tokenizer.chat_template")?.as_str().filter(|text| !text.is_empty())?;
    let text =
        |name| tokenizer::special_token(metadata, name).map_or("", |(_, text)| text).to_owned();
    Some((
        template.to_owned(),
        ["bos", "eos"].map(|name| (format!("{name}_token"), text(name))).into(),
    ))
}

pub fn of_folder(files: &ModelFiles) -> Result<Option<Template>> {
    let settings = files.optional_json("tokenizer_config.json")?;
    let template = match (files.optional("chat_template.jinja")?, &settings["chat_template"]) {
        (Some(path), _) => read_text(&path)?.trim_start_matches('\u{feff}').to_owned(),
        (None, Value::Null) => return Ok(None),
        (None, inline) => {
            let usual = inline
                .as_array()
                .and_then(|named| named.iter().find(|one| one["name"] == "default"));
            let text = usual
                .map_or(inline, |one| &one["template"])
                .as_str()
                .or(inline["default"].as_str());
            text.context("the chat_template of tokenizer_config.json has no default")?.to_owned()
        }
    };
    Ok(Some((template, special_texts(files)?)))
}

/// The texts of a folder's special tokens, by names such as `bos_token`.
pub fn special_texts(files: &ModelFiles) -> Result<BTreeMap<String, String>> {
    let [settings, older] = super::added::token_settings(files)?;
    let places = [&settings, &settings["extra_special_tokens"], &older];
    let all = places.into_iter().filter_map(Value::as_object).flatten();
    let names = all.filter(|(name, _)| name.ends_with("_token")).filter_map(|(name, token)| {
        Some((name.clone(), token.as_str().or(token["content"].as_str())?.to_owned()))
    });
    Ok(names.collect())
}
