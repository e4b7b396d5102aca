//! Fills a new row-major buffer.

use core::ops::Range;

use rayon::prelude::*;

use super::TASK;
use super::codes::write_codes;
use super::summary::{Summary, summaries};
use crate::cpu::threads::map_jobs;
use crate::format::SchemeLayout;
use crate::format::scheme::{GLOBAL_REACH, ScaleDtype, stored_scale};
use crate::format::scheme::{Parts, Place};

/// Where the scales of an encoding come from.
#[derive(Clone, Copy)]
pub enum Scales<'a> {
    /// Burn's rule: a block's largest magnitude over half of the range of levels.
    Dynamic,
    /// The smallest scales that clip nothing.
    Tight,
    /// One for each block, and the global scale.
    Given(&'a [f32], f32),
    /// The whole scale that each value had before a move, and the global scale to use. A block
    /// whose values all had the same one keeps it, and so its codes. The others get a tight one.
    Kept(&'a [f32], f32),
}

/// The stored scales and the global one.
pub(super) fn choose_scales(
    layout: &SchemeLayout,
    values: &[f32],
    scales: Scales<'_>,
) -> (Vec<f32>, f32) {
    let spec = layout.spec();
    let store = |scale: f32| stored_scale(scale, spec.scale);
    let exact = |tight| -> Vec<_> {
        summaries(layout, values).iter().map(|block| block.scale(&spec, tight)).collect()
    };
    match scales {
        // Burn's calibration overflows above half of f32's range, and Burn's rule need not.
        Scales::Given(_, global) if global.is_infinite() => {
            choose_scales(layout, values, Scales::Dynamic)
        }
        Scales::Given(scales, global) => {
            let global = stored_scale(global, ScaleDtype::F32);
            let mut stored: Vec<_> = scales.iter().copied().map(store).collect();
            let finite =
                |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
            if !(finite(scales) && values.par_chunks(TASK).all(finite)) {
                for ((stored, given), own) in stored.iter_mut().zip(scales).zip(exact(false)) {
                    if given.is_infinite() || own.is_nan() {
                        *stored = store(own / global);
                    }
                }
            }
            (stored, global)
        }
        Scales::Dynamic | Scales::Tight => {
            let scales = exact(matches!(scales, Scales::Tight));
            let largest = scales.iter().copied().fold(0.0, f32::max).min(GLOBAL_REACH)
                / spec.scale.max_representable();
            let global = if spec.two_level { stored_scale(largest, ScaleDtype::F32) } else { 1.0 };
            (scales.iter().map(|scale| store(scale / global)).collect(), global)
        }
        Scales::Kept(before, global) => {
            // Enough to undo the roundings of a product and a quotient, and far below any type's step.
            const SLACK: f32 = 1.0 - 1e-6;
            let keep = |(needed, before): (f32, Summary)| {
                let old = before.highest;
                let stored = store(if spec.two_level { old / global * SLACK } else { old });
                let fits = before.is_finite()
                    && before.lowest == old
                    && global * stored == old
                    && needed * SLACK <= old;
                if fits { stored } else { store(needed / global) }
            };
            (exact(true).into_iter().zip(summaries(layout, before)).map(keep).collect(), global)
        }
    }
}

/// Encodes row-major `values` into a buffer of zeros. A block with a value that is not finite gets
/// a NaN scale.
pub fn encode(layout: &SchemeLayout, values: &[f32], scales: Scales<'_>, buffer: &mut [u8]) {
    let spec = layout.spec();
    let (scales, global) = choose_scales(layout, values, scales);
    let (leading, last) = layout.lines();
    write(layout, &scales, global, buffer, |line, positions, mut codes| {
        let (start, mut position) = (Place::default().across(leading, line), positions.start);
        while !codes.is_empty() {
            let end = last.block_end(position).min(positions.end);
            let (block, rest) = codes.split_at_mut(end - position);
            let scale = global * scales[start.along(&last, position).scale];
            spec.encode(&values[line * last.len..][position..end], scale, block);
            (position, codes) = (end, rest);
        }
    });
}

/// Fills a buffer of zeros.
pub fn write_parts(layout: &SchemeLayout, parts: &Parts, buffer: &mut [u8]) {
    let (spec, width) = (layout.spec(), layout.lines().1.len);
    write(layout, &parts.scales, parts.global, buffer, |line, positions, codes| {
        for (code, &given) in codes.iter_mut().zip(&parts.codes[line * width..][positions]) {
            *code = spec.narrow(given);
        }
    });
}

/// Packs the codes that `codes_of(line, positions, out)` gives, and the scales.
fn write(
    layout: &SchemeLayout,
    scales: &[f32],
    global: f32,
    buffer: &mut [u8],
    codes_of: impl Fn(usize, Range<usize>, &mut [u8]) + Sync,
) {
    let (spec, (leading, last)) = (layout.spec(), layout.lines());
    buffer[layout.global_at()..][..4].copy_from_slice(&global.to_le_bytes());
    for (&scale, bytes) in
        scales.iter().zip(buffer[layout.scales_at()..].chunks_exact_mut(spec.scale_bytes()))
    {
        spec.write_scale(scale, bytes);
    }

    let (bits, lines) = (spec.bits(), leading.iter().map(|axis| axis.len).product::<usize>());
    let pitch = layout.pitch();
    map_jobs(buffer[..layout.scales_at()].chunks_mut(TASK / 8 * bits), |task, bytes| {
        let mut codes = vec![0; bytes.len() * 8 / bits];
        let (first, end) = (task * TASK, task * TASK + codes.len());
        for line in first / pitch..lines.min(end.div_ceil(pitch)) {
            let span = first.max(line * pitch)..end.min(line * pitch + last.len);
            if !span.is_empty() {
                let positions = span.start - line * pitch..span.end - line * pitch;
                codes_of(line, positions, &mut codes[span.start - first..span.end - first]);
            }
        }
        write_codes(&codes, 0, bits, bytes);
    });
}
