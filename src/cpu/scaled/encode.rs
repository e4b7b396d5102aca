//! Encodes as bitsandbytes does, with each code the nearest under the scale that is really stored.

use core::ops::Range;

use rayon::prelude::*;

use super::convert::{fill_tiles, write_row};
use crate::format::absmax::{E4M3, FloatLevels};
use crate::format::scaled::{DYNAMIC_LEVELS, NESTED_BLOCK, float_at};
use crate::format::{LANES, Scaled};

/// Cuts the values that start at index `first` of the tensor where blocks end.
fn by_block(first: usize, len: usize, block: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (first / block..(first + len).div_ceil(block)).map(move |index| {
        (index, (index * block).saturating_sub(first)..len.min((index + 1) * block - first))
    })
}

/// Asks `values` for each row twice: blocks may cross rows, so all scales come before any code.
pub fn encode<E: Send>(
    scaled: &Scaled,
    values: impl Fn(Range<usize>) -> Result<Vec<f32>, E> + Sync,
    buffer: &mut [u8],
) -> Result<(), E> {
    let (format, block, cols) = (scaled.format, scaled.block(), scaled.cols);
    let ranges = block_ranges(scaled, &values)?;
    let mut zero_bytes = Vec::new();
    let mut zeros = vec![0.0; ranges.len()];
    if format.zero_point {
        zeros = ranges.iter().map(|(low, high)| (low + high) / 2.0).collect();
        // Without an offset, a block of zeros keeps a zero point of exactly zero.
        zero_bytes = store(&zeros, format.double, !zeros.contains(&0.0));
        let both = zero_bytes.repeat(2);
        let stored = scaled.numbers(&both).0;
        zeros = (0..ranges.len()).map(|index| stored.get(index)).collect();
    }
    let reach = |((low, high), zero): (&(f32, f32), &f32)| {
        (high - zero).max(zero - low).abs() / format.levels.highest()
    };
    let scales: Vec<_> = ranges.iter().zip(&zeros).map(reach).collect();
    let numbers = [store(&scales, format.double, true), zero_bytes].concat();
    buffer[scaled.scales_at()..][..numbers.len()].copy_from_slice(&numbers);

    let (scales, nearest) = (scaled.numbers(&numbers).0, Nearest::new(format.levels));
    fill_tiles(scaled, buffer, |mut tile, rows| {
        let mut values = values(rows.clone())?;
        let mut codes = vec![0; values.len()];
        for (index, part) in by_block(rows.start * cols, values.len(), block) {
            values[part.clone()].iter_mut().for_each(|value| *value -= zeros[index]);
            match format.levels {
                FloatLevels::FP8 => {
                    E4M3.encode(&values[part.clone()], scales.get(index), &mut codes[part])
                }
                _ => nearest.encode(&values[part.clone()], scales.get(index), &mut codes[part]),
            }
        }
        for (lane, codes) in codes.chunks(cols).enumerate() {
            write_row(&mut tile, format.levels.bits(), lane, codes);
        }
        Ok(())
    })
}

/// The lowest and highest value of each block.
fn block_ranges<E: Send>(
    scaled: &Scaled,
    values: &(impl Fn(Range<usize>) -> Result<Vec<f32>, E> + Sync),
) -> Result<Vec<(f32, f32)>, E> {
    const EMPTY: (f32, f32) = (f32::INFINITY, f32::NEG_INFINITY);
    let widen = |(low, high): (f32, f32), (a, b): (f32, f32)| (low.min(a), high.max(b));
    let of_tile = |tile: usize| {
        let values = values(tile * LANES..scaled.rows.min((tile + 1) * LANES))?;
        let parts = by_block(tile * LANES * scaled.cols, values.len(), scaled.block());
        Ok(parts.map(|(_, part)| values[part].iter().map(|&x| (x, x)).fold(EMPTY, widen)).collect())
    };
    let tiles = if scaled.cols == 0 { 0 } else { scaled.rows.div_ceil(LANES) };
    let tiles: Vec<Result<Vec<_>, E>> = (0..tiles).into_par_iter().map(of_tile).collect();
    let mut ranges = vec![EMPTY; scaled.blocks()];
    for (tile, parts) in tiles.into_iter().enumerate() {
        let ranges = &mut ranges[tile * LANES * scaled.cols / scaled.block()..];
        ranges.iter_mut().zip(parts?).for_each(|(range, part)| *range = widen(*range, part));
    }
    Ok(ranges)
}

/// A number for each block, as memory holds them.
fn store(numbers: &[f32], double: bool, centred: bool) -> Vec<u8> {
    if !double {
        return bytemuck::cast_slice(numbers).to_vec();
    }
    let mean = numbers.iter().copied().map(f64::from).sum::<f64>() / numbers.len().max(1) as f64;
    let offset = if centred { mean as f32 } else { 0.0 };
    let middles: Vec<_> = (1..256)
        .map(|code| (float_at(DYNAMIC_LEVELS, code - 1) + float_at(DYNAMIC_LEVELS, code)) / 2.0)
        .collect();
    let (mut bytes, mut floats) = (Vec::new(), Vec::new());
    for numbers in numbers.chunks(NESTED_BLOCK) {
        let peak = numbers.iter().fold(0f32, |peak, number| peak.max((number - offset).abs()));
        let target = |number: &f32| if peak > 0.0 { (number - offset) / peak } else { 0.0 };
        bytes.extend(
            numbers
                .iter()
                .map(target)
                .map(|target| middles.partition_point(|&middle| middle < target) as u8),
        );
        floats.push(peak);
    }
    floats.push(offset);
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes.extend(bytemuck::cast_slice::<_, u8>(&floats));
    bytes
}

/// Sixteen levels in ascending order: their codes, and the points midway between them.
struct Nearest {
    codes: [u8; 16],
    middles: [f32; 15],
}

impl Nearest {
    fn new(levels: FloatLevels) -> Self {
        let level = |code: u8| levels.table()[usize::from(code)];
        let mut codes: [u8; 16] = core::array::from_fn(|code| code as u8);
        codes.sort_by(|&a, &b| level(a).total_cmp(&level(b)));
        Self {
            codes,
            middles: core::array::from_fn(|rank| {
                (level(codes[rank]) + level(codes[rank + 1])) / 2.0
            }),
        }
    }

    fn encode(&self, values: &[f32], scale: f32, codes: &mut [u8]) {
        let scale = if scale == 0.0 { f32::INFINITY } else { scale };
        for (rank, value) in codes.iter_mut().zip(values) {
            let target = value / scale;
            *rank =
                self.middles.iter().map(|&middle| u32::from(target > middle)).sum::<u32>() as u8;
        }
        codes.iter_mut().for_each(|code| *code = self.codes[usize::from(*code) % 16]);
    }
}
