//! The tokens that transformers adds to `tokenizer.json` from the files beside it.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result};
use burn_quant_cli::files::ModelFiles;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

/// A token as `tokenizer_config.json` has it.
#[derive(Deserialize)]
#[serde(untagged)]
enum Written {
    Text(String),
    Whole {
        content: String,
        #[serde(default)]
        special: bool,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        normalized: Option<bool>,
    },
}

impl Written {
    /// One that the config names for a purpose is special, whatever it says itself.
    fn token(self, is_named: bool) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, is_named),
            Self::Whole { content, special, single_word, lstrip, rstrip, normalized } => {
                let token = AddedToken::from(content, special || is_named);
                let normalized = normalized.unwrap_or(token.normalized);
                token.single_word(single_word).lstrip(lstrip).rstrip(rstrip).normalized(normalized)
            }
        }
    }
}

const NAMED: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// `tokenizer_config.json`, and the file in which older tokenizers name their tokens, if that counts.
pub fn token_settings(files: &ModelFiles) -> Result<[Value; 2]> {
    let config = files.optional_json("tokenizer_config.json")?;
    let older = match config.get("added_tokens_decoder") {
        None => files.optional_json("special_tokens_map.json")?,
        Some(_) => Value::Null,
    };
    Ok([config, older])
}

pub fn add_tokens(files: &ModelFiles, tokenizer: &mut Tokenizer) -> Result<()> {
    let [config, older] = token_settings(files)?;
    let listed: BTreeMap<u32, Written> = match &config["added_tokens_decoder"] {
        Value::Null => {
            let ids = Option::<BTreeMap<String, u32>>::deserialize(
                files.optional_json("added_tokens.json")?,
            );
            let ids = ids.context("cannot use added_tokens.json")?.unwrap_or_default();
            ids.into_iter().map(|(text, id)| (id, Written::Text(text))).collect()
        }
        all => Deserialize::deserialize(all)
            .context("cannot use the tokenizer's added_tokens_decoder")?,
    };
    let setting = |key: &str| older.get(key).unwrap_or(&config[key]);
    let lists =
        ["additional_special_tokens", "extra_special_tokens"].map(|key| setting(key).as_array());
    let named = NAMED.into_iter().map(setting).chain(lists.into_iter().flatten().flatten());
    let named = named.filter_map(|one| Written::deserialize(one).ok()).map(|one| one.token(true));

    for token in listed.into_values().map(|one| one.token(false)).chain(named) {
        let known = tokenizer.token_to_id(&token.content);
        let own = known
            .and_then(|id| tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&id));
        let token = match own {
            Some(own) if own.special || !token.special => continue,
            Some(own) => own.clone().special(true),
            None => token,
        };
        tokenizer.add_tokens([token]).map_err(Error::msg)?;
    }
    Ok(())
}
