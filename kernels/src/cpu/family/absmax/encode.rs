//! Encodes as bitsandbytes does, with each code the nearest under the scale that is really stored.

use core::ops::Range;

use super::file::fill_tiles;
use crate::cpu::threads::map_jobs;
use crate::format::absmax::{DYNAMIC_LEVELS, NESTED_BLOCK, float_at};
use crate::format::absmax::{E4M3, FloatLevels};
use crate::format::{AbsmaxLayout, LANES};

/// Cuts the values that start at index `first` of the tensor where blocks end.
fn by_block(first: usize, len: usize, block: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (first / block..(first + len).div_ceil(block)).map(move |index| {
        (index, (index * block).saturating_sub(first)..len.min((index + 1) * block - first))
    })
}

/// The scales and the zero points, as memory holds them.
pub(super) fn choose_numbers<E: Send>(
    layout: &AbsmaxLayout,
    values: &(impl Fn(Range<usize>) -> Result<Vec<f32>, E> + Sync),
    importance: Option<&[f32]>,
) -> Result<Vec<u8>, E> {
    let (format, ranges) = (layout.format, block_ranges(layout, values)?);
    let mut zero_bytes = Vec::new();
    let mut zeros = vec![0.0; ranges.len()];
    if format.zero_point {
        zeros = zero_points(layout, values, importance, &ranges)?;
        // Without an offset, a block of zeros keeps a zero point of exactly zero.
        zero_bytes = store(&zeros, format.double, !zeros.contains(&0.0));
        let both = zero_bytes.repeat(2);
        let stored = layout.numbers(&both).0;
        zeros = (0..ranges.len()).map(|index| stored.get(index)).collect();
    }
    let scales =
        ranges.iter().zip(&zeros).map(|(&range, &zero)| scale_around(zero, range, format.levels));
    let scales: Vec<_> = scales.collect();
    Ok([store(&scales, format.double, true), zero_bytes].concat())
}

/// Asks `values` for each row more than once: blocks may cross rows, so all scales come before any code.
pub fn encode<E: Send>(
    layout: &AbsmaxLayout,
    values: impl Fn(Range<usize>) -> Result<Vec<f32>, E> + Sync,
    buffer: &mut [u8],
) -> Result<(), E> {
    let (format, block, cols) = (layout.format, layout.block(), layout.cols);
    let numbers = choose_numbers(layout, &values, None)?;
    buffer[layout.scales_at()..][..numbers.len()].copy_from_slice(&numbers);

    let ((scales, zeros), nearest) = (layout.numbers(&numbers), Nearest::new(format.levels));
    fill_tiles(layout, buffer, |mut tile, rows| {
        let mut values = values(rows.clone())?;
        let mut codes = vec![0; values.len()];
        for (index, part) in by_block(rows.start * cols, values.len(), block) {
            let zero = zeros.map_or(0.0, |zeros| zeros.get(index));
            values[part.clone()].iter_mut().for_each(|value| *value -= zero);
            nearest.encode(&values[part.clone()], scales.get(index), &mut codes[part]);
        }
        for (lane, codes) in codes.chunks(cols).enumerate() {
            tile.write_codes(format.levels.bits(), lane, codes);
        }
        Ok(())
    })
}

/// The scale at which the levels around `zero` reach both ends of a range.
fn scale_around(zero: f32, (low, high): (f32, f32), levels: FloatLevels) -> f32 {
    (high - zero).max(zero - low).abs() / levels.highest()
}

/// The lowest and highest value of each block.
fn block_ranges<E: Send>(
    layout: &AbsmaxLayout,
    values: &(impl Fn(Range<usize>) -> Result<Vec<f32>, E> + Sync),
) -> Result<Vec<(f32, f32)>, E> {
    const EMPTY: (f32, f32) = (f32::INFINITY, f32::NEG_INFINITY);
    let widen = |(low, high): (f32, f32), (a, b): (f32, f32)| (low.min(a), high.max(b));
    let range = |_, part: &[f32]| part.iter().map(|&x| (x, x)).fold(EMPTY, widen);
    summarize_blocks(layout, values, EMPTY, range, widen)
}

