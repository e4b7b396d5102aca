//! Feedback along a row's chain of trellis codes.
//!
//! The chain runs through rotated inputs, so `H` is rotated too. With `H = U D Uᵀ` and ones on the
//! diagonal of the upper triangle `U`, errors `Δ` cost `Σ D (Δ U)²`. The column of `U` above a place says
//! how much of each earlier error it should take on (LDLQ, arXiv 2307.13304).

use core::ops::Range;

use faer::Mat;

use super::factor::{LARGEST, cholesky};
use super::{Errors, Guide, LayerStatistics};
use crate::Result;
use crate::cpu::rotated::{Importance, Rotation};
use crate::cpu::trellis::{Chain, Encoder, Part, STRETCH};
use crate::cpu::{AnyIsa, Floats, cut};
use crate::format::rotated::blocks;
use crate::format::trellis::COIL;
use crate::format::{RotatedLayout, STEP};
use crate::hadamard::{butterflies, stages};

/// As [`Importance::left`], with feedback and without. Chosen on SmolLM2-135M and technical prose.
const LEFT: [f32; 2] = [0.3, 0.75];

/// The rotation's blocks, tap after tap.
fn all_blocks(rotation: &Rotation) -> impl Iterator<Item = Range<usize>> {
    let channels = rotation.factors.len();
    (0..rotation.taps).flat_map(move |tap| {
        blocks(channels).map(move |block| tap * channels + block.start..tap * channels + block.end)
    })
}

impl Guide<'_> {
    pub(super) fn trellis_encoder(
        &self,
        matrix: (&RotatedLayout, usize),
        values: Floats<'_>,
    ) -> Result<Encoder> {
        let importance = Importance {
            costs: &self.inputs.damped,
            left: LEFT[usize::from(self.inputs.squares.is_empty())],
        };
        Encoder::new(AnyIsa::selected(), matrix, values, Some(importance))
    }

    /// As [`Guide::rows`].
    pub(super) fn trellis_rows(
        &self,
        encoder: &Encoder,
        rows: usize,
        values: Floats<'_>,
    ) -> Result<(Vec<u8>, Errors)> {
        let (plain, fed) =
            (encoder.plain_chain(|col| self.inputs.damped[col]), self.chain(encoder)?);
        self.rows(
            rows,
            values,
            [&|rows, tile| (encoder.round_tile(rows, tile, &plain), 0.0), &|rows, tile| {
                (encoder.round_tile(rows, tile, &fed), 0.0)
            }],
        )
    }

    /// The chain with all the feedback that the statistics allow.
    pub(super) fn chain(&self, encoder: &Encoder) -> Result<Chain> {
        let (rotation, cols) = (&encoder.rotation, self.inputs.damped.len());
        let mut chain = encoder.plain_chain(|col| self.inputs.damped[col]);
        let size = |place: usize| {
            rotation.factors[place % rotation.factors.len()]
                * self.inputs.damped[rotation.column(place)].sqrt()
        };
        let mut sizes = Vec::from_iter((0..cols).map(size));
        let mut used =
            Vec::from_iter(sizes.iter().map(|size| size.abs()).filter(|size| size.is_normal()));
        if self.inputs.squares.is_empty() || used.is_empty() {
            return Ok(chain);
        }
        // In units of a usual one, and within what f32 can take apart.
        used.sort_by(f32::total_cmp);
        sizes.iter_mut().for_each(|size| {
            *size = (*size / used[used.len() / 2]).clamp(-LARGEST.sqrt(), LARGEST.sqrt())
        });
        let mut first = 0;
        for end in all_blocks(rotation).map(|block| block.end) {
            if end == cols
                || end.is_multiple_of(COIL * STEP)
                    && cols.min(end + COIL * STEP) - first > self.inputs.span
            {
                let matrix = self.rotated_moments(rotation, &sizes, first..end);
                chain.parts.push(part(&matrix, first..end, &encoder.columns, &mut chain.costs)?);
                first = end;
            }
        }
        Ok(chain)
    }

    /// `H` for some whole blocks of rotated inputs, which had these signed `sizes` before.
    fn rotated_moments(
        &self,
        rotation: &Rotation,
        sizes: &[f32],
        places: Range<usize>,
    ) -> Vec<f32> {
        let (len, sizes) = (places.len(), &sizes[places.clone()]);
        let columns = Vec::from_iter(places.clone().map(|place| rotation.column(place)));
        let mut matrix = Vec::with_capacity(len * len);
        for (&own, size) in columns.iter().zip(sizes) {
            // A column of zeros has no size, and would leave nothing to divide by.
            let entry = |(&col, other): (&usize, &f32)| {
                if col == own {
                    size * size + 1e-3
                } else {
                    self.inputs.correlation(col, own) * size * other
                }
            };
            matrix.extend(columns.iter().zip(sizes).map(entry));
        }
        for block in all_blocks(rotation).filter(|block| places.contains(&block.start)) {
            let block = block.start - places.start..block.end - places.start;
            matrix.chunks_exact_mut(len).for_each(|row| butterflies(&mut row[block.clone()]));
            stages(&mut matrix[block.start * len..block.end * len], len);
        }
        matrix
    }
}

