//! What training changes in a packed matrix: its codes under the same scales, or its scales under the same codes.
//!
//! A layout here shows its whole buffer, and is not empty.

use half::bf16;

use super::family::{self, Floats};
use super::isa::AnyIsa;
use super::trellis;
use crate::Result;
use crate::format::grouped::{Offset, ScaleType};
use crate::format::rotated::LevelsLayout;
use crate::format::{LANES, Layout, RotatedLayout, Scale, TileMut};

/// Whether its encoder searches, so that [`round_again`] is much faster.
pub fn keeps_scales(layout: &Layout) -> bool {
    match layout {
        Layout::Block(_) => true,
        Layout::Grouped(layout) => !layout.format.ordered,
        Layout::Rotated(layout) => matches!(layout.levels(), LevelsLayout::Trellis(_)),
        _ => false,
    }
}

/// Gives each value the nearest code under the buffer's scales. Trellis codes keep their paths too.
pub fn round_again(
    isa: AnyIsa,
    layout: &Layout,
    values: Floats<'_>,
    buffer: &mut [u8],
) -> Result<()> {
    match layout {
        Layout::Block(layout) => family::block::round_again(isa, layout, values, buffer),
        Layout::Grouped(layout) => family::grouped::round_again(layout, values, buffer),
        Layout::Rotated(layout) => trellis::round_again(isa, layout, values, buffer),
        _ => unreachable!("callers check that it keeps its scales"),
    }
}

/// The columns that share a scale, if the scales are floats that can take any small change.
pub fn scale_group(layout: &Layout) -> Option<usize> {
    match layout {
        Layout::Block(layout) => Some(layout.format.spec())
            .filter(|spec| spec.scale == Scale::F16)
            .map(|spec| spec.block),
        Layout::Grouped(layout) => (!layout.format.ordered).then(|| layout.group()),
        Layout::Absmax(layout) => Some(layout.block())
            .filter(|&block| !layout.format.double && layout.cols.is_multiple_of(block)),
        Layout::Rotated(layout) => Some(layout.cols),
        _ => None,
    }
}

/// The columns that share a factor, if the layout has factors.
pub fn factor_group(layout: &Layout, buffer: &[u8]) -> Option<usize> {
    let Layout::Rotated(layout) = layout else { return None };
    layout.read_rotation(buffer).ok().map(|(taps, _)| taps)
}

/// Multiplies each [`scale_group`] of each row by its gain, and each [`factor_group`] by its own.
///
/// It gives whether all numbers are still finite.
pub fn rescale(layout: &Layout, buffer: &mut [u8], gains: &[f32], factor_gains: &[f32]) -> bool {
    let groups = gains.len() / layout.matrix()[0];
    match layout {
        Layout::Block(layout) => {
            let fields = 1 + usize::from(layout.format.spec().minimum);
            rescale_tiles(layout.tiles_mut(buffer), (ScaleType::F16, fields), gains, groups)
        }
        Layout::Grouped(layout) => {
            let fields = 1 + usize::from(layout.format.offset() == Offset::Bias);
            rescale_tiles(layout.tiles_mut(buffer), (layout.format.scale, fields), gains, groups)
        }
        Layout::Absmax(layout) => {
            let all = buffer[layout.scales_at()..].chunks_exact_mut(4);
            let count = gains.len() * (1 + usize::from(layout.format.zero_point));
            all.zip(gains.iter().cycle())
                .take(count)
                .all(|(own, &gain)| multiply(ScaleType::F32, own, gain))
        }
        Layout::Rotated(layout) => rescale_rotated(layout, buffer, gains, factor_gains),
        _ => unreachable!("callers check that it has such scales"),
    }
}

fn multiply(kind: ScaleType, bytes: &mut [u8], gain: f32) -> bool {
    kind.write(kind.read(bytes) * gain, bytes);
    kind.read(bytes).is_finite()
}

/// Each group's header starts with so many fields, of a number for each row.
fn rescale_tiles<'a>(
    tiles: impl Iterator<Item = TileMut<'a>>,
    (kind, fields): (ScaleType, usize),
    gains: &[f32],
    groups: usize,
) -> bool {
    let (width, mut are_finite) = (if kind == ScaleType::F32 { 4 } else { 2 }, true);
    for (tile, gains) in tiles.zip(gains.chunks(LANES * groups)) {
        for (group, header) in
            tile.headers.chunks_exact_mut(tile.headers.len() / groups).enumerate()
        {
            for field in header.chunks_exact_mut(LANES * width).take(fields) {
                for (own, row) in field.chunks_exact_mut(width).zip(gains.chunks(groups)) {
                    are_finite &= multiply(kind, own, row[group]);
                }
            }
        }
    }
    are_finite
}

fn rescale_rotated(
    layout: &RotatedLayout,
    buffer: &mut [u8],
    gains: &[f32],
    factor_gains: &[f32],
) -> bool {
    let (taps, mut factors) = layout.read_rotation(buffer).expect("a buffer has been checked");
    factors
        .iter_mut()
        .zip(factor_gains)
        .for_each(|(factor, gain)| *factor = bf16::from_f32(*factor * gain).to_f32());
    // No factor may pass one, and a power of two moves to the rows' scales without rounding.
    let moved =
        factors.iter().fold(1f32, |most, factor| most.max(factor.abs())).log2().ceil().exp2();
    factors.iter_mut().for_each(|factor| *factor /= moved);
    layout.write_rotation(taps, &factors, buffer);
    let gains = Vec::from_iter(gains.iter().map(|gain| gain * moved));
    factors.iter().all(|factor| factor.is_finite())
        && match layout.levels() {
            LevelsLayout::Bytes(levels) => {
                rescale_tiles(levels.tiles_mut(buffer), (ScaleType::F32, 1), &gains, 1)
            }
            LevelsLayout::Trellis(levels) => {
                rescale_tiles(levels.tiles_mut(buffer), (ScaleType::BF16, 1), &gains, 1)
            }
        }
}
