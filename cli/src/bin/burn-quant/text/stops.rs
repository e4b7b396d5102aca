//! Where an answer ends: as in llama.cpp for a GGUF file, and otherwise as in transformers.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use burn_quant::checkpoint::{Array, Metadata, Value};
use burn_quant_cli::files::ModelFiles;
use serde::de::DeserializeOwned;

use super::ends::ends_by_name;
use super::tokenizer::{setting, special_token, strings};

#[derive(Default)]
pub struct Stops {
    pub tokens: BTreeSet<u32>,
    texts: Vec<String>,
    /// Tokens that are never chosen.
    pub suppressed: BTreeSet<u32>,
}

/// A key that holds one value, a list of them, or none.
fn list<T: DeserializeOwned>(settings: &serde_json::Value, key: &str) -> Result<Vec<T>> {
    let value = &settings[key];
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let read = all.iter().filter(|one| !one.is_null()).map(|one| T::deserialize(one));
    read.collect::<Result<_, _>>().with_context(|| format!("cannot use the model's {key}"))
}

impl Stops {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        if let Some(metadata) = files.gguf() {
            return Self::of_gguf(metadata);
        }
        let mut stops = Self::default();
        for name in ["config.json", "generation_config.json"] {
            let settings = files.optional_json(name)?;
            stops.tokens.extend(list::<u32>(&settings, "eos_token_id")?);
            stops.texts.extend(list(&settings, "stop_strings")?);
            stops.suppressed.extend(list::<u32>(&settings, "suppress_tokens")?);
        }
        Ok(stops)
    }

    fn of_gguf(metadata: &Metadata) -> Result<Self> {
        let mut tokens = ends_by_name(strings(metadata, "tokens")?);
        let named = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];
        tokens.extend(named.iter().filter_map(|name| Some(special_token(metadata, name)?.0)));
        let suppressed = match setting(metadata, "suppress_tokens") {
            Some(Value::Array(Array::I32(ids))) => ids.iter().map(|&id| id as u32).collect(),
            _ => BTreeSet::new(),
        };
        Ok(Self { tokens, texts: Vec::new(), suppressed })
    }

    /// Whether an answer that reads `text` so far ends before `next`.
    pub fn end(&self, text: &str, next: u32) -> bool {
        self.tokens.contains(&next) || self.texts.iter().any(|stop| text.contains(stop))
    }
}
