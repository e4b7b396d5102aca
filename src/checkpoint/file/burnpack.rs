//! The header of a burnpack file. Burn's reader does not say where a tensor's bytes lie.

use std::collections::BTreeMap;

use burn::store::burn_pack as pack;
use burn::tensor::{BoolStore, DType};
use serde::Deserialize;

use super::handle::Handle;
use super::header::Header;
use super::{Entry, Value};
use crate::Result;

pub const MAGIC: [u8; 4] = pack::MAGIC_NUMBER.to_le_bytes();

#[derive(Deserialize)]
struct Contents {
    tensors: BTreeMap<String, Item>,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Item {
    dtype: DType,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

pub fn read_header(file: &Handle) -> Result<Header> {
    let pack::Header { version, metadata_size: len, .. } =
        pack::Header::from_bytes(&file.read_some(0, pack::HEADER_SIZE)?)
            .map_err(|error| file.refuse(error))?;
    if version > pack::FORMAT_VERSION || len > pack::MAX_METADATA_SIZE {
        return Err(file.refuse(format!(
            "it is burnpack version {version} with a header of {len} bytes, \
             which Burn does not read"
        )));
    }
    let bytes = file.read_some(pack::HEADER_SIZE as u64, len as usize)?;
    let Contents { tensors, metadata } = ciborium::from_reader(&bytes[..])
        .map_err(|error| file.refuse(format!("its header is cut short or damaged: {error}")))?;
    let data = pack::aligned_data_section_start(len as usize) as u64;
    let tensor = |(name, Item { dtype, shape, data_offsets: (start, end) }): (String, Item)| {
        let is_bytes = dtype.is_bool() && dtype.size() == 1;
        let entry =
            Entry::new(name, shape, if is_bytes { DType::Bool(BoolStore::Native) } else { dtype });
        let bytes = entry
            .stored
            .bytes(&entry.shape)
            .map_err(|error| file.refuse(error.in_tensor(&entry.name)))?;
        if end.checked_sub(start) != Some(bytes as u64) {
            return Err(file.refuse(format!(
                "tensor {:?} takes {bytes} bytes, and is given those from {start} to {end}",
                entry.name
            )));
        }
        Ok((entry, data.saturating_add(start)))
    };
    Ok(Header {
        len: (pack::HEADER_SIZE + bytes.len()) as u64,
        metadata: metadata.into_iter().map(|(key, text)| (key, Value::String(text))).collect(),
        tensors: tensors.into_iter().map(tensor).collect::<Result<_>>()?,
    })
}
