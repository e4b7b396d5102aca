//! [`Statistics`] as a safetensors file. `docs/stored.md` has its format.

mod imatrix;

use std::path::Path;
use std::sync::Arc;

use burn_quant_kernels::calibration::{HeldOut, LayerStatistics, Moments, Store};
use bytemuck::cast_slice;
use serde::{Deserialize, Serialize};

use super::file::{Checkpoint, Entry, Metadata, Value, Writer};
use crate::{Error, Format, Result, Statistics};

const VERSION: &str = "2";
const VERSION_KEY: &str = "burn_quant.statistics.version";
const LAYERS_KEY: &str = "burn_quant.statistics.layers";
const SIDES: [&str; 2] = ["inputs", "outputs"];

/// What the metadata says of a weight. Its tensors' names start with its index.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Described {
    paths: Vec<String>,
    count: u64,
    input_span: usize,
    output_span: Option<usize>,
}

fn sides(layer: &LayerStatistics) -> impl Iterator<Item = (&str, &Moments)> {
    SIDES.into_iter().zip([&layer.inputs].into_iter().chain(&layer.outputs))
}

impl Statistics {
    /// Writes all of them, one matrix at a time.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. What is at `path` is then unchanged.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (mut described, mut entries) = (Vec::new(), Vec::new());
        for (index, (paths, layer)) in self.layers().iter().enumerate() {
            let (input_span, output_span) =
                (layer.inputs.span, layer.outputs.as_ref().map(|side| side.span));
            described.push(Described {
                paths: paths.clone(),
                count: layer.count,
                input_span,
                output_span,
            });
            let mut add = |name: &str, len| {
                entries.push(Entry::new(format!("{index}.{name}"), vec![len], Format::F32))
            };
            add("squares", layer.squares.len());
            add("fingerprint", layer.fingerprint.len());
            add("held_out", layer.held_out.count * layer.squares.len());
            for (side, moments) in sides(layer) {
                add(&format!("{side}.diagonal"), moments.len());
                add(
                    &format!("{side}.products"),
                    Moments::products_len(moments.len(), moments.span),
                );
            }
        }
        let described = serde_json::to_string(&described).expect("it is valid JSON");
        let metadata = [(VERSION_KEY, VERSION.to_owned()), (LAYERS_KEY, described)];
        let metadata =
            Metadata::from(metadata.map(|(key, text)| (key.to_owned(), Value::String(text))));
        let mut writer = Writer::safetensors_with(path, &metadata, entries)?;
        for (_, layer) in self.layers() {
            writer.write(cast_slice(&layer.squares))?;
            writer.write(cast_slice(&layer.fingerprint))?;
            writer.write(cast_slice(&layer.held_out.read(layer.squares.len())?))?;
            for (_, moments) in sides(layer) {
                writer.write(cast_slice(&moments.diagonal))?;
                writer.write(cast_slice(&moments.products.read()?))?;
            }
        }
        writer.finish()
    }

    /// Reads what [`Statistics::save`] wrote, or an importance matrix of llama.cpp's in either of its
    /// formats. The file stays open, and each large matrix is read when its layer is encoded.
    ///
    /// # Errors
    ///
    /// If the file is neither, is damaged, or is of a later version.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = match imatrix::read_legacy(path)? {
            Some(layers) => Ok(layers),
            None => match Checkpoint::open(path)? {
                file if file.is_gguf() => imatrix::read(&file),
                file => read(&Arc::new(file)),
            },
        };
        read.and_then(Self::new).map_err(|error| match error {
            Error::File { .. } => error,
            other => Error::file(path, other),
        })
    }
}

type Layers = Vec<(Vec<String>, Arc<LayerStatistics>)>;

fn damaged(problem: impl ToString) -> Error {
    Error::Statistics(problem.to_string())
}

fn floats(file: &Checkpoint, name: &str) -> Result<Vec<f32>> {
    Ok(file.read_floats(name)?.try_into_vec().expect("they are f32"))
}

fn read(file: &Arc<Checkpoint>) -> Result<Layers> {
    let text = |key| file.metadata().get(key).and_then(Value::as_str);
    match text(VERSION_KEY) {
        Some("1" | VERSION) => {}
        Some(other) => {
            return Err(damaged(format!(
                "its statistics have version {other:?}, and this release reads 1 and {VERSION}"
            )));
        }
        None => return Err(damaged("it holds neither statistics nor an importance matrix")),
    }
    let described: Vec<Described> =
        serde_json::from_slice(text(LAYERS_KEY).unwrap_or_default().as_bytes())
            .map_err(|error| damaged(format!("its list of layers is damaged: {error}")))?;
    let layer = |(index, Described { paths, count, input_span, output_span })| {
        let misfit = || damaged(format!("the tensors of {paths:?} do not fit each other"));
        let moments = |side: &str, span: usize| {
            let (diagonal, name) = (
                floats(file, &format!("{index}.{side}.diagonal"))?,
                format!("{index}.{side}.products"),
            );
            let len = (1..=diagonal.len())
                .contains(&span)
                .then(|| Moments::products_len(diagonal.len(), span));
            if len.is_none() || file.tensor(&name).map(Entry::values) != len {
                return Err(misfit());
            }
            let file = Arc::clone(file);
            Ok(Moments {
                diagonal,
                span,
                products: Store::Saved(Box::new(move || floats(&file, &name))),
            })
        };
        let (squares, name) =
            (floats(file, &format!("{index}.squares"))?, format!("{index}.held_out"));
        let held_out = match file.tensor(&name).map(Entry::values) {
            None if text(VERSION_KEY) == Some("1") => HeldOut::default(),
            Some(len) if len.is_multiple_of(squares.len()) => {
                let (file, count) = (Arc::clone(file), len / squares.len().max(1));
                HeldOut::new(Store::Saved(Box::new(move || floats(&file, &name))), count)
            }
            _ => return Err(misfit()),
        };
        let layer = LayerStatistics {
            count,
            squares,
            held_out,
            fingerprint: floats(file, &format!("{index}.fingerprint"))?,
            inputs: moments(SIDES[0], input_span)?,
            outputs: output_span.map(|span| moments(SIDES[1], span)).transpose()?,
        };
        if paths.is_empty() || !layer.is_consistent() {
            return Err(misfit());
        }
        Ok((paths, Arc::new(layer)))
    };
    (0usize..).zip(described).map(layer).collect()
}
