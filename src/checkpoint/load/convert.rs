//! Decides what a checkpoint's tensors become in another file.

use std::collections::HashSet;
use std::path::Path;

use burn::tensor::Device;
use burn_quant_kernels::calibration::Guide;

use super::write::Way;
use crate::checkpoint::file::filters::{self, restore_shape};
use crate::checkpoint::file::runtimes::{
    Module, llama_cpp_objections, llama_cpp_spares, takes_tensor_scale,
};
use crate::checkpoint::file::{CONFIG_KEY, Checkpoint, Chunk, Entry, Metadata, Value, Writer, own};
use crate::checkpoint::plan::Route;
use crate::nn::Role;
use crate::policy::{Destination, Layer, Progress};
use crate::{Error, Format, Kept, LayerReport, Mode, Policy, Report, Result, Runtime};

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

/// What is to become of a checkpoint.
struct Conversion<'a> {
    report: Report,
    /// The entry of each of the report's layers.
    indices: Vec<usize>,
    entries: Vec<Entry>,
    ways: Vec<Way<'a>>,
}

fn destination(path: &Path, policy: &Policy) -> Result<Destination> {
    let is_safetensors =
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"));
    match (policy.runtime, is_safetensors) {
        (Runtime::Usual, true) => Ok(Destination::Safetensors),
        (Runtime::Usual, false) => Ok(Destination::Gguf),
        (Runtime::Burn, true) => Ok(Destination::Burn),
        (Runtime::Burn, false) => {
            Err(Error::file(path, "a file for the runtime `burn` ends in .safetensors"))
        }
    }
}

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
        experts: if entry.shape.len() == 3 { entry.shape[0].max(1) } else { 1 },
        role: if is_table { Role::Embedding } else { Role::ColLinear },
        spared: marked.then_some(Kept::Marked),
        fixed: None,
        may_be_transform: !entry.name.ends_with(".weight") && entry.shape.len() == 2,
        device: Device::flex(),
        format: entry.stored.format(),
        bytes: entry.bytes()?,
        path,
    })
}

/// The paths that the routers of mixtures may have. A small error in one sends a token to another expert.
fn routers(entries: &[Entry]) -> HashSet<String> {
    let mixtures = entries.iter().filter_map(|entry| Some(entry.name.split_once(".experts.")?.0));
    mixtures.flat_map(|path| ["gate", "router"].map(|name| format!("{path}.{name}"))).collect()
}

/// The entries as a file lists them, where only blocks need filters to be matrices.
fn restored(entries: &[Entry], metadata: &mut Metadata) -> Vec<Entry> {
    let mut entries = entries.to_vec();
    let plain = entries.iter_mut().filter(|entry| entry.dtype().is_some());
    plain.for_each(|entry| restore_shape(entry, metadata));
    entries
}

