//! A folder's tokenizer and chat template as GGUF's metadata.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Error, Result, bail, ensure};
use burn_quant::checkpoint::{Array, Metadata, Value};
use burn_quant_cli::files::{ModelFiles, read_json};
use serde::Deserialize;
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper, Tokenizer,
};

use crate::llama::config::Config;
use crate::text::chat;
use crate::text::ends::ends_by_name;
use crate::text::stops::Stops;
use crate::text::tokenizer::{self, CONTROL, ESCAPED, UNKNOWN, USER_DEFINED, encode};

/// GGUF's other types of token.
const NORMAL: i32 = 1;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// The ways of cutting text into words that llama.cpp and burn-quant both have.
const SPLITTINGS: [&str; 4] = ["gpt-2", "smollm", "llama-bpe", "qwen2"];

/// Each way of tokenizing that has been met treats some part of this in its own way.
const PROBE: &str = "The café's 12345678 cats WE'LL see: (a+b)==c!!\n\n\tif x_1 <3.14> camelCase  two   spaces \r\n 日本語 🙂 ’é 1,000 ";

#[derive(Deserialize)]
struct File {
    model: Bpe,
}

#[derive(Deserialize)]
struct Bpe {
    merges: Vec<Merge>,
    #[serde(default)]
    byte_fallback: bool,
    unk_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair([String; 2]),
    Joined(String),
}

impl Merge {
    fn with(&self, between: &str) -> String {
        match self {
            Self::Pair(pair) => pair.join(between),
            Self::Joined(text) => text.replacen(' ', between, 1),
        }
    }
}

/// Refuses a tokenizer that llama.cpp would not follow.
pub fn metadata(files: &ModelFiles, config: &Config) -> Result<Metadata> {
    let own = tokenizer::load(files)?;
    let File { model } = read_json(&files.required("tokenizer.json")?)
        .context("GGUF needs a tokenizer that merges pairs")?;
    let (tokens, types) = tokens(&own, &model, config.vocab_size)?;
    let mut keys = match model.byte_fallback {
        true if prefixes_only_the_start(&own)? => escaped_pairs(&model),
        true => sentence_piece(&own, &model, &tokens)?,
        false => byte_level(&own, &model)?,
    };
    keys.extend(special_tokens(files, &own, tokens.len())?);
    let cleans =
        files.optional_json("tokenizer_config.json")?["clean_up_tokenization_spaces"].as_bool();
    keys.extend(cleans.map(|cleans| ("clean_spaces", Value::Bool(cleans))));
    keys.push(("tokens", Value::Array(Array::String(tokens))));
    keys.push(("token_type", Value::Array(Array::I32(types))));

    let mut metadata: Metadata =
        keys.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect();
    if let Some((template, _)) = chat::of_folder(files)? {
        metadata.insert("tokenizer.chat_template".to_owned(), Value::String(template));
    }
    let converted = tokenizer::from_gguf(&metadata)?;
    let is_alike =
        |text: &str| Ok::<_, Error>(encode(&converted, text, true)? == encode(&own, text, true)?);
    ensure!(
        is_alike(PROBE)?,
        "GGUF cannot hold this tokenizer.json: llama.cpp would cut text into other tokens"
    );
    let added = BTreeMap::from_iter(own.get_added_tokens_decoder());
    for token in added.values() {
        let cause = match token.lstrip || token.rstrip || token.single_word {
            true => "the lstrip, rstrip or single_word of",
            false => "how text is cut around",
        };
        ensure!(
            is_alike(&format!("a {0} a{0}a", token.content))?,
            "GGUF cannot hold {cause} the token {:?}",
            token.content
        );
    }
    Ok(metadata)
}

/// The text and the type of each. The model may have more rows than the tokenizer has tokens.
fn tokens(own: &Tokenizer, model: &Bpe, rows: usize) -> Result<(Vec<String>, Vec<i32>)> {
    if let Some(last) = own.get_vocab(true).into_values().max().filter(|&id| id as usize >= rows) {
        bail!("the tokenizer has the token {last}, and the model only {rows}");
    }
    let added = own.get_added_tokens_decoder();
    let token = |id: u32| {
        let Some(text) = own.id_to_token(id) else { return (format!("[PAD{id}]"), UNUSED) };
        let is_within = |[start, end]: [&str; 2]| text.starts_with(start) && text.ends_with(end);
        let is_marker = [["<|", "|>"], ["<｜", "｜>"]].into_iter().any(is_within);
        let kind = match added.get(&id) {
            _ if model.byte_fallback && model.unk_token.as_ref() == Some(&text) => UNKNOWN,
            _ if model.byte_fallback && text.len() == 6 && is_within(["<0x", ">"]) => BYTE,
            Some(token) if token.special || is_marker => CONTROL,
            Some(_) => USER_DEFINED,
            None => NORMAL,
        };
        (text, kind)
    };
    Ok((0..).take(rows).map(token).unzip())
}

