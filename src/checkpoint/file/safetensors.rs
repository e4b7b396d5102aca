//! The header of a safetensors file, and the index of a sharded one.
//!
//! The safetensors crate wants the whole file in memory, refuses a type that it does not know, and
//! lets the second of two equal names win.

use core::fmt;
use std::collections::BTreeMap;
use std::path::{Component, Path};

use burn::tensor::{BoolStore, DType};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};

use super::handle::Handle;
use super::header::{Header, MAX_TENSORS};
use super::{Entry, Metadata, Stored, Value};
use crate::{Format, Result};

const MAX_HEADER: u64 = 100 << 20;
const MAX_RANK: usize = 8;
const METADATA: &str = "__metadata__";

fn types() -> impl Iterator<Item = Stored> {
    use DType::*;
    let float8 = [Format::F8_E4M3].iter().chain(Format::OUTSIDE_GGUF).map(|&format| format.into());
    [F32, F16, BF16, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool(BoolStore::Native)]
        .into_iter()
        .map(Stored::from)
        .chain(float8)
}

#[derive(Deserialize, Serialize)]
struct Item {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// A header's tensors with any duplicates, which a map would hide.
#[derive(Default)]
struct Items {
    metadata: Option<BTreeMap<String, String>>,
    tensors: Vec<(String, Item)>,
}

impl<'de> Visitor<'de> for Items {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            match name.as_str() {
                METADATA => self.metadata = map.next_value()?,
                _ if self.tensors.len() == MAX_TENSORS => {
                    return Err(serde::de::Error::custom(format!(
                        "there are more than {MAX_TENSORS} tensors"
                    )));
                }
                _ => self.tensors.push((name, map.next_value()?)),
            }
        }
        Ok(self)
    }
}

/// The file starts with eight bytes and a brace.
pub fn read_header(file: &Handle) -> Result<Header> {
    let len: u64 = bytemuck::pod_read_unaligned(&file.read_some(0, 8)?);
    if len > file.len - 8 {
        return Err(file.refuse(format!(
            "it is cut short or damaged: it claims a header of {len} bytes, and has {}",
            file.len
        )));
    }
    if len > MAX_HEADER {
        return Err(
            file.refuse(format!("its header has {len} bytes, and the limit is {MAX_HEADER}"))
        );
    }
    let text = file.read_some(8, len as usize)?;
    let mut json = serde_json::Deserializer::from_slice(&text);
    let items = json.deserialize_map(Items::default()).and_then(|items| json.end().map(|()| items));
    let items = items.map_err(|error| file.refuse(format!("its header is damaged: {error}")))?;
    let tensor = |(name, Item { dtype, shape, data_offsets: [start, end] }): (String, Item)| {
        let stored =
            types().find(|known| known.to_string() == dtype).unwrap_or(Stored::Unknown(dtype));
        let entry = Entry::new(name, shape, stored);
        entry.check_shape().map_err(|error| file.refuse(error))?;
        let problem = match entry.bytes() {
            _ if entry.shape.len() > MAX_RANK => {
                format!("has {} axes, and the limit is {MAX_RANK}", entry.shape.len())
            }
            Some(bytes) if end.checked_sub(start) != Some(bytes as u64) => {
                format!("takes {bytes} bytes, and is given those from {start} to {end}")
            }
            _ if end > file.len - 8 - len => {
                format!("ends beyond the file's {} bytes, so the file is cut short", file.len)
            }
            _ => return Ok((entry, start.saturating_add(8 + len))),
        };
        Err(file.refuse(format!("tensor {:?} {problem}", entry.name)))
    };
    let metadata = items
        .metadata
        .into_iter()
        .flatten()
        .map(|(key, text)| (key, Value::String(text)))
        .collect();
    Ok(Header {
        len: 8 + len,
        metadata,
        tensors: items.tensors.into_iter().map(tensor).collect::<Result<_>>()?,
    })
}

/// The shard that holds each tensor.
pub fn read_index(file: &Handle) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if file.len > MAX_HEADER {
        return Err(file.refuse(format!(
            "it has {} bytes, and the limit for an index is {MAX_HEADER}",
            file.len
        )));
    }
    let text = file.read_some(0, file.len as usize)?;
    let index: Index = serde_json::from_slice(
        text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text),
    )
    .map_err(|error| file.refuse(format!("it is no index of safetensors shards: {error}")))?;
    let stays = |shard: &&String| {
        !shard.contains('\\')
            && Path::new(shard)
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    };
    match index.weight_map.values().find(|shard| !stays(shard)) {
        Some(shard) => {
            Err(file.refuse(format!("it names the shard {shard:?}, which is outside its folder")))
        }
        None => Ok(index.weight_map),
    }
}

/// The header, where each tensor starts, and the file's length.
pub fn header(metadata: &Metadata, entries: &[Entry]) -> Result<(Vec<u8>, Vec<u64>, u64), String> {
    // The format allows no gaps, so wider types go first to stay aligned.
    let mut order: Vec<_> = (0..entries.len()).collect();
    order.sort_by_key(|&index| {
        core::cmp::Reverse(entries[index].stored.dtype().map(|dtype| dtype.size()))
    });
    let mut json = serde_json::json!({ METADATA: { "format": "pt" } });
    for (key, value) in metadata {
        let text = value
            .as_str()
            .ok_or_else(|| format!("safetensors cannot hold the key {key:?}, which is no text"))?;
        json[METADATA][key] = text.into();
    }
    let (mut offsets, mut end) = (vec![0; entries.len()], 0);
    for index in order {
        let entry @ Entry { name, shape, stored, .. } = &entries[index];
        let bytes = entry.bytes().filter(|_| {
            types().any(|known| known == *stored) && name != METADATA && shape.len() <= MAX_RANK
        });
        let bytes = bytes.ok_or_else(|| {
            format!("safetensors cannot hold tensor {name:?}, which is {stored} of shape {shape:?}")
        })?;
        (offsets[index], end) = (end, end + bytes as u64);
        json[name] = serde_json::json!(Item {
            dtype: stored.to_string(),
            shape: shape.clone(),
            data_offsets: [offsets[index], end]
        });
    }
    let mut text = json.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    let start = 8 + text.len() as u64;
    Ok((
        [&(start - 8).to_le_bytes()[..], &text].concat(),
        offsets.iter().map(|offset| start + offset).collect(),
        start + end,
    ))
}
