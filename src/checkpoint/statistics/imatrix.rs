//! llama.cpp's importance matrices: the sum of each input's squares, for each weight.
//!
//! In GGUF a weight has `NAME.in_sum2` and `NAME.counts`, with a row for each expert. The older
//! format is a number of entries, and for each a name, a number of calls and the sums, with every
//! length an i32 before what it counts.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use bytemuck::{bytes_of, cast_slice, pod_collect_to_vec};

use super::{Layers, damaged, floats};
use crate::calibration::LayerStatistics;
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
    /// paths must be [renamed](Statistics::renamed) to GGUF's first, such as `blk.0.attn_q`.
    ///
    /// A table with a tied head goes under both paths. `source` says what the inputs were.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. What is at `path` is then unchanged.
    pub fn save_imatrix(&self, path: impl AsRef<Path>, source: &str) -> Result<()> {
        let ran = self.layers().iter().filter(|(_, layer)| layer.count > 0);
        let named = ran.flat_map(|(paths, layer)| paths.iter().map(move |path| (path, layer)));
        let entries = named.clone().flat_map(|(path, layer)| {
            [(SUMS, layer.squares.len()), (COUNTS, 1)].map(|(part, len)| {
                Entry::new(format!("{path}.weight{part}"), vec![1, len], Format::F32)
            })
        });
        let chunks = named.clone().map(|(_, layer)| layer.count.div_ceil(CHUNK)).max();
        let metadata = [
            ("general.type", Value::String("imatrix".to_owned())),
            ("imatrix.datasets", Value::Array(Array::String(vec![source.to_owned()]))),
            ("imatrix.chunk_count", Value::U32(chunks.unwrap_or(0) as u32)),
            ("imatrix.chunk_size", Value::U32(CHUNK as u32)),
        ];
        let metadata = Metadata::from(metadata.map(|(key, value)| (key.to_owned(), value)));
        let mut writer = Writer::gguf(path, &metadata, entries.collect())?;
        for (_, layer) in named {
            writer.write(cast_slice(&layer.squares))?;
            writer.write(bytes_of(&(layer.count as f32)))?;
        }
        writer.finish()
    }
}

/// The experts of a mixture count as one layer.
pub fn read(file: &Checkpoint) -> Result<Layers> {
    let mut layers = Vec::new();
    for entry in file.tensors() {
        let Some(name) = entry.name.strip_suffix(SUMS) else { continue };
        let (sums, counts) =
            (floats(file, &entry.name)?, floats(file, &format!("{name}{COUNTS}"))?);
        if sums.is_empty() || !sums.len().is_multiple_of(counts.len()) {
            return Err(damaged("its sums do not fit its counts").in_layer(name));
        }
        let inputs = sums.len() / counts.len();
        let squares = (0..inputs).map(|input| sums[input..].iter().step_by(inputs).sum()).collect();
        layers.push(layer(name, squares, counts.iter().sum::<f32>() as u64));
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