/// Takes the matrix of some columns apart in the order of their chain, and writes their `costs`.
fn part(matrix: &[f32], cols: Range<usize>, columns: &[usize], costs: &mut [f32]) -> Result<Part> {
    let (len, places) =
        (cols.len().next_multiple_of(STEP), cols.start..cols.end.next_multiple_of(STEP));
    // Backwards, the lower factor is the upper one.
    let order = Vec::from_iter(columns[places.clone()].iter().rev().map(|col| col - cols.start));
    let mut factor =
        Mat::from_fn(len, len, |row, col| match order[row].max(order[col]) < cols.len() {
            true => matrix[order[col] * cols.len() + order[row]],
            false => f32::from(row == col),
        });
    cholesky(&mut factor)?;
    let upper = |row: usize, col: usize| factor[(len - 1 - row, len - 1 - col)];
    for (place, cost) in costs[places.clone()].iter_mut().enumerate() {
        *cost = if order[len - 1 - place] < cols.len() { upper(place, place).powi(2) } else { 0.0 };
    }
    let mut shares = Vec::with_capacity(len * (len / STRETCH + 1) / 2);
    for stretch in cut(0..len, STRETCH) {
        let start = shares.len();
        shares.resize(start + stretch.end, [0.0; STRETCH]);
        for (turn, place) in stretch.enumerate() {
            let inverse = upper(place, place).recip();
            (0..place)
                .zip(&mut shares[start..])
                .for_each(|(earlier, shares)| shares[turn] = upper(earlier, place) * inverse);
        }
    }
    Ok(Part { places, shares })
}

/// Encodes a stack of experts in a trellis format, into a buffer of zeros. They share one rotation, and each has its own `statistics`.
pub fn encode_stack(
    layout: &RotatedLayout,
    statistics: &[Option<&LayerStatistics>],
    values: Floats<'_>,
    buffer: &mut [u8],
) -> Result<Errors> {
    let (encoder, rows) = (
        Encoder::new(AnyIsa::selected(), (layout, 1), values, None)?,
        layout.rows / statistics.len(),
    );
    let (mut bytes, mut errors) = (Vec::new(), Vec::new());
    for (first, statistics) in (0..).step_by(rows).zip(statistics) {
        let values = |own: Range<usize>| values(first + own.start..first + own.end);
        let Some(statistics) = statistics else {
            bytes.extend(encoder.plain_rows(rows, &values)?);
            continue;
        };
        let (own, own_errors) = Guide::new(statistics)?.trellis_rows(&encoder, rows, &values)?;
        bytes.extend(own);
        errors.push(own_errors);
    }
    encoder.fill(&bytes, buffer);
    Ok(Errors::mean(&errors))
}
