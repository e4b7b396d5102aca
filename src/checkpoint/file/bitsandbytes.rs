//! The 4-bit weights of bitsandbytes, each of which is several tensors of a safetensors file.

use std::collections::HashMap;

use burn::tensor::DType;
use burn_quant_kernels::format::absmax::{DYNAMIC_LEVELS, NESTED_BLOCK, float_at};
use burn_quant_kernels::format::{Absmax, AbsmaxLayout};
use serde::{Deserialize, Serialize};

use super::entry::Extent;
use super::{Checkpoint, Entry, Stored};
use crate::{Error, Format, Result};

const STATE: &str = ".quant_state.bitsandbytes__";
const MAX_STATE: usize = 4096;
/// A state is padded to this when written, since its length is needed before its offset is known.
const STATE_BYTES: usize = 256;

#[derive(Deserialize, Serialize)]
struct State {
    quant_type: String,
    blocksize: usize,
    dtype: String,
    shape: Vec<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nested_blocksize: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nested_dtype: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nested_offset: Option<f32>,
}

fn invalid(problem: String) -> Error {
    Error::InvalidData(problem)
}

fn layout(entry: &Entry) -> Option<AbsmaxLayout> {
    let (Format::Absmax(format), [rows, cols]) = (entry.stored.format()?, entry.matrix()) else {
        return None;
    };
    Some(AbsmaxLayout::new(format, &[rows, cols]))
}

/// The tensors that stand for a weight, if it is one of this kind: codes, scales, tables and state.
pub(crate) fn parts(entry: &Entry) -> Option<Vec<Entry>> {
    let layout = layout(entry)?;
    let part = |suffix: &str, len: usize, dtype: DType| {
        Entry::new(format!("{}{suffix}", entry.name), vec![len], dtype)
    };
    let mut parts = vec![Entry::new(&entry.name, vec![layout.file_code_bytes(), 1], DType::U8)];
    if layout.format.is_double() {
        parts.push(part(".absmax", layout.blocks(), DType::U8));
        parts.push(part(".nested_absmax", layout.blocks().div_ceil(NESTED_BLOCK), DType::F32));
        parts.push(part(".nested_quant_map", 256, DType::F32));
    } else {
        parts.push(part(".absmax", layout.blocks(), DType::F32));
    }
    parts.push(part(".quant_map", 16, DType::F32));
    parts.push(part(
        &format!("{STATE}{}", layout.format.bitsandbytes_name()?),
        STATE_BYTES,
        DType::U8,
    ));
    Some(parts)
}

/// Lists each weight as one entry in its own shape and format, whose extents are those of its [`parts`].
pub(crate) fn join_companions(checkpoint: &mut Checkpoint) -> Result<()> {
    let Checkpoint { entries, extents, files, .. } = checkpoint;
    let by_name: HashMap<_, _> =
        entries.iter().enumerate().map(|(index, entry)| (entry.name.clone(), index)).collect();
    let mut companions = Vec::new();
    for index in 0..entries.len() {
        let Some((name, _)) = entries[index].name.rsplit_once(STATE) else { continue };
        let Extent { file, offset, len } = extents[index][0];
        let join = || {
            let state = read_state(
                &entries[index].name,
                &files[file].read_some(offset, len.min(MAX_STATE))?,
            )?;
            let entry = state.entry(name)?;
            let parts = parts(&entry)
                .ok_or_else(|| invalid(format!("bitsandbytes has no {}", entry.stored)))?;
            let find = |(place, part): (usize, &Entry)| {
                let &found = by_name
                    .get(&part.name)
                    .ok_or_else(|| invalid(format!("its companion {:?} is missing", part.name)))?;
                // Codes may be held in any type, and a state has any length.
                let (own, fits) = (&entries[found], |own: &Entry| {
                    place + 1 == parts.len()
                        || own.bytes() == part.bytes() && (place == 0 || own.stored == part.stored)
                });
                match own.stored.dtype().is_some() && fits(own) {
                    true => Ok(found),
                    false => Err(invalid(format!(
                        "its companion {:?} is {} of shape {:?}, and should be {} of shape {:?}",
                        own.name, own.stored, own.shape, part.stored, part.shape
                    ))),
                }
            };
            Ok((parts.iter().enumerate().map(find).collect::<Result<Vec<_>>>()?, entry))
        };
        let (found, entry) = join().map_err(|error: Error| error.in_tensor(name))?;
        extents[found[0]] = found.iter().map(|&part| extents[part][0]).collect();
        entries[found[0]] = entry;
        companions.extend(&found[1..]);
    }
    checkpoint.forget(&companions);

    let stateless = |entry: &Entry| {
        Some(
            entry
                .name
                .strip_suffix(".quant_map")
                .filter(|name| by_name.contains_key(&format!("{name}.absmax")))?
                .to_owned(),
        )
    };
    match checkpoint.entries.iter().find_map(stateless) {
        Some(name) => Err(invalid(format!(
            "its companion {:?}, or that for fp4, is missing",
            format!("{name}{STATE}nf4")
        ))
        .in_tensor(&name)),
        None => Ok(()),
    }
}

