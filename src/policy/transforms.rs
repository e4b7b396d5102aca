//! Tells a fixed transform, such as a Fourier basis or a mel filter bank, from a trained weight.
//!
//! Those separate signals that differ by many orders of size, so rounding lets the loud ones drown the
//! others. A module does not say which of its matrices were trained, but their values do.

use super::choose::Sample;
use crate::Result;
use crate::tensor::floats;

const SAMPLED_ROWS: usize = 24;
/// A smaller matrix could have either pattern by chance.
const SHORTEST_SIDE: usize = 8;

pub fn is_fixed_transform(
    index: usize,
    [rows, cols]: [usize; 2],
    sample: Sample<'_>,
) -> Result<bool> {
    if rows.min(cols) < SHORTEST_SIDE {
        return Ok(false);
    }
    let count = rows.min(SAMPLED_ROWS);
    let values = floats(sample(index, &Vec::from_iter((0..count).map(|at| at * rows / count)))?);
    Ok(is_filter_bank(&values) || are_waves(values.chunks(cols)))
}

/// Mostly zeros, and nothing negative.
fn is_filter_bank(values: &[f32]) -> bool {
    let used = values.iter().filter(|&&value| value != 0.0).count();
    used > 0 && 10 * used <= 3 * values.len() && values.iter().all(|&value| value >= 0.0)
}

/// Whether most rows are waves, with frequencies that differ. A wave under a smooth window counts.
fn are_waves<'a>(rows: impl ExactSizeIterator<Item = &'a [f32]>) -> bool {
    let count = rows.len();
    let mut cosines = Vec::from_iter(rows.filter_map(cosine_of_wave));
    cosines.sort_by(f64::total_cmp);
    4 * cosines.len() >= 3 * count && cosines[cosines.len() - 1] - cosines[0] > 0.25
}

/// In a wave of frequency `w`, the mean of a value's two neighbours is `cos w` times the value.
fn cosine_of_wave(row: &[f32]) -> Option<f64> {
    let [mut own, mut mixed, mut around] = [0.0; 3];
    for three in row.windows(3) {
        let (value, mean) = (f64::from(three[1]), f64::from(three[0] + three[2]) / 2.0);
        (own, mixed, around) = (own + value * value, mixed + value * mean, around + mean * mean);
    }
    // For noise, what the fit leaves is half of `own`.
    (around - mixed * mixed / own < 0.03 * own).then_some(mixed / own)
}
