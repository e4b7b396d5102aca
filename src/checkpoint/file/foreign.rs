//! Recognizes other tools' quantized layers that were not joined, whose tensors mean nothing one by one.

use std::collections::{BTreeSet, HashMap};

use burn::tensor::DType;

use super::{Array, Checkpoint, Entry, Value};
use crate::{Error, Format, Result};

/// How the name of a layer's codes ends, how that of a companion does, and their kind. The first wins.
type Mark = (&'static str, &'static str, &'static str);

/// Those that a config would make readable.
const UNDESCRIBED: [Mark; 11] = [
    (".qweight", ".g_idx", "GPTQ"),
    (".qweight", ".scales", "AWQ"),
    (".weight_packed", ".weight_scale", "compressed-tensors"),
    (".weight", ".weight_scale_2", "ModelOpt NVFP4"),
    (".weight", ".weight_scale_inv", "FP8 with block scales"),
    (
        ".weight",
        ".weight_scale",
        "FP8 or int8 with a weight_scale (compressed-tensors, fbgemm or ModelOpt)",
    ),
    (".weight", ".scale", "scaled FP8 or int8"),
    (".weight", ".SCB", "bitsandbytes int8"),
    (".weight", ".scales", "MLX"),
    ("_blocks", "_scales", "gpt-oss MXFP4"),
    ("_proj", "_proj_scale_inv", "FP8 with block scales"),
];

const UNREAD: [Mark; 9] = [
    (".B", ".s", "Marlin"),
    (".compressed", ".bitmask", "sparse compressed-tensors"),
    (".weight", ".scale_weight", "scaled FP8"),
    (".blocks", ".scales", "MXFP4 blocks"),
    (".W_q", ".scale", "HQQ"),
    (".q_weight", ".q_scale", "EXL2 or MLC"),
    (".trellis", ".suh", "EXL3"),
    (".codes", ".codebooks", "AQLM"),
    ("._data", "._scale", "Quanto"),
];

const IS_UNREAD: &str = "a kind that this release cannot read";
const IS_UNDESCRIBED: &str = "but its folder has no quantization config that says so";

/// Whether it is stored as codes can be: in integers, 8-bit floats, or a type that is not known.
pub fn may_be_codes(entry: &Entry) -> bool {
    let is_float8 =
        |format: Format| format.row_block() == Some(1) && format.bits_per_weight() == 8.0;
    entry.shape.len() >= 2
        && (!entry.stored.is_float() || entry.stored.format().is_some_and(is_float8))
}

/// The tensors of a weight's own layer, or for a stack of experts those whose names go on from its own.
pub fn beside<'a>(names: &'a BTreeSet<String>, weight: &str) -> impl Iterator<Item = &'a str> {
    let start = match weight.rsplit_once('.') {
        Some((layer, "weight" | "qweight")) => format!("{layer}."),
        _ => format!("{weight}_"),
    };
    let len = start.len();
    let below = names.range(start.clone()..).take_while(move |name| name.starts_with(&start));
    below.map(String::as_str).filter(move |name| !name[len..].contains('.'))
}

impl Checkpoint {
    /// The kind of each tensor that holds such a layer's codes.
    pub(crate) fn find_foreign(&self) -> HashMap<String, String> {
        if self.is_gguf() {
            let rotated = match self.metadata().get("prism.hadamard.weight_names") {
                Some(Value::Array(Array::String(names))) => &names[..],
                _ => &[],
            };
            return rotated
                .iter()
                .map(|name| (name.clone(), format!("Prism's Hadamard rotation, {IS_UNREAD}")))
                .collect();
        }
        let kind = |entry: &Entry| {
            let marks = UNDESCRIBED.into_iter().map(|mark| (mark, IS_UNDESCRIBED));
            marks.chain(UNREAD.map(|mark| (mark, IS_UNREAD))).find_map(
                |((codes, companion, kind), why)| {
                    let layer = entry.name.strip_suffix(codes)?;
                    let companion = self.tensor(&format!("{layer}{companion}"))?;
                    // AWQ packs a row's outputs, and GPTQ a column's inputs, with or without a `g_idx`.
                    let packs_inputs = entry.stored == DType::I32.into()
                        && entry.shape.last() == companion.shape.last();
                    let kind = if kind == "AWQ" && packs_inputs { "GPTQ" } else { kind };
                    Some((entry.name.clone(), format!("{kind}, {why}")))
                },
            )
        };
        let names = BTreeSet::from_iter(self.entries.iter().map(|entry| entry.name.clone()));
        let scaled = |entry: &Entry| {
            let is_scale = |name: &&str| {
                *name != entry.name
                    && name.rsplit('.').next().is_some_and(|own| own.contains("scale"))
            };
            let scale = beside(&names, &entry.name).find(is_scale)?;
            Some((entry.name.clone(), format!("codes under the scale {scale:?}, {IS_UNREAD}")))
        };
        let codes = self.entries.iter().filter(|entry| may_be_codes(entry));
        codes.filter_map(|entry| kind(entry).or_else(|| scaled(entry))).collect()
    }

    /// Refuses a checkpoint with quantized layers that cannot be read, such as Marlin's, by their kind.
    /// Their tensors are listed one by one, and only their bytes can be read.
    ///
    /// # Errors
    ///
    /// If there is such a layer.
    pub fn check_kinds(&self) -> Result<()> {
        self.entries.iter().try_for_each(|entry| {
            self.refuse_foreign(&entry.name).map_err(|error| error.in_tensor(&entry.name))
        })
    }

    pub(crate) fn refuse_foreign(&self, name: &str) -> Result<()> {
        self.foreign
            .get(name)
            .map_or(Ok(()), |kind| Err(Error::InvalidData(format!("it is quantized as {kind}"))))
    }
}
