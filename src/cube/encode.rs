//! Fills a new row-major grid, with the same bytes as the CPU.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::zeros;
use burn_cubecl::tensor::CubeTensor;
use burn_std::DType;
use cubecl::prelude::*;

use super::launch::{buffer, cube_dim, cubes_for, empty};
use super::narrow::nearest_code;
use super::read::{Axis, Regions, View, grid_scale};
use super::scales::{Rule, SUMMARY, block_of, largest_scale, summarize, write_scales};
use crate::format::scheme::Coding;
use crate::format::{Grid, LANES, Layout};

/// As `cpu::grid::Scales`, with tensors of f32.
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
    axes: Sequence<Axis>,
    count: usize,
    width: usize,
    pitch: usize,
    #[comptime] coding: Coding,
) {
    if ABSOLUTE_POS < regions.scales {
        let bits = comptime!(coding.bits());
        let first = ABSOLUTE_POS / 4 * comptime!(LANES * 8 / bits) + ABSOLUTE_POS % 4 * 4;
        let mut word = 0u32;
        for slot in 0..comptime!(32 / bits) {
            let code = first + slot / 4 * LANES + slot % 4;
            let index = code / pitch * width + code % pitch;
            if code % pitch < width && index < count {
                let scale = grid_scale(&*words, &regions, block_of(index, &axes, coding), coding);
                let shift = u32::cast_from(slot % 4 * 8 + slot / 4 * bits);
                word |= nearest_code(values[index], u32::reinterpret(scale), coding) << shift;
            }
        }
        words[ABSOLUTE_POS] = word;
    }
}

/// Encodes a tensor of f32.
pub fn encode(values: CubeTensor, grid: &Grid, scales: Scales) -> CubeTensor {
    let (client, coding, view) =
        (&values.client.clone(), grid.coding(), View::of(&Layout::Grid(grid.clone())));
    let (count, blocks) = (values.meta.num_elements(), grid.scales);
    let words = empty(&values, [grid.words()], DType::U32);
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
            view.all_axes(),
            count,
            coding,
            rule,
        );
    }
    if count > 0 && coding.two_level {
        largest_scale::launch(
            client,
            cubes(blocks),
            cube_dim(),
            buffer(&summaries),
            buffer(&largest),
            blocks,
            coding,
            rule,
        );
    }
    let (code_words, global_word) = (grid.scales_at() / 4, grid.global_at() / 4);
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
        coding,
        rule,
    );
    if count > 0 {
        let (leading, last) = grid.lines();
        let pitch = leading.last().map_or(last.len, |axis| axis.code_stride);
        let (values, out, axes) = (buffer(&values), buffer(&words), view.all_axes());
        write_codes::launch(
            client,
            cubes(code_words),
            cube_dim(),
            values,
            out,
            view.regions(),
            axes,
            count,
            last.len,
            pitch,
            coding,
        );
    }
    words
}
