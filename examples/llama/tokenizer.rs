//! The model's tokenizer, from `tokenizer.json` or from inside a GGUF file.

use std::collections::HashMap;

use anyhow::{Context, Error, Result, anyhow, bail};
use burn_quant::checkpoint::{Array, Metadata, Value};
use serde_json::{from_value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use crate::files::ModelFiles;

/// GGUF's types of token that text is never split within.
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

pub fn load(files: &ModelFiles) -> Result<Tokenizer> {
    if let Some(metadata) = files.gguf() {
        return from_gguf(metadata).context("cannot use the file's tokenizer");
    }
    let path = files.required("tokenizer.json")?;
    let unreadable = |error| anyhow!("cannot read {}: {error}", path.display());
    let mut tokenizer = Tokenizer::from_file(&path).map_err(unreadable)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
    Ok(tokenizer)
}

fn setting<'a>(metadata: &'a Metadata, name: &str) -> Option<&'a Value> {
    metadata.get(&format!("tokenizer.ggml.{name}"))
}

fn strings<'a>(metadata: &'a Metadata, name: &str) -> Result<&'a [String]> {
    match setting(metadata, name) {
        Some(Value::Array(Array::String(all))) => Ok(all),
        _ => bail!("it has no {name} as text"),
    }
}

/// The number and text of `bos` or `eos`.
pub fn special_token<'a>(metadata: &'a Metadata, name: &str) -> Option<(u32, &'a str)> {
    let id = setting(metadata, &format!("{name}_token_id"))?.as_usize()?;
    Some((id as u32, strings(metadata, "tokens").ok()?.get(id)?))
}

fn from_gguf(metadata: &Metadata) -> Result<Tokenizer> {
    let tokens = strings(metadata, "tokens")?;
    let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();
    let splitting = setting(metadata, "pre").and_then(Value::as_str).unwrap_or("default");
    let (mut tokenizer, usually_starts) = match setting(metadata, "model").and_then(Value::as_str) {
        Some("gpt2") => (byte_level(metadata, vocabulary, splitting)?, splitting == "llama-bpe"),
        Some("llama") => (sentence_piece(metadata, vocabulary, tokens)?, true),
        other => bail!("its model is {other:?}, and this example has gpt2 and llama"),
    };
    if let Some(Value::Array(Array::I32(types))) = setting(metadata, "token_type") {
        let whole =
            tokens.iter().zip(types).filter(|(_, kind)| [CONTROL, USER_DEFINED].contains(kind));
        tokenizer
            .add_tokens(
                whole
                    .map(|(text, &kind)| AddedToken::from(text, kind == CONTROL).normalized(false)),
            )
            .map_err(Error::msg)?;
    }
    let starts = setting(metadata, "add_bos_token")
        .map_or(usually_starts, |value| *value == Value::Bool(true));
    if let Some((id, _)) = special_token(metadata, "bos").filter(|_| starts) {
        let template = TemplateProcessing::builder()
            .try_single("bos $A")
            .map_err(Error::msg)?
            .special_tokens(vec![("bos", id)])
            .build()?;
        tokenizer.with_post_processor(Some(template));
    }
    Ok(tokenizer)
}

fn byte_level(metadata: &Metadata, vocabulary: Vocab, splitting: &str) -> Result<Tokenizer> {
    let bytes = |use_regex| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex });
    let words = |digits: &str| {
        let regex = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        json!({ "type": "Split", "pattern": { "Regex": regex }, "behavior": "Isolated", "invert": false })
    };
    let steps = match splitting {
        "default" | "gpt-2" => vec![bytes(true)],
        "smollm" | "starcoder" => {
            vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)]
        }
        "llama-bpe" => vec![words("{1,3}"), bytes(false)],
        "qwen2" => vec![words(""), bytes(false)],
        other => bail!("it splits text as {other:?} does, which this example lacks"),
    };
    let pair = |merge: &String| {
        merge
            .split_once(' ')
            .map(|(a, b)| (a.to_owned(), b.to_owned()))
            .with_context(|| format!("{merge:?} is no merge"))
    };
    let merges = strings(metadata, "merges")?.iter().map(pair).collect::<Result<_>>()?;
    let model =
        BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(splitting == "llama-bpe");
    let mut tokenizer = Tokenizer::new(model.build().map_err(Error::msg)?);
    tokenizer.with_pre_tokenizer(Some(from_value::<PreTokenizerWrapper>(
        json!({ "type": "Sequence", "pretokenizers": steps }),
    )?));
    tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(bytes(true))?));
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

    let replace =
        |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut steps = vec![replace(" ", "▁")];
    if setting(metadata, "add_space_prefix") != Some(&Value::Bool(false)) {
        steps.push(json!({ "type": "Prepend", "prepend": "▁" }));
    }
    tokenizer
        .with_normalizer(Some(from_value::<NormalizerWrapper>(
            json!({ "type": "Sequence", "normalizers": steps }),
        )?))
        .map_err(Error::msg)?;
    let steps = json!([replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" }]);
    tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(
        json!({ "type": "Sequence", "decoders": steps }),
    )?));
    Ok(tokenizer)
}
