//! Causal grouped-query attention, straight from the stored keys and values.
//!
//! ```text
//! for each key head and each few of its queries, on any thread:
//!     scores = queries · keys, with a token in each lane
//!     weights = softmax(the scores of the tokens that each query sees)
//!     out = weights · values, with a channel in each lane
//! ```

mod heads;
mod history;

use bytemuck::Zeroable;
use half::f16;

use self::history::{History, Number, PAGE};
use super::AnyIsa;
use super::elementwise::exp;
use super::float::Vector;
use super::isa::{Isa, sum, with_isa};
use super::threads::{for_each_patch, threads_for};
use crate::format::{LANES, STEP, lanes};

pub use heads::Heads;

/// The queries that meet the history at once.
const ROWS: usize = 4;

/// As [`Heads::attend`].
fn attend<N: Number>(
    isa: AnyIsa,
    histories: &[History<N>],
    queries: &[f32],
    heads: usize,
    visible: usize,
    scale: f32,
    out: &mut [f32],
) {
    let (size, group) = (histories[0].size, heads / histories.len());
    let tokens = queries.len() / (heads * size);
    let threads = threads_for(8 * queries.len() * (visible + tokens / 2));
    let patch = [ROWS, group * size];
    for_each_patch(out, heads * size, patch, threads, Scratch::default, |scratch, mut patch| {
        let (first_token, first_col) = (patch.rows().start, patch.cols().start);
        let (history, count) = (&histories[first_col / (group * size)], patch.rows().len() * group);
        for first in (0..count).step_by(ROWS) {
            // Past the last query, the last one stands in.
            let places: [_; ROWS] = core::array::from_fn(|row| {
                let index = (first + row).min(count - 1);
                (first_token + index / group, index % group * size)
            });
            let rows = places.map(|(token, col)| Query {
                values: &queries[token * heads * size + first_col + col..][..size],
                visible: visible + token,
            });
            with_isa!(isa, isa => mix(isa, history, rows, scale, scratch));
            for ((token, col), mixed) in
                places.into_iter().zip(scratch.mixed.chunks(2 * history.steps()))
            {
                patch.row_mut(token)[col..][..size]
                    .copy_from_slice(&bytemuck::cast_slice(mixed)[..size]);
            }
        }
    });
}

#[derive(Clone, Copy)]
struct Query<'a> {
    values: &'a [f32],
    visible: usize,
}

#[derive(Default)]
struct Scratch {
    /// For each value of the head, that of every query.
    queries: Vec<[f32; ROWS]>,
    /// For each 16 tokens, the scores of every query, which become their weights.
    scores: Vec<[Vector; ROWS]>,
    /// The result for each query.
    mixed: Vec<Vector>,
}

