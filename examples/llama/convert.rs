//! Writes a Hugging Face model as llama.cpp's converter would, with its weights as they are.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn_quant::Format;
use burn_quant::checkpoint::{Checkpoint, Entry, Metadata, Stored, Value, Writer};

use crate::config::Config;
use crate::files::ModelFiles;
use crate::names::{self, HEAD, ROPE_FACTORS};
use crate::{load, progress, vocabulary};

pub fn to_gguf(files: &ModelFiles, name: &str, path: &Path) -> Result<()> {
    let (config, checkpoint) = (Config::read(files)?, files.checkpoint()?);
    let mut metadata = vocabulary::metadata(files, &config)?;
    metadata.extend(architecture(&config, name)?);

    let skips_head = load::repeats_table(&config, checkpoint)?;
    let is_needed =
        |entry: &&Entry| !(entry.name.ends_with(".inv_freq") || skips_head && entry.name == HEAD);
    let sources: Vec<_> = checkpoint.tensors().iter().filter(is_needed).collect();
    let entries: Vec<_> = sources.iter().map(|source| entry(source)).collect::<Result<_>>()?;
    let divisors = config.rope.divisors(config.head_size() / 2);
    ensure!(
        divisors.is_none() || !config.is_qwen2,
        "llama.cpp has no llama3 RoPE scaling for qwen2"
    );
    let extra = divisors.iter().map(|all| Entry::new(ROPE_FACTORS, vec![all.len()], Format::F32));

    let mut writer = Writer::gguf(path, &metadata, entries.iter().cloned().chain(extra).collect())?;
    let bar = progress::bar("converting", entries.len() as u64);
    for (source, entry) in bar.wrap_iter(sources.iter().zip(&entries)) {
        writer.write(&bytes(checkpoint, &config, source, entry)?)?;
    }
    if let Some(divisors) = divisors {
        writer.write(bytemuck::cast_slice(&divisors))?;
    }
    Ok(writer.finish()?)
}

fn architecture(config: &Config, name: &str) -> Result<Metadata> {
    let kind = if config.is_qwen2 { "qwen2" } else { "llama" };
    let counts = [
        ("vocab_size", config.vocab_size),
        ("context_length", config.max_position_embeddings),
        ("embedding_length", config.hidden_size),
        ("feed_forward_length", config.intermediate_size),
        ("block_count", config.num_hidden_layers),
        ("attention.head_count", config.num_attention_heads),
        ("attention.head_count_kv", config.kv_heads()),
        ("attention.key_length", config.head_size()),
        ("attention.value_length", config.head_size()),
        ("rope.dimension_count", config.head_size()),
    ];
    let mut own = config.rope.metadata();
    own.push(("attention.layer_norm_rms_epsilon", Value::F32(config.rms_norm_eps as f32)));
    for (key, count) in counts {
        let count =
            count.try_into().with_context(|| format!("GGUF cannot hold a {key} of {count}"))?;
        own.push((key, Value::U32(count)));
    }
    let general = [("architecture", kind), ("type", "model"), ("name", name)]
        .map(|(key, text)| (format!("general.{key}"), Value::String(text.to_owned())));
    Ok(own
        .into_iter()
        .map(|(key, value)| (format!("{kind}.{key}"), value))
        .chain(general)
        .collect())
}

/// llama.cpp needs vectors in f32, and has none of bitsandbytes' formats.
fn entry(source: &Entry) -> Result<Entry> {
    let renamed = source.name.rsplit_once('.').and_then(|(layer, part)| {
        Some(format!(
            "{}.{part}",
            names::to_gguf(layer).filter(|_| ["weight", "bias"].contains(&part))?
        ))
    });
    let name = renamed
        .with_context(|| format!("this example has no use for the tensor {:?}", source.name))?;
    let stored = match source.stored {
        Stored::Format(format @ (Format::F16 | Format::BF16)) if source.shape.len() > 1 => format,
        _ => Format::F32,
    };
    Ok(Entry::new(name, source.shape.clone(), stored))
}

fn bytes(
    checkpoint: &Checkpoint,
    config: &Config,
    source: &Entry,
    entry: &Entry,
) -> Result<Vec<u8>> {
    let bytes = match source.stored == entry.stored {
        true => checkpoint.read_bytes(&source.name)?,
        false => checkpoint.read_floats(&source.name)?.as_bytes().to_vec(),
    };
    if config.is_qwen2 || ![".attn_q.", ".attn_k."].iter().any(|part| entry.name.contains(part)) {
        return Ok(bytes);
    }
    // transformers turns a head's first half with its second, and llama.cpp turns neighbours.
    let (size, rows) = (config.head_size(), entry.shape.first().copied().unwrap_or(0));
    ensure!(
        !bytes.is_empty() && rows > 0 && rows.is_multiple_of(size),
        "{:?} is not made of heads of {size}",
        source.name
    );
    let rows: Vec<_> = bytes.chunks(bytes.len() / rows).collect();
    let paired = rows
        .chunks(size)
        .flat_map(|head| (0..size).map(move |at| head[at % 2 * (size / 2) + at / 2]));
    Ok(paired.flatten().copied().collect())
}
