//! The model's tokenizer, from `tokenizer.json` or from inside a GGUF file.

use std::collections::HashMap;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use burn_quant::checkpoint::{Array, Metadata, Value};
use burn_quant_cli::files::ModelFiles;
use serde_json::{from_value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use super::added::add_tokens;
use super::ends::ends_by_name;

/// GGUF's types of token that text is never split within.
pub const UNKNOWN: i32 = 2;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;

/// llama.cpp's name for merges on whole lines, in which a space is `▁` and a byte may be a token.
pub const ESCAPED: &str = "sarvam-moe";

pub fn load(files: &ModelFiles) -> Result<Tokenizer> {
    if let Some(metadata) = files.gguf() {
        return from_gguf(metadata).context("cannot use the file's tokenizer");
    }
    let path = files.required("tokenizer.json")?;
    let unreadable = |error| anyhow!("cannot read {}: {error}", path.display());
    let mut tokenizer = Tokenizer::from_file(&path).map_err(unreadable)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
    add_tokens(files, &mut tokenizer)?;
    Ok(tokenizer)
}

pub fn encode(tokenizer: &Tokenizer, text: &str, add_special: bool) -> Result<Vec<u32>> {
    Ok(tokenizer.encode(text, add_special).map_err(Error::msg)?.get_ids().to_vec())
}

pub fn setting<'a>(metadata: &'a Metadata, name: &str) -> Option<&'a Value> {
    metadata.get(&format!("tokenizer.ggml.{name}"))
}

pub fn strings<'a>(metadata: &'a Metadata, name: &str) -> Result<&'a [String]> {
    match setting(metadata, name) {
        Some(Value::Array(Array::String(all))) => Ok(all),
        _ => bail!("it has no {name} as text"),
    }
}

/// The number and text of a token such as `bos`.
pub fn special_token<'a>(metadata: &'a Metadata, name: &str) -> Option<(u32, &'a str)> {
    let usual = match (setting(metadata, "model").and_then(Value::as_str), name) {
        (Some("llama"), "bos") => Some(1),
        (Some("llama"), "eos") => Some(2),
        (_, "bos" | "eos") => Some(11),
        _ => None,
    };
    let id = setting(metadata, &format!("{name}_token_id")).map_or(usual, Value::as_usize)?;
    Some((id as u32, strings(metadata, "tokens").ok()?.get(id)?))
}

fn flag(metadata: &Metadata, name: &str) -> Option<bool> {
    setting(metadata, name).map(|value| *value == Value::Bool(true))
}

/// How text is cut into words, under one name for each way.
fn splitting(metadata: &Metadata) -> &str {
    match setting(metadata, "pre").and_then(Value::as_str).unwrap_or_default() {
        "" => "default",
        "llama3" | "llama-v3" | "falcon3" => "llama-bpe",
        "deepseek-r1-qwen" => "qwen2",
        "starcoder" | "refact" | "command-r" => "smollm",
        "phi-2" | "mpt" | "olmo" => "gpt-2",
        other => other,
    }
}

/// The tokens that go before and after every text.
pub fn added_around(metadata: &Metadata) -> [Option<u32>; 2] {
    let is_sentence_piece = setting(metadata, "model").and_then(Value::as_str) == Some("llama");
    [("bos", is_sentence_piece || splitting(metadata) == "llama-bpe"), ("eos", false)].map(
        |(name, usually)| {
            let is_added = flag(metadata, &format!("add_{name}_token")).unwrap_or(usually);
            Some(special_token(metadata, name).filter(|_| is_added)?.0)
        },
    )
}

pub fn from_gguf(metadata: &Metadata) -> Result<Tokenizer> {
    let tokens = strings(metadata, "tokens")?;
    let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();
    let mut tokenizer = match setting(metadata, "model").and_then(Value::as_str) {
        Some("gpt2") if splitting(metadata) == ESCAPED => escaped_pairs(metadata, vocabulary)?,
        Some("gpt2") => byte_level(metadata, vocabulary)?,
        Some("llama") => sentence_piece(metadata, vocabulary, tokens)?,
        other => bail!("its model is {other:?}, and burn-quant has gpt2 and llama"),
    };
    tokenizer.add_tokens(whole_tokens(metadata, tokens)?).map_err(Error::msg)?;

    let added = ["bos", "eos"].into_iter().zip(added_around(metadata));
    let added: Vec<_> = added.filter_map(|(name, id)| Some((name, id?))).collect();
    let pieces = ["bos", "$A", "eos"]
        .into_iter()
        .filter(|&piece| piece == "$A" || added.iter().any(|one| one.0 == piece));
    let template = TemplateProcessing::builder()
        .try_single(Vec::from_iter(pieces))
        .map_err(Error::msg)?
        .special_tokens(added)
        .build()?;
    tokenizer.with_post_processor(Some(template));
    Ok(tokenizer)
}

/// The tokens that text is never split within.
fn whole_tokens(metadata: &Metadata, tokens: &[String]) -> Result<Vec<AddedToken>> {
    let types = match setting(metadata, "token_type") {
        Some(Value::Array(Array::I32(types))) if types.len() >= tokens.len() => &types[..],
        Some(_) => bail!("its token_type is not an i32 for each token"),
        None => &[],
    };
    // llama.cpp knows Phi-3 by its name, and drops the spaces after its markers.
    let name =
        metadata.get("general.name").and_then(Value::as_str).unwrap_or_default().to_lowercase();
    let (strips, ends) = (name.contains("phi-3") || name.contains("phi3"), ends_by_name(tokens));
    let whole = |(id, text): (u32, &String)| {
        let kind = if ends.contains(&id) { CONTROL } else { *types.get(id as usize)? };
        let strips = strips && !["<unk>", "<s>", "<|endoftext|>"].contains(&text.as_str());
        let token =
            || AddedToken::from(text, kind != USER_DEFINED).normalized(false).rstrip(strips);
        [UNKNOWN, CONTROL, USER_DEFINED].contains(&kind).then(token)
    };
    Ok((0..).zip(tokens).filter_map(whole).collect())
}