/// The zero point that leaves each block the least error. Levels are densest around it, so the
/// middle of the range is a poor place for it when the values crowd at one end.
fn zero_points<E: Send>(
    layout: &AbsmaxLayout,
    values: &(impl Fn(Range<usize>) -> Result<Vec<f32>, E> + Sync),
    importance: Option<&[f32]>,
    ranges: &[(f32, f32)],
) -> Result<Vec<f32>, E> {
    const PLACES: [f32; 7] = [0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8];
    let (levels, nearest) = (layout.format.levels, Nearest::new(layout.format.levels));
    let zero_at = |place: f32, (low, high): (f32, f32)| low * (1.0 - place) + high * place;
    let errors = |first: usize, part: &[f32]| {
        let index = first / layout.block();
        let weight = |at: usize| importance.map_or(1.0, |all| f64::from(all[at % layout.cols]));
        let (mut centred, mut codes) = (part.to_vec(), vec![0; part.len()]);
        PLACES.map(|place| {
            let zero = zero_at(place, ranges[index]);
            let scale = scale_around(zero, ranges[index], levels);
            centred.iter_mut().zip(part).for_each(|(centred, value)| *centred = value - zero);
            nearest.encode(&centred, scale, &mut codes);
            let decoded = codes.iter().map(|&code| scale * levels.table()[usize::from(code)]);
            let misses = decoded.zip(&centred).map(|(a, b)| f64::from(a - b).powi(2));
            (first..).zip(misses).map(|(at, miss)| weight(at) * miss).sum::<f64>()
        })
    };
    let add =
        |a: [f64; PLACES.len()], b: [f64; PLACES.len()]| core::array::from_fn(|i| a[i] + b[i]);
    let errors = summarize_blocks(layout, values, [0.0; PLACES.len()], errors, add)?;
    let best = |(errors, &range): (&[f64; PLACES.len()], _)| {
        let least = errors.iter().zip(PLACES).min_by(|a, b| a.0.total_cmp(b.0));
        zero_at(least.expect("there are places").1, range)
    };
    Ok(errors.iter().zip(ranges).map(best).collect())
}

/// Summarizes the part of each block that lies in each tile, and merges a block's parts in order.
/// `summarize` takes the index of a part's first value in the tensor.
fn summarize_blocks<T: Copy + Send, E: Send>(
    layout: &AbsmaxLayout,
    values: &(impl Fn(Range<usize>) -> Result<Vec<f32>, E> + Sync),
    empty: T,
    summarize: impl Fn(usize, &[f32]) -> T + Sync,
    merge: impl Fn(T, T) -> T,
) -> Result<Vec<T>, E> {
    let of_tile = |tile: usize| {
        let values = values(tile * LANES..layout.rows.min((tile + 1) * LANES))?;
        let first = tile * LANES * layout.cols;
        let parts = by_block(first, values.len(), layout.block());
        Ok(parts.map(|(_, part)| summarize(first + part.start, &values[part])).collect())
    };
    let tiles = if layout.cols == 0 { 0 } else { layout.rows.div_ceil(LANES) };
    let tiles: Vec<Result<Vec<_>, E>> = map_jobs(0..tiles, |tile, _| of_tile(tile));
    let mut blocks = vec![empty; layout.blocks()];
    for (tile, parts) in tiles.into_iter().enumerate() {
        let blocks = &mut blocks[tile * LANES * layout.cols / layout.block()..];
        blocks.iter_mut().zip(parts?).for_each(|(block, part)| *block = merge(*block, part));
    }
    Ok(blocks)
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

/// Finds the nearest level.
pub(super) struct Nearest {
    levels: FloatLevels,
    /// Of sixteen levels in ascending order: their codes, and the points midway between them.
    codes: [u8; 16],
    middles: [f32; 15],
}

impl Nearest {
    pub fn new(levels: FloatLevels) -> Self {
        let level = |code: u8| levels.table()[usize::from(code)];
        let mut codes: [u8; 16] = core::array::from_fn(|code| code as u8);
        codes.sort_by(|&a, &b| level(a).total_cmp(&level(b)));
        Self {
            levels,
            codes,
            middles: core::array::from_fn(|rank| {
                (level(codes[rank]) + level(codes[rank + 1])) / 2.0
            }),
        }
    }

    pub fn encode(&self, values: &[f32], scale: f32, codes: &mut [u8]) {
        if self.levels == FloatLevels::FP8 {
            return E4M3.encode(values, scale, codes);
        }
        let scale = if scale == 0.0 { f32::INFINITY } else { scale };
        for (rank, value) in codes.iter_mut().zip(values) {
            let target = value / scale;
            *rank =
                self.middles.iter().map(|&middle| u32::from(target > middle)).sum::<u32>() as u8;
        }
        codes.iter_mut().for_each(|code| *code = self.codes[usize::from(*code) % 16]);
    }
}
