//! A convolution's weight in GGUF, whose blocks cannot cross the short last axis of a filter.
//!
//! It is stored as a matrix with a row for each position of its first axis. A key has its own shape.

use super::{Array, Checkpoint, Entry, Metadata, Value};
use crate::{Error, Result};

/// The tensor's name follows. The number is the convention's version.
const SHAPE_KEY: &str = "burn_quant.filters.1.";

/// The shortest of GGUF's blocks.
pub const BLOCK: usize = 32;

fn shape_key(entry: &Entry) -> String {
    format!("{SHAPE_KEY}{}", entry.name)
}

pub fn is_shape_key(key: &str) -> bool {
    key.starts_with(SHAPE_KEY)
}

/// Takes the shape of an entry's filters out of the metadata.
pub fn take_shape(entry: &Entry, metadata: &mut Metadata) -> Option<Vec<u64>> {
    if let Value::Array(Array::U64(shape)) = metadata.remove(&shape_key(entry))? {
        Some(shape)
    } else {
        None
    }
}

pub fn set_shape(entry: &Entry, shape: Vec<u64>, metadata: &mut Metadata) {
    metadata.insert(shape_key(entry), Value::Array(Array::U64(shape)));
}

/// Gives an entry the shape of its filters again.
pub fn restore_shape(entry: &mut Entry, metadata: &mut Metadata) {
    if let Some(shape) = take_shape(entry, metadata) {
        entry.shape = shape.iter().map(|&len| len as usize).collect();
    }
}

impl Checkpoint {
    /// The shape of the filters that a matrix stands for.
    pub(crate) fn filter_shape(&self, entry: &Entry) -> Result<Option<Vec<usize>>> {
        let Some(value) = self.metadata().get(&shape_key(entry)) else {
            return Ok(None);
        };
        let fits = |shape: &[u64]| {
            let cols = shape.iter().skip(1).try_fold(1u64, |cols, &len| cols.checked_mul(len));
            shape.len() > 2
                && entry.shape.iter().map(|&len| Some(len as u64)).eq([Some(shape[0]), cols])
                && !shape.contains(&0)
        };
        match value {
            Value::Array(Array::U64(shape)) if fits(shape) => {
                Ok(Some(shape.iter().map(|&len| len as usize).collect()))
            }
            _ => Err(Error::InvalidData(format!(
                "the shape of its filters does not fit {:?}",
                entry.shape
            ))
            .in_tensor(&entry.name)),
        }
    }

    /// The same bytes, with each convolution's weight listed as a matrix if its rows are then a multiple of `unit`.
    ///
    /// A file that names an architecture is for a runtime with rules of its own, and stays as it is.
    pub(crate) fn with_filters_as_matrices(&self, unit: usize) -> Self {
        let mut flat = self.clone();
        for (index, entry) in self
            .entries
            .iter()
            .enumerate()
            .filter(|_| !self.metadata().contains_key("general.architecture"))
        {
            // A stack of experts has three axes too, and a long last one.
            let is_filter =
                matches!(entry.shape[..], [_, _, 1..BLOCK] | [_, _, _, _] | [_, _, _, _, _])
                    && entry.shape[1] > 1
                    && !entry.shape.contains(&0);
            let is_plain = entry.stored.is_float()
                && entry.dtype().is_some()
                && !entry.is_turned()
                && !self.is_assembled(entry);
            if !(is_filter && is_plain && entry.name.ends_with("weight") && entry.bytes().is_some())
            {
                continue;
            }
            let cols = entry.values() / entry.shape[0];
            if cols.is_multiple_of(unit) {
                set_shape(
                    entry,
                    entry.shape.iter().map(|&len| len as u64).collect(),
                    &mut flat.metadata,
                );
                flat.entries[index].shape = vec![entry.shape[0], cols];
            }
        }
        flat
    }
}
