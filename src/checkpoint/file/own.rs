//! A safetensors file for this crate alone, in which a tensor may have any format.
//!
//! Such a tensor is a vector of bytes, and one key of the metadata says what all of them are.

use std::collections::BTreeMap;

use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use super::{Checkpoint, Entry, Metadata, Value, filters};
use crate::{Error, Format, Result};

pub const KEY: &str = "burn_quant.packed";
const VERSION: u64 = 1;

#[derive(Deserialize, Serialize)]
struct Listing<T> {
    version: u64,
    tensors: T,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Packed {
    format: Format,
    shape: Vec<usize>,
    /// The shape of the filters that a matrix stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    filters: Option<Vec<u64>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    scales: Vec<f32>,
}

/// No less than what an entry adds to the header, whatever format it gets.
pub fn header_bytes(entry: &Entry) -> usize {
    let text = |value: serde_json::Value| value.to_string().len();
    let (name, shape) = (text(entry.name.as_str().into()), text(entry.shape.clone().into()));
    name + shape
        + 80
        + if entry.shape.len() > 1 { 2 * name + shape + 80 + 16 * entry.scales().len() } else { 0 }
}

/// The entries as the file has them. The metadata gains what they were.
pub fn as_bytes(entries: &[Entry], metadata: &mut Metadata) -> Vec<Entry> {
    let mut tensors = BTreeMap::new();
    let listed = |entry: &Entry| match (entry.stored.format(), entry.bytes()) {
        (Some(format), Some(bytes)) if entry.dtype().is_none() => {
            let (shape, scales) = (entry.shape.clone(), entry.scales().to_vec());
            tensors.insert(
                entry.name.clone(),
                Packed { format, shape, filters: filters::take_shape(entry, metadata), scales },
            );
            Entry::new(&entry.name, vec![bytes], DType::U8)
        }
        _ => entry.clone(),
    };
    let entries = entries.iter().map(listed).collect();
    let listing =
        serde_json::to_string(&Listing { version: VERSION, tensors }).expect("it is plain data");
    metadata.insert(KEY.to_owned(), Value::String(listing));
    entries
}

impl Checkpoint {
    /// Lists each packed tensor as what it is, if the file is of this kind.
    pub(super) fn join_own(&mut self) -> Result<()> {
        let Some(Value::String(text)) = self.metadata.remove(KEY) else { return Ok(()) };
        self.is_own = true;
        let listing: Listing<serde_json::Value> = serde_json::from_str(&text).map_err(|error| {
            self.files[0].refuse(format!("its list of packed tensors is damaged: {error}"))
        })?;
        let (VERSION, serde_json::Value::Object(tensors)) = (listing.version, listing.tensors)
        else {
            return Err(self.files[0].refuse(format!("its list of packed tensors has version {}, and this release reads lists of version {VERSION}", listing.version)));
        };
        for (name, packed) in tensors {
            let index = self.index(&name)?;
            self.join_packed(index, packed)
                .map_err(|error| self.files[0].refuse(error.in_tensor(&name)))?;
        }
        Ok(())
    }

    fn join_packed(&mut self, index: usize, packed: serde_json::Value) -> Result<()> {
        let Packed { format, shape, filters, scales } = serde_json::from_value(packed)
            .map_err(|error| Error::InvalidData(error.to_string()))?;
        let mut entry = Entry::new(&self.entries[index].name, shape, format);
        let (expected, found) = (entry.stored.bytes(&entry.shape)?, self.extents[index][0].len);
        if expected != found || self.entries[index].stored != DType::U8.into() {
            return Err(Error::byte_length(format, entry.shape, expected, found));
        }
        let fits = scales.len() <= 1 || entry.shape.len() > 1 && scales.len() == entry.shape[0];
        if !(fits && scales.iter().all(|scale| scale.is_finite())) {
            return Err(Error::InvalidData("its scales are damaged".to_owned()));
        }
        entry.set_scales(&scales);
        filters.into_iter().for_each(|shape| filters::set_shape(&entry, shape, &mut self.metadata));
        self.entries[index] = entry;
        Ok(())
    }
}
