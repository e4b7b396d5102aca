//! GPTQ, as AutoGPTQ and GPTQModel write it.

use super::parts::{FLOATS, Parts};
use super::reader::Table;
use super::settings::{Settings, matches};
use super::{Kind, Outcome, Refusal, damaged};
use crate::checkpoint::file::assembly::{Assembly, Floats, Integers, Offsets, Packing, groups};

pub const KIND: Kind = Kind {
    methods: &["gptq"],
    marks: &[(".qweight", ".weight", None), (".qzeros", ".weight", None)],
    read,
};

fn read(settings: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    let settings = &for_layer(settings, parts.path())?;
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
        Some(true) => without_zero_points(parts, &zeros, [outputs, groups], bits)?,
        _ => Offsets::ZeroPoints(zeros),
    };
    let order = order(settings.optional("desc_act")?, parts, inputs, group.unwrap_or(inputs))?;
    let codes = Integers(codes, Packing::Columns);
    Ok(Assembly::integers(vec![outputs, inputs], (bits, group), codes, scales, offsets)?
        .with_order(order))
}

/// GPTQModel's `dynamic` gives the layers that a pattern matches settings of their own.
fn for_layer(settings: &Settings, path: &str) -> Outcome<Settings> {
    for (pattern, own) in settings.objects("dynamic").filter(|(key, _)| !key.starts_with("-:")) {
        if matches(pattern.trim_start_matches("+:"), path)? {
            return Ok(settings.clone().overridden_by(own));
        }
    }
    Ok(settings.clone())
}

/// Only the config tells the two conventions for zero points apart.
fn zero_packing(settings: &Settings) -> Outcome<Packing> {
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

/// A symmetric layer stores the same zero point everywhere, and is faster without them.
fn without_zero_points(
    parts: &Parts<'_>,
    zeros: &Integers,
    dims @ [outputs, groups]: [usize; 2],
    bits: usize,
) -> Outcome<Offsets> {
    let (table, middle) = (Table::load(parts.checkpoint, zeros, dims, bits)?, 1 << (bits - 1));
    let mut row = vec![0; groups];
    for output in 0..outputs {
        table.read(output, &mut row);
        if let Some(zero) = row.iter().find(|&&zero| zero != middle) {
            return Err(damaged(format!(
                "the config's sym and checkpoint_format say that every zero point is {middle}, and {:?} has {zero}",
                zeros.0.entry.name
            )));
        }
    }
    Ok(Offsets::None)
}

/// The place of each input that brings those of a group side by side.
fn order(
    desc_act: Option<bool>,
    parts: &mut Parts<'_>,
    inputs: usize,
    group: usize,
) -> Outcome<Vec<u32>> {
    if !parts.has(".g_idx") && desc_act != Some(true) {
        return Ok(Vec::new());
    }
    let part = parts.take(".g_idx", &["I32"])?.shaped(&[inputs])?;
    let indices: Vec<i32> = bytemuck::pod_collect_to_vec(&part.bytes(parts.checkpoint)?);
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