fn read_state(name: &str, bytes: &[u8]) -> Result<State> {
    serde_json::from_slice(bytes)
        .map_err(|error| invalid(format!("its companion {name:?} is damaged: {error}")))
}

impl State {
    fn entry(&self, name: &str) -> Result<Entry> {
        let format = match self.quant_type.as_str() {
            "nf4" => Absmax::NF4,
            "fp4" => Absmax::FP4,
            other => {
                return Err(invalid(format!("its quant_state has the unknown type {other:?}")));
            }
        }
        .with_block(self.blocksize)?;
        let format = match (self.nested_blocksize, self.nested_offset) {
            (None, None) => format,
            (Some(NESTED_BLOCK), Some(_)) => format.with_double_quantization(),
            _ => {
                return Err(invalid(format!(
                    "its quant_state must have a nested_offset and a nested_blocksize of \
                     {NESTED_BLOCK}, or neither"
                )));
            }
        };
        let entry = Entry::new(name, self.shape.clone(), Stored::Format(format.into()));
        entry.check_shape().map(|()| entry)
    }
}

/// The bytes of a weight as [`QTensor::from_bytes`](crate::QTensor::from_bytes) takes them, from those of its [`parts`].
pub(crate) fn assemble(entry: &Entry, mut bytes: Vec<Vec<u8>>) -> Result<Vec<u8>> {
    let (layout, parts) = layout(entry).zip(parts(entry)).expect("the entry was joined from parts");
    let last = parts.len() - 1;
    let levels: &[u8] = bytemuck::cast_slice(layout.format.levels().table());
    for (place, table) in [(last - 1, levels), (last - 2, DYNAMIC_LEVELS)]
        .into_iter()
        .take(1 + usize::from(layout.format.is_double()))
    {
        if !(0..table.len() / 4)
            .all(|code| (float_at(&bytes[place], code) - float_at(table, code)).abs() <= 1e-6)
        {
            return Err(invalid(format!(
                "its companion {:?} does not hold the standard levels",
                parts[place].name
            )));
        }
    }
    let mut whole = core::mem::take(&mut bytes[0]);
    whole.extend(&bytes[1]);
    if layout.format.is_double() {
        whole.resize(layout.file_code_bytes() + layout.blocks().next_multiple_of(4), 0);
        whole.extend(&bytes[2]);
        whole.extend(
            read_state(&parts[last].name, &bytes[last])?
                .nested_offset
                .unwrap_or(f32::NAN)
                .to_le_bytes(),
        );
    }
    Ok(whole)
}

/// The inverse of [`assemble`].
pub(crate) fn take_apart(entry: &Entry, bytes: &[u8]) -> Vec<Vec<u8>> {
    let layout = layout(entry).expect("the entry has parts");
    let (format, (codes, numbers)) = (layout.format, bytes.split_at(layout.file_code_bytes()));
    let scales = layout.numbers(numbers).0;
    let state = State {
        quant_type: format.bitsandbytes_name().unwrap_or_default().to_owned(),
        blocksize: format.block().map_or(0, usize::from),
        dtype: "float32".to_owned(),
        shape: entry.shape.clone(),
        nested_blocksize: format.is_double().then_some(NESTED_BLOCK),
        nested_dtype: format.is_double().then(|| "float32".to_owned()),
        nested_offset: scales.offset,
    };
    let state =
        format!("{:STATE_BYTES$}", serde_json::to_string(&state).expect("a state is valid JSON"));
    let scales = match format.is_double() {
        true => vec![
            &scales.codes[..layout.blocks()],
            &scales.floats[..scales.floats.len() - 4],
            DYNAMIC_LEVELS,
        ],
        false => vec![scales.floats],
    };
    [vec![codes], scales, vec![bytemuck::cast_slice(format.levels().table()), state.as_bytes()]]
        .concat()
        .into_iter()
        .map(<[u8]>::to_vec)
        .collect()
}
