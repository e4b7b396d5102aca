//! Writes integer groups as compressed-tensors' `pack-quantized`.

use burn::tensor::DType;
use burn_quant_kernels::format::GroupedLayout;
use burn_quant_kernels::format::grouped::{GroupedRow, stream};
use indexmap::IndexMap;
use serde_json::json;

use crate::checkpoint::file::Entry;
use crate::{Format, Grouped};

/// The key of a file's metadata that holds what `config.json` needs under the same key.
pub const CONFIG_KEY: &str = "quantization_config";

fn layout(entry: &Entry) -> Option<GroupedLayout> {
    let Format::Grouped(format) = entry.stored.format()? else { return None };
    let is_weight = entry.shape.len() == 2 && entry.name.ends_with(".weight") && entry.values() > 0;
    (is_weight && format.is_pack_quantized()).then(|| GroupedLayout::new(format, &entry.shape))
}

/// The words in a stream of `len` codes.
fn words(layout: &GroupedLayout, len: usize) -> usize {
    (len * layout.format.bits()).div_ceil(32)
}

/// The tensors that stand for a weight, if it is one of this kind.
pub fn parts(entry: &Entry) -> Option<Vec<Entry>> {
    let layout = &layout(entry)?;
    let part = |ending: &str, shape, dtype: DType| {
        Entry::new(format!("{}{ending}", entry.name), shape, dtype)
    };
    let mut parts = vec![
        part("_packed", vec![layout.rows, words(layout, layout.cols)], DType::I32),
        part("_scale", vec![layout.rows, layout.groups()], layout.format.scale().dtype()),
        part("_shape", vec![2], DType::I64),
    ];
    if layout.format.has_zero_points() {
        parts.push(part(
            "_zero_point",
            vec![words(layout, layout.rows), layout.groups()],
            DType::I32,
        ));
    }
    Some(parts)
}

/// The bytes of each of a weight's [`parts`].
pub fn take_apart(entry: &Entry, bytes: &[u8]) -> Vec<Vec<u8>> {
    let layout = &layout(entry).expect("the entry has parts");
    let (format, rows, groups) = (layout.format, layout.rows, layout.groups());
    let (row_bytes, scale_bytes) = (4 * words(layout, layout.cols), format.scale().bytes());
    let (mut codes, mut scales) = (vec![0; rows * row_bytes], vec![0; rows * groups * scale_bytes]);
    let (mut row, mut zeros) = (GroupedRow::new(layout), vec![0; groups * rows]);
    for (index, bytes) in bytes.chunks(layout.file_row_bytes()).enumerate() {
        row.unpack(layout, bytes);
        stream::pack(&row.codes, format.bits(), &mut codes[index * row_bytes..][..row_bytes]);
        for (group, numbers) in row.numbers.iter().enumerate() {
            format
                .scale()
                .write(numbers.scale, &mut scales[(index * groups + group) * scale_bytes..]);
            zeros[group * rows + index] = numbers.zero;
        }
    }
    let mut column = vec![[0; 4]; words(layout, rows)];
    let mut columns = vec![[0; 4]; column.len() * groups];
    for (group, zeros) in zeros.chunks(rows).enumerate() {
        stream::pack(zeros, format.bits(), column.as_flattened_mut());
        columns[group..]
            .iter_mut()
            .step_by(groups)
            .zip(&column)
            .for_each(|(out, word)| *out = *word);
    }
    let shape = [rows, layout.cols].map(|len| (len as u64).to_le_bytes()).concat();
    let zeros = format.has_zero_points().then(|| columns.into_flattened());
    [codes, scales, shape].into_iter().chain(zeros).collect()
}

/// The quantization config, as JSON, of a file that has such weights.
pub fn config(entries: &[Entry]) -> Option<String> {
    let (mut by_format, mut ignored) = (IndexMap::<Grouped, Vec<_>>::new(), Vec::new());
    for entry in entries.iter().filter(|entry| entry.shape.len() == 2) {
        let list =
            layout(entry).map_or(&mut ignored, |own| by_format.entry(own.format).or_default());
        list.extend(entry.name.strip_suffix(".weight"));
    }
    // A tied head has no tensor, and is a linear layer all the same.
    if entries.iter().all(|entry| entry.name != "lm_head.weight") {
        ignored.push("lm_head");
    }
    let group = |(index, (format, paths)): (usize, (&Grouped, &Vec<&str>))| {
        let weights = json!({
            "type": "int",
            "num_bits": format.bits(),
            "symmetric": !format.has_zero_points(),
            "strategy": if format.group().is_some() { "group" } else { "channel" },
            "group_size": format.group(),
            "dynamic": false,
        });
        let targets = if by_format.len() == 1 { &["Linear"] } else { &paths[..] };
        (format!("group_{index}"), json!({ "targets": targets, "weights": weights }))
    };
    let config = json!({
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": serde_json::Map::from_iter(by_format.iter().enumerate().map(group)),
        "ignore": ignored,
    });
    (!by_format.is_empty()).then(|| config.to_string())
}
