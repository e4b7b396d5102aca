//! The header of a GGUF file.

mod read;
mod write;

use burn::tensor::DType;

pub(crate) use read::read_header;
pub(crate) use write::header;

use super::{Metadata, Stored, Value};
use crate::Format;

pub const MAGIC: &[u8] = b"GGUF";
const MAX_RANK: usize = 4;
const MAX_NESTING: usize = 8;

const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// Every type that a tensor can be read in, with its number.
fn types() -> impl Iterator<Item = (u32, Stored)> {
    let others =
        (24..).zip([DType::I8, DType::I16, DType::I32, DType::I64, DType::F64].map(Stored::Other));
    Format::GGUF.iter().filter_map(|&format| Some((format.gguf_id()?, format.into()))).chain(others)
}

fn alignment(metadata: &Metadata) -> Result<u64, String> {
    let given = metadata.get("general.alignment");
    let alignment = given
        .map_or(Some(32), Value::as_usize)
        .filter(|bytes| (1..=u32::MAX as usize).contains(bytes));
    alignment
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "its general.alignment is not a positive 32-bit integer".to_owned())
}

fn check_rows(entry: &super::Entry) -> Result<(), String> {
    match entry.stored.format().and_then(Format::row_block) {
        Some(block) if !entry.matrix()[1].is_multiple_of(block) => Err(format!(
            "tensor {:?} has rows of {}, which {}'s block of {block} does not divide",
            entry.name,
            entry.matrix()[1],
            entry.stored
        )),
        _ => Ok(()),
    }
}
