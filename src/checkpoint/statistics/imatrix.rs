//! llama.cpp's importance matrices: the sum of each input's squares, for each weight.
//!
//! In GGUF a weight has `NAME.in_sum2` and `NAME.counts`, with a row for each expert. The older
//! format is a number of entries, and for each a name, a number of calls and the sums, with every
//! length an i32 before what it counts.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use burn_quant_kernels::calibration::LayerStatistics;
use bytemuck::{cast_slice, pod_collect_to_vec};
use indexmap::IndexMap;

use super::{Layers, damaged, floats};
use crate::calibration::expert_of;
use crate::checkpoint::file::{Array, Checkpoint, Entry, Metadata, Value, Writer};
use crate::{Error, Format, Result, Statistics};

const SUMS: &str = ".in_sum2";
const COUNTS: &str = ".counts";
/// llama.cpp reports the tokens as chunks of this many.
const CHUNK: u64 = 512;

fn layer(name: &str, squares: Vec<f32>, count: u64) -> (Vec<String>, Arc<LayerStatistics>) {
    let path = name.strip_suffix(".weight").unwrap_or(name).to_owned();
    (vec![path], Arc::new(LayerStatistics::of_squares(squares, count)))
}

impl Statistics {
    /// Writes the inputs' squares as an importance matrix that `llama-quantize --imatrix` reads. The
    /// paths must be [renamed](Statistics::renamed) to GGUF's first, such as `blk.0.attn_q`,
    /// or `blk.0.ffn_up_exps.7` for an expert.
    ///
    /// A table with a tied head goes under both paths. `source` says what the inputs were.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. What is at `path` is then unchanged.
    pub fn save_imatrix(&self, path: impl AsRef<Path>, source: &str) -> Result<()> {
        // A weight has a row for each of its experts, in their order.
        let mut weights: IndexMap<&str, BTreeMap<usize, &LayerStatistics>> = IndexMap::new();
        for (paths, layer) in self.layers() {
            for path in paths {
                let (name, expert) = expert_of(path)
                    .filter(|(stack, _)| stack.ends_with("exps"))
                    .unwrap_or((path, 0));
                weights.entry(name).or_default().insert(expert, layer);
            }
        }
        weights.retain(|_, rows| rows.values().any(|row| row.count > 0));
        let mut entries = Vec::new();
        for (name, rows) in &weights {
            let inputs = rows.values().map(|row| row.squares.len()).max().unwrap_or(0);
            if !rows
                .iter()
                .zip(0..)
                .all(|((&expert, row), at)| expert == at && row.squares.len() == inputs)
            {
                return Err(damaged("its experts are not all there, or differ in their inputs")
                    .in_layer(name));
            }
            entries.extend([(SUMS, inputs), (COUNTS, 1)].map(|(part, len)| {
                Entry::new(format!("{name}.weight{part}"), vec![rows.len(), len], Format::F32)
            }));
        }
        let chunks = self.layers().iter().map(|(_, layer)| layer.count.div_ceil(CHUNK)).max();
        let metadata = [
            ("general.type", Value::String("imatrix".to_owned())),
            ("imatrix.datasets", Value::Array(Array::String(vec![source.to_owned()]))),
            ("imatrix.chunk_count", Value::U32(chunks.unwrap_or(0) as u32)),
            ("imatrix.chunk_size", Value::U32(CHUNK as u32)),
        ];
        let metadata = Metadata::from(metadata.map(|(key, value)| (key.to_owned(), value)));
        let mut writer = Writer::gguf(path, &metadata, entries)?;
        for rows in weights.values() {
            let sums = Vec::from_iter(rows.values().flat_map(|row| &row.squares).copied());
            writer.write(cast_slice(&sums))?;
            writer.write(cast_slice(&Vec::from_iter(rows.values().map(|row| row.count as f32))))?;
        }
        writer.finish()
    }
}

pub fn read(file: &Checkpoint) -> Result<Layers> {
    let mut layers = Vec::new();
    for entry in file.tensors() {
        let Some(name) = entry.name.strip_suffix(SUMS) else { continue };
        let (sums, counts) =
            (floats(file, &entry.name)?, floats(file, &format!("{name}{COUNTS}"))?);
        if sums.is_empty() || !sums.len().is_multiple_of(counts.len()) {
            return Err(damaged("its sums do not fit its counts").in_layer(name));
        }
        let stack = name.strip_suffix(".weight").unwrap_or(name);
        for (expert, (sums, &count)) in
            sums.chunks(sums.len() / counts.len()).zip(&counts).enumerate()
        {
            let name = if counts.len() > 1 { &format!("{stack}.{expert}") } else { name };
            layers.push(layer(name, sums.to_vec(), count as u64));
        }
    }
    match layers.is_empty() {
        true => Err(damaged("it is GGUF, but no importance matrix")),
        false => Ok(layers),
    }
}

/// Gives `None` for a file that does not start as this format does: with two small numbers.
pub fn read_legacy(path: &Path) -> Result<Option<Layers>> {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(8).read_to_end(&mut start));
    read.map_err(|error| Error::io(path, error))?;
    let [_, _, 0, 0, 1..=255, 0, 0, 0] = start[..] else { return Ok(None) };

    let bytes = fs::read(path).map_err(|error| Error::io(path, error))?;
    let rest = &mut &bytes[..];
    let number =
        |rest: &mut &[u8]| Some(u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?) as usize);
    let entry = |rest: &mut &[u8]| {
        let name = number(rest).and_then(|len| str::from_utf8(rest.split_off(..len)?).ok())?;
        let (calls, len) = (number(rest)?, number(rest).filter(|&len| len > 0)?);
        Some(layer(name, pod_collect_to_vec(rest.split_off(..len.checked_mul(4)?)?), calls as u64))
    };
    let layers =
        number(rest).and_then(|count| (0..count).map(|_| entry(rest)).collect::<Option<Layers>>());
    match layers.filter(|layers| !layers.is_empty()) {
        None => Err(Error::file(path, "it is an importance matrix that is damaged or cut short")),
        layers => Ok(layers),
    }
}