type Keys = Vec<(&'static str, Value)>;

fn byte_level(own: &Tokenizer, model: &Bpe) -> Result<Keys> {
    let words = |splitter: &PreTokenizerWrapper| {
        let mut text = PreTokenizedString::from(PROBE);
        splitter.pre_tokenize(&mut text).ok()?;
        let words = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
        Some(Vec::from_iter(words.into_iter().map(|(word, ..)| word.to_owned())))
    };
    let wanted = own.get_pre_tokenizer().and_then(words);
    let splitting = SPLITTINGS
        .into_iter()
        .find(|name| tokenizer::splitter(name).is_ok_and(|splitter| words(&splitter) == wanted))
        .with_context(|| {
            format!("tokenizer.json cuts text into words as none of {SPLITTINGS:?} does")
        })?;
    let merges = model.merges.iter().map(|merge| merge.with(" ")).collect();
    Ok(vec![
        ("model", Value::String("gpt2".to_owned())),
        ("pre", Value::String(splitting.to_owned())),
        ("merges", Value::Array(Array::String(merges))),
    ])
}

/// Whether a text gets a space in front, and text after a marker does not. llama.cpp's SentencePiece gives both one.
fn prefixes_only_the_start(own: &Tokenizer) -> Result<bool> {
    let added = BTreeMap::from_iter(own.get_added_tokens_decoder());
    let Some(marker) = added.values().find(|token| token.special) else { return Ok(false) };
    Ok(has_prefix(own, "", 0)? && !has_prefix(own, &marker.content, 1)?)
}

/// Whether a word starts with a space when it follows a text of `count` tokens.
fn has_prefix(own: &Tokenizer, before: &str, count: usize) -> Result<bool> {
    let first =
        encode(own, &format!("{before}a"), false)?.get(count).and_then(|&id| own.id_to_token(id));
    Ok(first.is_some_and(|first| first.starts_with('▁')))
}

/// SentencePiece's tokens under merges, which is how llama.cpp can prefix the start alone.
fn escaped_pairs(model: &Bpe) -> Keys {
    let merges = model.merges.iter().map(|merge| merge.with(" ")).collect();
    vec![
        ("model", Value::String("gpt2".to_owned())),
        ("pre", Value::String(ESCAPED.to_owned())),
        ("merges", Value::Array(Array::String(merges))),
        ("metaspace.prepend_scheme", Value::String("first".to_owned())),
    ]
}

/// SentencePiece makes the token with the highest score first, so an earlier merge scores higher.
fn sentence_piece(own: &Tokenizer, model: &Bpe, tokens: &[String]) -> Result<Keys> {
    let ranks: HashMap<_, _> =
        model.merges.iter().enumerate().rev().map(|(rank, merge)| (merge.with(""), rank)).collect();
    let score = |token| -(ranks.get(token).copied().unwrap_or(model.merges.len()) as f32);
    Ok(vec![
        ("model", Value::String("llama".to_owned())),
        ("pre", Value::String("default".to_owned())),
        ("scores", Value::Array(Array::F32(tokens.iter().map(score).collect()))),
        ("add_space_prefix", Value::Bool(has_prefix(own, "", 0)?)),
    ])
}

/// What the tokenizer adds around a text comes first, then what it names, and then what the model does.
fn special_tokens(files: &ModelFiles, own: &Tokenizer, count: usize) -> Result<Keys> {
    let around = own.encode("a", true).map_err(Error::msg)?;
    let is_added = around.get_special_tokens_mask().iter().map(|&mask| mask == 1);
    let added: Vec<_> = around
        .get_ids()
        .iter()
        .zip(is_added)
        .map(|(&id, is_added)| is_added.then_some(id))
        .collect();
    let [first, last] = [added.first(), added.last()].map(|id| id.copied().flatten());
    let mut keys = vec![
        ("add_bos_token", Value::Bool(first.is_some())),
        ("add_eos_token", Value::Bool(last.is_some())),
    ];

    let (texts, config) = (chat::special_texts(files)?, files.optional_json("config.json")?);
    let names = [
        ("bos", "bos_token_id", first),
        ("eos", "eos_token_id", last),
        ("unk", "unknown_token_id", None),
        ("pad", "padding_token_id", None),
    ];
    for (name, key, added) in names {
        let named = texts.get(&format!("{name}_token")).and_then(|text| own.token_to_id(text));
        let stated = config[format!("{name}_token_id")].as_u64().filter(|&id| id < count as u64);
        keys.extend(added.or(named).or(stated.map(|id| id as u32)).map(|id| (key, Value::U32(id))));
    }

    // Some models end a turn with a token that only generation_config.json names.
    let stops = Stops::read(files)?;
    let is_new =
        |&&id: &&u32| (id as usize) < count && !keys.contains(&("eos_token_id", Value::U32(id)));
    let is_unknown = |&&id: &&u32| ends_by_name(own.id_to_token(id).as_slice()).is_empty();
    let others: Vec<_> =
        stops.tokens.iter().filter(is_new).filter(is_unknown).map(|&id| Value::U32(id)).collect();
    // llama.cpp also ends at the tokens that pad and separate files in code.
    let places = [
        "eot_token_id",
        "eom_token_id",
        "fim_pad_token_id",
        "fim_sep_token_id",
        "fim_rep_token_id",
    ];
    ensure!(others.len() <= places.len(), "GGUF cannot hold so many tokens in eos_token_id");
    keys.extend(places.into_iter().zip(others));
    let suppressed =
        stops.suppressed.iter().filter(|&&id| (id as usize) < count).map(|&id| id as i32);
    let suppressed = Some(Vec::from_iter(suppressed)).filter(|all| !all.is_empty());
    keys.extend(suppressed.map(|all| ("suppress_tokens", Value::Array(Array::I32(all)))));
    Ok(keys)
}