fn mix<I: Isa, N: Number>(
    isa: I,
    history: &History<N>,
    rows: [Query<'_>; ROWS],
    scale: f32,
    scratch: &mut Scratch,
) {
    let visible = rows.map(|row| row.visible);
    scratch.queries.clear();
    scratch
        .queries
        .extend((0..history.size).map(|index| rows.map(|row| scale * row.values[index])));
    scratch.scores.resize(visible[ROWS - 1].next_multiple_of(PAGE) / LANES, Zeroable::zeroed());
    scratch.mixed.resize(ROWS * 2 * history.steps(), Zeroable::zeroed());
    let Scratch { queries, scores, mixed } = scratch;
    isa.run(
        #[inline(always)]
        || {
            match I::VECTORS >= 32 {
                true => score::<I, N, 4>(isa, history, queries, scores),
                false => score::<I, N, 1>(isa, history, queries, scores),
            }
            let totals = soften(isa, scores, visible);
            match I::VECTORS >= 32 {
                true if history.steps().is_multiple_of(2) => {
                    weigh::<I, N, 4>(isa, history, scores, visible, totals, mixed)
                }
                true => weigh::<I, N, 2>(isa, history, scores, visible, totals, mixed),
                false => weigh::<I, N, 1>(isa, history, scores, visible, totals, mixed),
            }
        },
    );
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn score<I: Isa, N: Number, const WIDTH: usize>(
    isa: I,
    history: &History<N>,
    queries: &[[f32; ROWS]],
    scores: &mut [[Vector; ROWS]],
) {
    let (size, steps) = (history.size, history.steps());
    for (index, scores) in scores.as_chunks_mut::<WIDTH>().0.iter_mut().enumerate() {
        let mut totals = [[isa.splat(0.0); ROWS]; WIDTH];
        for (step, queries) in queries.chunks(STEP).enumerate() {
            let (mut keys, mut scales) = ([&history.keys[..0]; WIDTH], [isa.splat(1.0); WIDTH]);
            for w in 0..WIDTH {
                let block = index * WIDTH + w;
                keys[w] = &history.keys[block * size + step * STEP..][..queries.len()];
                if N::SCALED {
                    scales[w] = f16::load(isa, &history.key_scales[block * steps + step]);
                }
            }
            for (at, queries) in queries.iter().enumerate() {
                for w in 0..WIDTH {
                    let key = N::load(isa, &keys[w][at]);
                    let key = if N::SCALED { isa.mul(key, scales[w]) } else { key };
                    for r in 0..ROWS {
                        totals[w][r] = isa.mul_add(key, isa.splat(queries[r]), totals[w][r]);
                    }
                }
            }
        }
        for w in 0..WIDTH {
            for r in 0..ROWS {
                scores[w][r].0 = isa.store(totals[w][r]);
            }
        }
    }
}

/// Turns the visible scores into weights that still need dividing by their totals.
#[inline(always)]
fn soften<I: Isa>(isa: I, scores: &mut [[Vector; ROWS]], visible: [usize; ROWS]) -> [f32; ROWS] {
    let mut totals = [0.0; ROWS];
    for (r, visible) in visible.into_iter().enumerate() {
        let scores = &mut scores[..visible.div_ceil(LANES)];
        let (last, valid) = (&mut scores[(visible - 1) / LANES][r].0, (visible - 1) % LANES);
        *last = lanes!(i => if i <= valid { last[i] } else { f32::NEG_INFINITY });
        let mut peaks = [f32::NEG_INFINITY; LANES];
        for scores in &*scores {
            peaks = lanes!(i => if scores[r].0[i] > peaks[i] { scores[r].0[i] } else { peaks[i] });
        }
        let (peak, mut total) = (peaks.into_iter().fold(f32::NEG_INFINITY, f32::max), [0.0; LANES]);
        for scores in scores {
            scores[r].0 = isa.store(exp(isa, isa.add(isa.load(&scores[r].0), isa.splat(-peak))));
            total = lanes!(i => total[i] + scores[r].0[i]);
        }
        totals[r] = sum(total);
    }
    totals
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn weigh<I: Isa, N: Number, const WIDTH: usize>(
    isa: I,
    history: &History<N>,
    weights: &[[Vector; ROWS]],
    visible: [usize; ROWS],
    totals: [f32; ROWS],
    out: &mut [Vector],
) {
    let steps = history.steps();
    for first in (0..2 * steps).step_by(WIDTH) {
        let mut sums = [[isa.splat(0.0); WIDTH]; ROWS];
        // Expands to the sums' step for one token, for the queries that `sees`.
        macro_rules! add {
            ($token:ident, $r:ident => $sees:expr) => {
                let stored = &history.values[$token * 2 * steps + first..][..WIDTH];
                let weights = &weights[$token / LANES];
                for w in 0..WIDTH {
                    let mut value = N::load(isa, &stored[w]);
                    if N::SCALED {
                        let scale = history.value_scales[$token * steps + (first + w) / 2];
                        value = isa.mul(value, f16::load(isa, &[scale; LANES]));
                    }
                    for $r in (0..ROWS).filter(|&$r| $sees) {
                        let weight = isa.splat(weights[$r].0[$token % LANES]);
                        sums[$r][w] = isa.mul_add(value, weight, sums[$r][w]);
                    }
                }
            };
        }
        for token in 0..visible[0] {
            add!(token, r => r < ROWS);
        }
        // A weight of zero would not keep a later token's NaN out.
        for token in visible[0]..visible[ROWS - 1] {
            add!(token, r => token < visible[r]);
        }
        for r in 0..ROWS {
            for w in 0..WIDTH {
                out[r * 2 * steps + first + w].0 =
                    isa.store(isa.mul(sums[r][w], isa.splat(1.0 / totals[r])));
            }
        }
    }
}
