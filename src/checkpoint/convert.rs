//! Writes a checkpoint again in other formats, one tensor at a time.

use std::path::Path;

use burn::tensor::{DType, Device};

use super::sink::{Made, Target};
use super::{Checkpoint, Entry, Metadata, Progress, Value, Writer};
use crate::nn::Role;
use crate::policy::{Destination, Layer};
use crate::{Error, Format, Policy, Report, Result};

/// What llama.cpp calls a file that is mostly in a format.
const FILE_TYPES: [(Format, u32); 17] = {
    use Format::*;
    [
        (F32, 0),
        (F16, 1),
        (Q4_0, 2),
        (Q4_1, 3),
        (Q8_0, 7),
        (Q5_0, 8),
        (Q5_1, 9),
        (Q2_K, 10),
        (Q3_K, 11),
        (Q4_K, 14),
        (Q5_K, 16),
        (Q6_K, 18),
        (IQ4_NL, 25),
        (IQ4_XS, 30),
        (BF16, 32),
        (MXFP4, 38),
        (NVFP4, 39),
    ]
};

/// A file does not say what its tensors are for, so their names must.
fn layer(entry: &Entry) -> Option<Layer> {
    let name = entry.name.to_ascii_lowercase();
    if entry.shape.len() < 2
        || !entry.stored.is_float()
        || name.contains("norm")
        || name.ends_with("bias")
    {
        return None;
    }
    let path = entry.name.strip_suffix(".weight").unwrap_or(&entry.name).to_owned();
    let own = path.rsplit('.').next().unwrap_or_default();
    let is_table = own.contains("emb") || ["wte", "wpe", "shared", "token_types"].contains(&own);
    // llama.cpp needs a mixture's router and a convolution's kernel in float.
    let marked = own.contains("ffn_gate_inp") || own.contains("conv");
    Some(Layer {
        dims: entry.matrix(),
        role: if is_table { Role::Embedding } else { Role::ColLinear },
        marked,
        fixed: None,
        device: Device::flex(),
        format: entry.stored.format(),
        bytes: entry.bytes()?,
        path,
    })
}

impl Checkpoint {
    /// Writes the tensors under their own names with a policy applied: as safetensors if the path
    /// ends so, where NF4 and FP4 are written as bitsandbytes has them, and otherwise as GGUF with the
    /// metadata kept. `progress` hears of each tensor.
    ///
    /// Layers are the float and quantized tensors of rank two or more. In GGUF, a row that a format's
    /// block does not divide falls back to the next larger format that fits, which the report names.
    ///
    /// # Errors
    ///
    /// As [`Policy::apply`], or if the file cannot hold a tensor or be written. Nothing is then left at `path`
    /// that was not there.
    pub fn quantize_to(
        &self,
        path: impl AsRef<Path>,
        policy: &Policy,
        progress: impl FnMut(Progress<'_>),
    ) -> Result<Report> {
        let is_safetensors = path
            .as_ref()
            .extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"));
        let destination = if is_safetensors { Destination::Safetensors } else { Destination::Gguf };
        let (indices, layers): (Vec<_>, Vec<_>) = self
            .entries
            .iter()
            .enumerate()
            .filter_map(|(index, entry)| Some((index, layer(entry)?)))
            .unzip();
        let mut others = [0, 0];
        for entry in self.entries.iter().filter(|entry| layer(entry).is_none()) {
            let bytes =
                entry.stored.bytes(&entry.shape).map_err(|error| error.in_tensor(&entry.name))?;
            others = [others[0] + entry.values(), others[1] + bytes];
        }
        let mut report = Report {
            layers: policy
                .choose(&layers, destination, others, &|layer| self.sample(indices[layer]))?,
        };
        let mut entries = self.entries.clone();
        for (&index, choice) in indices.iter().zip(&report.layers) {
            if let Some(format) = choice.format {
                entries[index].stored = format.into();
            }
        }
        let writer = match destination {
            Destination::Gguf => Writer::gguf(path, &self.metadata_for(&report), entries.clone())?,
            _ => Writer::safetensors(path, entries.clone())?,
        };
        let errors = self.write_as(writer, &entries, progress)?;
        indices
            .iter()
            .zip(&mut report.layers)
            .for_each(|(&index, layer)| layer.error = errors[index]);
        Ok(report)
    }

    /// Writes every tensor as f32 safetensors, under its own name and in its own shape. Integers and
    /// booleans stay as they are.
    ///
    /// # Errors
    ///
    /// If a tensor cannot be read, or the file cannot be written.
    pub fn dequantize_to(
        &self,
        path: impl AsRef<Path>,
        progress: impl FnMut(Progress<'_>),
    ) -> Result<()> {
        let in_floats = |entry: &Entry| {
            entry.stored.bytes(&entry.shape).map_err(|error| error.in_tensor(&entry.name))?;
            Ok(Entry {
                stored: if entry.stored.is_float() {
                    Format::F32.into()
                } else {
                    entry.stored.clone()
                },
                ..entry.clone()
            })
        };
        let entries: Vec<_> = self.entries.iter().map(in_floats).collect::<Result<_>>()?;
        self.write_as(Writer::safetensors(path, entries.clone())?, &entries, progress).map(drop)
    }

    fn metadata_for(&self, report: &Report) -> Metadata {
        let mut metadata = self.metadata().clone();
        metadata.retain(|key, _| !key.starts_with("split."));
        let weights = |format| {
            report
                .layers
                .iter()
                .filter(|layer| layer.format == Some(format) && layer.kept.is_none())
                .map(|layer| layer.weights)
                .sum::<usize>()
        };
        if let Some((_, file_type)) = FILE_TYPES
            .into_iter()
            .filter(|&(format, _)| weights(format) > 0)
            .max_by_key(|&(format, _)| weights(format))
        {
            metadata.insert("general.file_type".to_owned(), Value::U32(file_type));
            metadata.entry("general.quantization_version".to_owned()).or_insert(Value::U32(2));
        }
        metadata
    }

    /// Gives the error of each tensor that was encoded.
    fn write_as(
        &self,
        mut writer: Writer,
        entries: &[Entry],
        mut progress: impl FnMut(Progress<'_>),
    ) -> Result<Vec<Option<f64>>> {
        let (mut done, total) =
            (0, entries.iter().filter_map(Entry::bytes).map(|bytes| bytes as u64).sum());
        let mut errors = vec![None; entries.len()];
        for (index, (Entry { name, stored, .. }, source)) in
            entries.iter().zip(&self.entries).enumerate()
        {
            let bytes = entries[index].bytes().unwrap_or_default();
            progress(Progress { name, bytes, done, total });
            done += bytes as u64;
            let target = match stored.format().filter(|_| *stored != source.stored) {
                None => {
                    writer.write(&self.read_bytes(name)?)?;
                    continue;
                }
                Some(Format::F32) => Target::Dense(DType::F32),
                Some(format) => Target::Packed(format, Role::Embedding),
            };
            match self
                .read_as(index, target, &Device::flex())
                .map_err(|error: Error| error.in_tensor(name))?
            {
                Made::Dense(data) => writer.write(data.as_bytes())?,
                Made::Packed(packed, error) => {
                    errors[index] = error;
                    writer.write(&packed.to_bytes())?;
                }
            }
        }
        writer.finish().map(|()| errors)
    }
}
