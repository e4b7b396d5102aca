//! Rounds new values along a chain's old path, which leaves each a choice among a quarter of the levels.

use core::array::from_fn;

use super::unpack;
use crate::Result;
use crate::cpu::family::Floats;
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::rotated::Rotation;
use crate::cpu::threads::map_jobs;
use crate::format::block::search::ratio;
use crate::format::rotated::LevelsLayout;
use crate::format::trellis::{FLIP_TAPS, LOWEST_TAPS, MEMORY, column, places};
use crate::format::{LANES, Lanes, Line, RotatedLayout, Tile, Trellis, lanes};

type Words = [u32; LANES];

/// Replaces the upper bits of a buffer's codes.
pub fn round_again(
    isa: AnyIsa,
    layout: &RotatedLayout,
    values: Floats<'_>,
    buffer: &mut [u8],
) -> Result<()> {
    let LevelsLayout::Trellis(levels) = layout.levels() else {
        unreachable!("its levels are bytes")
    };
    let rotation = Rotation::of(layout, buffer);
    let done = map_jobs(levels.tiles_mut(buffer), |index, tile| {
        let (first, mut columns) = (index * LANES, vec![[0.0; LANES]; layout.cols]);
        for (lane, row) in
            values(first..layout.rows.min(first + LANES))?.chunks_exact(layout.cols).enumerate()
        {
            columns.iter_mut().zip(row).for_each(|(column, &value)| column[lane] = value);
        }
        let (targets, scales) =
            (rotation.to_levels(isa, &columns), unpack::scales(&Tile::new(&[], tile.headers)));
        let (format, inverses) = (levels.format_of(first), lanes!(i => ratio(1.0, scales[i])));
        with_isa!(isa, isa => isa.run(#[inline(always)] || round_tile(format, &targets, inverses, tile.lines)));
        Ok(())
    });
    done.into_iter().collect()
}

#[inline(always)]
fn parity(history: u32, taps: u32) -> u32 {
    (0..=MEMORY).fold(0, |sum, back| sum ^ (history & taps) >> back) & 1
}

#[inline(always)]
fn round_tile(format: Trellis, targets: &[Lanes], inverses: Lanes, lines: &mut [Line]) {
    let (bits, levels) = (format.bits(), format.levels());
    // Where each next level takes over, for either lowest bit.
    let middle = |at: usize| (f32::from(levels[at]) + f32::from(levels[at + 2])) / 2.0;
    let rungs =
        Vec::from_iter((0..levels.len() - 2).step_by(2).map(|at| [middle(at), middle(at + 1)]));
    let mut history: Words = [0; LANES];
    for [step, bit] in places(lines.len() / bits) {
        let Some(([path], upper)) = lines[step * bits..][..bits].split_first_chunk_mut() else {
            continue;
        };
        let path: Words = bytemuck::cast(*path);
        history = from_fn(|i| history[i] << 1 | path[i] >> bit & 1);
        let Some(target) = targets.get(column([step, bit])) else { continue };
        let target = lanes!(i => target[i] * inverses[i]);
        let target = lanes!(i => if parity(history[i], FLIP_TAPS) == 1 { -1.0 - target[i] } else { target[i] });
        let (lowest, mut rank): (Words, Words) =
            (from_fn(|i| parity(history[i], LOWEST_TAPS)), [0; LANES]);
        for &[even, odd] in &rungs {
            rank = from_fn(|i| {
                rank[i] + u32::from(target[i] > if lowest[i] == 1 { odd } else { even })
            });
        }
        for (plane, line) in upper.iter_mut().enumerate() {
            let old: Words = bytemuck::cast(*line);
            *line = bytemuck::cast::<Words, _>(from_fn(|i| {
                old[i] & !(1 << bit) | (rank[i] >> plane & 1) << bit
            }));
        }
    }
}