impl Checkpoint {
    /// Writes the tensors under their own names with a policy applied: as safetensors if the path
    /// ends so, with the formats of [`Writer::safetensors`], and otherwise as GGUF. The metadata is
    /// kept. `progress` hears of each tensor. Under [`Runtime::Burn`], a safetensors file may hold any format.
    ///
    /// Layers are the float and quantized tensors of rank two or more. In GGUF, a convolution's weight becomes a
    /// matrix, and the loader gives it its shape back. A row that a format's
    /// block does not divide falls back to the next larger format that fits, which the report names.
    /// What llama.cpp or transformers needs in float stays so, and [`Report::warnings`] says if
    /// llama.cpp cannot open the result. Another tool's layer that the policy keeps is written in
    /// f32, unless GGUF has its format.
    ///
    /// # Errors
    ///
    /// As [`Policy::apply`] and [`Checkpoint::dequantize_to`], or if the file cannot hold a tensor.
    pub fn quantize_to(
        &self,
        path: impl AsRef<Path>,
        policy: &Policy,
        progress: impl FnMut(Progress<'_>),
    ) -> Result<Report> {
        self.listed_for(destination(path.as_ref(), policy)?)?.convert(
            path.as_ref(),
            policy,
            progress,
        )
    }

    fn listed_for(&self, destination: Destination) -> Result<Self> {
        self.entries.iter().try_for_each(|entry| self.filter_shape(entry).map(drop))?;
        Ok(match destination {
            Destination::Safetensors => self.clone(),
            Destination::Gguf => self.with_filters_as_matrices(filters::BLOCK),
            _ => self.with_filters_as_matrices(1),
        })
    }

    fn convert(
        &self,
        path: &Path,
        policy: &Policy,
        progress: impl FnMut(Progress<'_>),
    ) -> Result<Report> {
        let Conversion { mut report, indices, mut entries, ways } =
            self.conversion(path, policy)?;
        let destination = destination(path, policy)?;
        let writer = if destination == Destination::Burn {
            let mut metadata = self.metadata().clone();
            let listed = restored(&entries, &mut metadata);
            metadata.retain(|key, _| {
                filters::is_shape_key(key) || !self.is_gguf() && key != CONFIG_KEY
            });
            Writer::for_burn(path, &metadata, listed)?
        } else if destination == Destination::Safetensors {
            for (entry, source) in entries.iter_mut().zip(&self.entries) {
                if !entry.scales().is_empty() && entry.stored == source.stored {
                    entry.stored = Format::F32.into();
                }
                entry.set_scales(&[]);
            }
            self.safetensors_writer(path, &entries)?
        } else {
            let mut metadata = self.gguf_metadata(policy.mode, &report);
            let listed = restored(&entries, &mut metadata);
            report.warnings.extend(llama_cpp_objections(&metadata, &entries));
            Writer::gguf(path, &metadata, listed)?
        };
        let errors = self.write_as(writer, &entries, &ways, progress)?;
        indices
            .iter()
            .zip(&mut report.layers)
            .for_each(|(&index, layer)| layer.set_errors(errors[index]));
        Ok(report)
    }

    /// What [`Checkpoint::quantize_to`] would do, without writing anything.
    ///
    /// # Errors
    ///
    /// As [`Policy::dry_run`], or if the path leads to the checkpoint itself.
    pub fn dry_run(&self, path: impl AsRef<Path>, policy: &Policy) -> Result<Report> {
        Ok(self
            .listed_for(destination(path.as_ref(), policy)?)?
            .conversion(path.as_ref(), policy)?
            .report)
    }

    fn conversion<'a>(&self, path: &Path, policy: &'a Policy) -> Result<Conversion<'a>> {
        let destination = destination(path, policy)?;
        let [is_gguf, is_safetensors, is_own] =
            [Destination::Gguf, Destination::Safetensors, Destination::Burn]
                .map(|one| one == destination);
        self.check_output(path)?;
        // From GGUF to GGUF, the metadata that says how to use a weight goes along.
        if !(self.is_gguf() && is_gguf) {
            self.check_kinds()?;
        }
        self.entries.iter().try_for_each(|entry| self.refuse_saved_layer(&entry.name))?;
        let (modules, routers) = (self.transformers_modules(), routers(&self.entries));
        let described = |(index, entry)| {
            let (mut layer, spared) =
                (layer(entry)?, is_gguf && llama_cpp_spares(self.metadata(), entry));
            layer.fixed = spared.then_some(Kept::Runtime);
            if routers.contains(&layer.path) {
                layer.spared = Some(Kept::Marked);
            }
            // What is left of the filters has too few weights in a row for any format.
            if is_own && entry.shape.len() > 2 && layer.dims[1] < filters::BLOCK {
                layer.spared = Some(Kept::Depthwise);
            }
            if let Ok(Some(shape)) = self.filter_shape(entry) {
                (layer.role, layer.spared) = (Role::Filters(shape[2..].iter().product()), None);
                layer.fixed = layer.fixed.or(is_safetensors.then_some(Kept::Runtime));
                if is_safetensors && entry.dtype().is_none() {
                    (layer.format, layer.bytes) = (Some(Format::F32), 4 * entry.values());
                }
            }
            let is_held = |format: Format| {
                !is_safetensors && format.gguf_id().is_some() && destination.fits(&layer, format)
            };
            // Another tool's layers, and formats that only this crate's files hold.
            let is_foreign =
                self.is_assembled(entry) || self.is_for_burn() && entry.dtype().is_none();
            if is_foreign && !is_own && !layer.format.is_some_and(is_held) {
                (layer.format, layer.bytes) = (Some(Format::F32), 4 * entry.values());
            }
            Some((index, layer))
        };
        let (indices, layers): (Vec<_>, Vec<_>) =
            self.entries.iter().enumerate().filter_map(described).unzip();
        let mut others = [0, 0];
        for entry in self.entries.iter().filter(|entry| layer(entry).is_none()) {
            let bytes =
                entry.stored.bytes(&entry.shape).map_err(|error| error.in_tensor(&entry.name))?;
            others = [others[0] + entry.values(), others[1] + bytes];
        }
        if is_own {
            others[1] += 128 + self.entries.iter().map(own::header_bytes).sum::<usize>();
        }
        let sample = |layer: usize, rows: &[usize]| {
            let route = Route::new(&self.entries[indices[layer]].as_stored());
            self.sample_as(indices[layer], (&route, Role::Embedding), rows)
        };
        let mut report = policy.choose(&layers, destination, others, &sample)?;

        // Blocks run along the inputs, so GGUF has them last.
        let listed = |entry: &Entry| {
            if is_safetensors { entry.clone() } else { entry.as_stored().into_owned() }
        };
        let mut entries = Vec::from_iter(self.entries.iter().map(listed));
        let mut ways = vec![Way::PLAIN; entries.len()];
        for ((&index, layer), choice) in indices.iter().zip(&layers).zip(&mut report.layers) {
            let entry = &mut entries[index];
            match (choice.format, modules[index]) {
                (Some(format), _) if format.is_rotated() => ways[index].role = layer.role,
                _ if is_own => {}
                (Some(Format::Absmax(_)), _) if !entry.has_separate_rows() => {}
                (Some(Format::Absmax(_)), Module::Conv1d) => {
                    entry.shape.reverse();
                    ways[index].role = Role::Columns;
                }
                (Some(Format::Absmax(_)), Module::Linear) => {}
                (Some(Format::Grouped(_)), Module::Linear | Module::Expert)
                    if layer.role != Role::Embedding && entry.name.ends_with(".weight") => {}
                (Some(Format::Absmax(_) | Format::Grouped(_)), _) => {
                    *choice = layer.unchanged(Kept::Runtime)
                }
                _ => {}
            }
            choice.bytes_before = self.entries[index].bytes().unwrap_or_default();
            let Some(format) = choice.format.filter(|&format| entry.stored != format.into()) else {
                continue;
            };
            entry.stored = format.into();
            if self.is_assembled(entry) || is_own {
                entry.set_scales(&[]);
            }
            if format.wants_tensor_scale() && entry.scales().is_empty() {
                self.fit_small_values((index, is_own), entry, &mut ways[index], choice)?;
            }
            let statistics = policy.statistics.as_ref().filter(|_| Guide::helps(format));
            match statistics.map_or(Vec::new(), |all| all.of_parts(&layer.path, layer.experts)) {
                // That scale is written again and stays out of the values.
                own if !own.is_empty()
                    && !entry.scales().is_empty()
                    && ways[index].scale == 1.0 =>
                {
                    choice.fallbacks.push(
                        "it has a scale of its own, so it is encoded without statistics".to_owned(),
                    )
                }
                own => ways[index].statistics = own,
            }
        }
        Ok(Conversion { report, indices, entries, ways })
    }

