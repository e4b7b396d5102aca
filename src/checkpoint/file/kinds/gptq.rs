//! GPTQ, as AutoGPTQ and GPTQModel write it.

use super::parts::{FLOATS, Parts};
use super::reader::Table;
use super::rules::{Rules, Target};
use super::settings::Settings;
use super::{Config, Kind, Outcome, Refusal, damaged, overriding};
use crate::checkpoint::file::assembly::{Assembly, Floats, Integers, Offsets, Packing, groups};

pub const KIND: Kind = Kind {
    methods: &["gptq"],
    marks: &[(".qweight", ".weight", None), (".qzeros", ".weight", None)],
    prepare: |settings| prepare(settings, &["desc_act", "is_marlin_format", "pack_dtype"]),
    read,
};

/// Those of GPTQ and AWQ alike. auto-round writes both.
const KEYS: [&str; 10] = [
    "bits",
    "checkpoint_format",
    "data_type",
    "dynamic",
    "extra_config",
    "format",
    "group_size",
    "packing_format",
    "sym",
    "version",
];

fn read(settings: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    let packing = zero_packing(settings)?;
    let (bits, group) = (settings.required::<usize>("bits")?, settings.group()?);
    if ![2, 3, 4, 8].contains(&bits) {
        return Err(Refusal::Unread(format!("planes of {bits} bits")));
    }
    let codes = parts.take(".qweight", &["I32"])?;
    let [words, outputs] = codes.matrix()?;
    let (inputs, groups) = (32 * words / bits, groups(32 * words / bits, group));
    let scales = Floats::by_group(parts.take(".scales", FLOATS)?, outputs, groups)?;
    let zeros =
        parts.take(".qzeros", &["I32"])?.shaped(&[groups, (outputs * bits).div_ceil(32)])?;
    let zeros = Integers(zeros, packing);
    let offsets = match settings.optional("sym")? {
        Some(true) => of_symmetric(parts, zeros, [outputs, groups], bits)?,
        _ => Offsets::ZeroPoints(zeros),
    };
    let desc_act = settings.optional("desc_act")?;
    let order = order(desc_act, parts, ".g_idx", inputs, group.unwrap_or(inputs))?;
    let codes = Integers(codes, Packing::Columns);
    Ok(Assembly::integers(vec![outputs, inputs], (bits, group), codes, scales, offsets)?
        .with_order(order))
}

/// GPTQModel's `dynamic` and auto-round's `extra_config` give some layers settings of their own.
pub(super) fn prepare(settings: &Settings, own_keys: &[&str]) -> Outcome<Config> {
    let keys = [&KEYS[..], own_keys].concat();
    settings.check_keys(&keys)?;
    let layouts =
        ["auto_round:auto_gptq", "auto_round:gptq", "auto_round:auto_awq", "auto_round:awq"];
    settings.choice("packing_format", &layouts)?;
    let by_pattern = settings.objects("dynamic").filter(|(key, _)| !key.starts_with("-:"));
    let by_pattern =
        by_pattern.map(|(key, own)| (Target::Pattern(key.trim_start_matches("+:")), own));
    let is_path = |key: &str| !key.contains(['*', '+', '?', '(', '[', '\\', '^', '$', '|']);
    let extra =
        |(key, own)| (if is_path(key) { Target::Path(key) } else { Target::Pattern(key) }, own);
    let rules = Vec::from_iter(by_pattern.chain(settings.objects("extra_config").map(extra)));
    rules.iter().try_for_each(|(_, own)| own.check_keys(&keys))?;
    Ok(overriding(
        settings.clone().without(&["dynamic", "extra_config", "regex_config"]),
        Rules::new(rules)?,
    ))
}

/// Only the config tells the two conventions for zero points apart.
fn zero_packing(settings: &Settings) -> Outcome<Packing> {
    settings.choice("data_type", &["int", "int_sym", "int_asym"])?;
    settings.choice("pack_dtype", &["int32", "torch.int32"])?;
    if settings.optional("is_marlin_format")? == Some(true) {
        return Err(Refusal::Unread("the format \"marlin\"".to_owned()));
    }
    let named = |key| settings.choice(key, &["gptq", "gptq_v2"]);
    match (named("checkpoint_format")?, named("format")?) {
        (Some(one), Some(other)) if one != other => {
            Err(damaged(format!("the config's checkpoint_format is {one}, and its format {other}")))
        }
        (Some(name), _) | (_, Some(name)) if name == "gptq_v2" => Ok(Packing::RowsAcross),
        _ => Ok(Packing::RowsAcrossLessOne),
    }
}

/// A symmetric layer is faster without its zero points. Tools also say `sym` of some that vary, and then use them.
fn of_symmetric(
    parts: &Parts<'_>,
    zeros: Integers,
    dims @ [outputs, groups]: [usize; 2],
    bits: usize,
) -> Outcome<Offsets> {
    let (table, middle) = (Table::load(parts.checkpoint, &zeros, dims, bits)?, 1u8 << (bits - 1));
    let (mut row, mut first) = (vec![0; groups], None);
    for output in 0..outputs {
        table.read(output, &mut row);
        let first = *first.get_or_insert(row[0]);
        if row.iter().any(|&zero| zero != first) {
            return Ok(Offsets::ZeroPoints(zeros));
        }
    }
    match first.unwrap_or(middle) {
        zero if zero == middle => Ok(Offsets::None),
        // That is what the other convention looks like.
        zero if zero.abs_diff(middle) == 1 => Err(damaged(format!(
            "the config's sym and checkpoint_format say that every zero point is {middle}, and {:?} has {zero}",
            zeros.0.entry.name
        ))),
        _ => Ok(Offsets::ZeroPoints(zeros)),
    }
}

/// The place of each input that brings those of a group side by side.
pub(super) fn order(
    desc_act: Option<bool>,
    parts: &mut Parts<'_>,
    ending: &str,
    inputs: usize,
    group: usize,
) -> Outcome<Vec<u32>> {
    if !parts.has(ending) && (desc_act != Some(true) || group >= inputs) {
        return Ok(Vec::new());
    }
    let part = parts.take(ending, &["I32"])?.shaped(&[inputs])?;
    let indices: Vec<i32> = bytemuck::pod_collect_to_vec(&part.bytes(parts.checkpoint)?);
    // compressed-tensors fills an order that is not in use so.
    if desc_act.is_none() && indices.iter().all(|&index| index == -1) {
        return Ok(Vec::new());
    }
    let refuse = |problem: String| damaged(format!("its part {:?} {problem}", part.entry.name));
    if desc_act == Some(false) && !indices.is_sorted() {
        return Err(refuse("is not sorted, and the config's desc_act is false".to_owned()));
    }
    let mut free = Vec::from_iter(burn_quant_kernels::cpu::cut(0..inputs, group));
    let groups = free.len();
    let place = |index: i32| {
        let places = usize::try_from(index).ok().and_then(|index| free.get_mut(index));
        let out_of_range =
            || format!("has the group index {index}, out of range for {groups} groups");
        let place = places.ok_or_else(|| refuse(out_of_range()))?.next();
        let full =
            || refuse(format!("gives group {index} more inputs than the config's group_size"));
        place.map(|place| place as u32).ok_or_else(full)
    };
    indices.into_iter().map(place).collect()
}
