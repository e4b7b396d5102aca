//! Encodes in one of Burn's schemes, with the same bytes as the CPU.
//!
//! ```text
//! each value: raise its block's summary to its own magnitude
//! each block: choose a scale from the summary
//! each word of codes: round the values that it holds under their scales
//! ```

pub(super) mod narrow;
pub(super) mod scales;

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::zeros;
use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::scheme::SchemeSpec;
use burn_quant_kernels::format::{LANES, SchemeLayout};
use burn_std::DType;
use cubecl::prelude::*;

use self::narrow::nearest_code;
use self::scales::{Rule, SUMMARY, block_of, largest_scale, summarize, write_scales};
use super::family::scheme::scheme_scale;
use super::launch::{buffer, cube_dim, cubes_for, empty};
use super::view::{CubeFamily, Regions, Strides};

/// As `cpu::scheme::Scales`, with tensors of f32.
pub enum Scales {
    Dynamic,
    Tight,
    Given(CubeTensor, CubeTensor),
    Kept(CubeTensor, CubeTensor),
}

/// Writes one word of codes for each unit.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn write_codes(
    values: &[u32],
    words: &mut [u32],
    regions: Regions,
    axes: Sequence<Strides>,
    count: usize,
    width: usize,
    pitch: usize,
    #[comptime] spec: SchemeSpec,
) {
    if ABSOLUTE_POS < regions.scales_at {
        let bits = comptime!(spec.bits());
        let first = ABSOLUTE_POS / 4 * comptime!(LANES * 8 / bits) + ABSOLUTE_POS % 4 * 4;
        let mut word = 0u32;
        for slot in 0..comptime!(32 / bits) {
            let code = first + slot / 4 * LANES + slot % 4;
            let index = code / pitch * width + code % pitch;
            if code % pitch < width && index < count {
                let scale = scheme_scale(&*words, &regions, block_of(index, &axes, spec), spec);
                let shift = u32::cast_from(slot % 4 * 8 + slot / 4 * bits);
                word |= nearest_code(values[index], u32::reinterpret(scale), spec) << shift;
            }
        }
        words[ABSOLUTE_POS] = word;
    }
}

/// Encodes a tensor of f32.
pub fn encode(values: CubeTensor, layout: &SchemeLayout, scales: Scales) -> CubeTensor {
    let (client, spec, view) = (&values.client.clone(), layout.spec(), layout.view());
    let (count, blocks) = (values.meta.num_elements(), layout.scales);
    let words = empty(&values, [layout.words()], DType::U32);
    // A kernel needs some buffer in every place, and an empty tensor has none.
    let cleared = |len: usize| zeros(words.device.clone(), [len.max(1)].into(), DType::U32);
    let (summaries, largest) = (cleared(SUMMARY * blocks), cleared(1));
    let usable = |tensor: CubeTensor| {
        if tensor.meta.num_elements() > 0 { into_contiguous(tensor) } else { largest.clone() }
    };
    let (rule, given, global) = match scales {
        Scales::Dynamic => (Rule::Dynamic, largest.clone(), largest.clone()),
        Scales::Tight => (Rule::Tight, largest.clone(), largest.clone()),
        Scales::Given(scales, global) => (Rule::Given, usable(scales), global),
        Scales::Kept(before, global) => (Rule::Kept, usable(before), global),
    };
    let values = usable(values);
    let cubes = |units| cubes_for(client, units);

    if count > 0 {
        let (values, before, summaries) = (buffer(&values), buffer(&given), buffer(&summaries));
        summarize::launch(
            client,
            cubes(count),
            cube_dim(),
            values,
            before,
            summaries,
            view.axes_arg(),
            count,
            spec,
            rule,
        );
    }
    if count > 0 && spec.two_level {
        largest_scale::launch(
            client,
            cubes(blocks),
            cube_dim(),
            buffer(&summaries),
            buffer(&largest),
            blocks,
            spec,
            rule,
        );
    }
    let (code_words, global_word) = (layout.scales_at() / 4, layout.global_at() / 4);
    write_scales::launch(
        client,
        cubes(1 + global_word - code_words),
        cube_dim(),
        buffer(&summaries),
        buffer(&largest),
        buffer(&given),
        buffer(&global),
        buffer(&words),
        code_words,
        global_word,
        blocks,
        spec,
        rule,
    );
    if count > 0 {
        let (last, pitch) = (layout.lines().1, layout.pitch());
        let (values, out, axes) = (buffer(&values), buffer(&words), view.axes_arg());
        write_codes::launch(
            client,
            cubes(code_words),
            cube_dim(),
            values,
            out,
            view.regions.arg(),
            axes,
            count,
            last.len,
            pitch,
            spec,
        );
    }
    words
}