    /// Gives a weight that is too small for NVFP4's blocks a scale, or else another format of that size.
    /// In a file for Burn every weight gets one, as a layer does.
    fn fit_small_values(
        &self,
        (index, is_own): (usize, bool),
        entry: &mut Entry,
        way: &mut Way<'_>,
        choice: &mut LayerReport,
    ) -> Result<()> {
        let (format, mut peak) = (Format::NVFP4, 0f32);
        let measure = |chunk: &mut Chunk<'_>| {
            peak = chunk.floats()?.iter().fold(peak, |peak, value| peak.max(value.abs()));
            Ok(())
        };
        self.for_each_chunk(index, None, measure).map_err(|error| error.in_tensor(&entry.name))?;
        if !is_own && !format.needs_tensor_scale(peak) {
            return Ok(());
        }
        if is_own || takes_tensor_scale(self.metadata(), entry) {
            way.scale = format.tensor_scale(peak);
            entry.set_scales(&[way.scale]);
        } else {
            (entry.stored, choice.format) = (Format::IQ4_NL.into(), Some(Format::IQ4_NL));
            choice
                .fallbacks
                .push(format!("{format} would need a scale that llama.cpp does not apply"));
        }
        Ok(())
    }

    /// Writes every tensor as f32 safetensors, under its own name and in its own shape. Integers and
    /// booleans stay as they are.
    ///
    /// # Errors
    ///
    /// If a tensor cannot be read or is not finite, the path leads to the checkpoint itself, or the
    /// file cannot be written. What is at `path` is then unchanged.
    pub fn dequantize_to(
        &self,
        path: impl AsRef<Path>,
        progress: impl FnMut(Progress<'_>),
    ) -> Result<()> {
        self.check_output(&path)?;
        self.check_kinds()?;
        let in_floats = |entry: &Entry| {
            entry.stored.bytes(&entry.shape).map_err(|error| error.in_tensor(&entry.name))?;
            self.filter_shape(entry)?;
            let mut entry = entry.without_scales();
            if entry.stored.is_float() {
                entry.stored = Format::F32.into();
            }
            Ok(entry)
        };
        let entries: Vec<_> = self.entries.iter().map(in_floats).collect::<Result<_>>()?;
        let writer = self.safetensors_writer(path.as_ref(), &entries)?;
        self.write_as(writer, &entries, &vec![Way::PLAIN; entries.len()], progress).map(drop)
    }

    fn safetensors_writer(&self, path: &Path, entries: &[Entry]) -> Result<Writer> {
        let mut metadata = self.metadata().clone();
        let listed = restored(entries, &mut metadata);
        metadata.retain(|key, _| !self.is_gguf() && key != CONFIG_KEY);
        Writer::safetensors_with(path, &metadata, listed)
    }

    fn gguf_metadata(&self, asked: Mode, report: &Report) -> Metadata {
        let mut metadata = self.metadata().clone();
        metadata.retain(|key, _| !key.starts_with("split.") && key != CONFIG_KEY);
        let encoded = || report.layers.iter().filter(|layer| layer.kept.is_none());
        let weights = |format| {
            encoded()
                .filter(|layer| layer.format == Some(format))
                .map(|layer| layer.weights)
                .sum::<usize>()
        };
        let asked = asked.format();
        let file_type = FILE_TYPES
            .into_iter()
            .max_by_key(|&(format, _)| (Some(format) == asked, weights(format)));
        if let Some((_, file_type)) = file_type.filter(|_| encoded().next().is_some()) {
            metadata.insert("general.file_type".to_owned(), Value::U32(file_type));
            metadata.entry("general.quantization_version".to_owned()).or_insert(Value::U32(2));
        }
        metadata
    }
}