/// What cuts text into words in the way of this name.
pub fn splitter(splitting: &str) -> Result<PreTokenizerWrapper> {
    let split = |regex: &str| json!({ "type": "Split", "pattern": { "Regex": regex }, "behavior": "Isolated", "invert": false });
    let bytes = |use_regex| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex });
    let words = |digits: &str| {
        split(&format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ))
    };
    let steps = match splitting {
        "default" => {
            let words =
                r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
            [r"[\p{P}$+<=>^~|]+", words, r"\p{N}+", "[0-9]{3}"]
                .map(split)
                .into_iter()
                .chain([bytes(false)])
                .collect()
        }
        "gpt-2" => vec![bytes(true)],
        "smollm" => vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)],
        "llama-bpe" => vec![words("{1,3}"), bytes(false)],
        "qwen2" => vec![words(""), bytes(false)],
        other => bail!("it splits text as {other:?} does, which burn-quant lacks"),
    };
    Ok(from_value(json!({ "type": "Sequence", "pretokenizers": steps }))?)
}

fn prepend_scheme(metadata: &Metadata) -> &str {
    setting(metadata, "metaspace.prepend_scheme").and_then(Value::as_str).unwrap_or("never")
}

fn merges(metadata: &Metadata) -> Result<Vec<(String, String)>> {
    let pair = |merge: &String| {
        merge
            .split_once(' ')
            .map(|(a, b)| (a.to_owned(), b.to_owned()))
            .with_context(|| format!("{merge:?} is no merge"))
    };
    strings(metadata, "merges")?.iter().map(pair).collect()
}

fn escaped_pairs(metadata: &Metadata, vocabulary: Vocab) -> Result<Tokenizer> {
    let model = BPE::builder().vocab_and_merges(vocabulary, merges(metadata)?).byte_fallback(true);
    let mut tokenizer = Tokenizer::new(model.build().map_err(Error::msg)?);
    let steps = json!([
        { "type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme(metadata), "split": false },
        { "type": "Split", "pattern": { "Regex": r"\n+" }, "behavior": "Isolated", "invert": false },
    ]);
    let splitter =
        from_value::<PreTokenizerWrapper>(json!({ "type": "Sequence", "pretokenizers": steps }));
    tokenizer.with_pre_tokenizer(Some(splitter?)).with_decoder(Some(unescaper()?));
    Ok(tokenizer)
}

fn unescaper() -> Result<DecoderWrapper> {
    let spaces = json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " });
    let steps = json!([spaces, { "type": "ByteFallback" }, { "type": "Fuse" }]);
    Ok(from_value(json!({ "type": "Sequence", "decoders": steps }))?)
}

fn byte_level(metadata: &Metadata, vocabulary: Vocab) -> Result<Tokenizer> {
    let scheme = prepend_scheme(metadata);
    ensure!(
        scheme == "never",
        "its metaspace.prepend_scheme is {scheme:?}, which burn-quant lacks"
    );
    let splitting = splitting(metadata);
    let model = BPE::builder()
        .vocab_and_merges(vocabulary, merges(metadata)?)
        .ignore_merges(splitting == "llama-bpe");
    let mut tokenizer = Tokenizer::new(model.build().map_err(Error::msg)?);
    tokenizer.with_pre_tokenizer(Some(splitter(splitting)?));
    tokenizer.with_decoder(Some(ByteLevel::default()));
    Ok(tokenizer)
}

/// SentencePiece joins whichever two neighbours make the token with the highest score.
fn sentence_piece(metadata: &Metadata, vocabulary: Vocab, tokens: &[String]) -> Result<Tokenizer> {
    let Some(Value::Array(Array::F32(scores))) = setting(metadata, "scores") else {
        bail!("it has no scores")
    };
    let scores: HashMap<_, _> = tokens.iter().map(String::as_str).zip(scores).collect();
    let mut ranked: Vec<_> =
        tokens.iter().filter_map(|token| Some((token, scores.get(token.as_str())?))).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(a.1));
    let halves = ranked
        .into_iter()
        .flat_map(|(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges = halves
        .filter(|(a, b)| scores.contains_key(a) && scores.contains_key(b))
        .map(|(a, b)| (a.to_owned(), b.to_owned()));
    let model = BPE::builder().vocab_and_merges(vocabulary, merges.collect()).byte_fallback(true);
    let mut tokenizer = Tokenizer::new(model.build().map_err(Error::msg)?);

    let mut steps =
        vec![json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" })];
    if flag(metadata, "add_space_prefix") != Some(false) {
        steps.push(json!({ "type": "Prepend", "prepend": "▁" }));
    }
    tokenizer
        .with_normalizer(Some(from_value::<NormalizerWrapper>(
            json!({ "type": "Sequence", "normalizers": steps }),
        )?))
        .map_err(Error::msg)?;
    tokenizer.with_decoder(Some(unescaper()?));
    Ok(tokenizer)
}
