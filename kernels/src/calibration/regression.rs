//! Finds the part of what a layer's outputs miss that its inputs predict (after QEP, arXiv 2504.09629).

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place, solve_upper_triangular_in_place,
};
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::factor::cholesky;
use super::{Moments, Room, add_squares};
use crate::cpu::threads::map_jobs;
use crate::{Error, Result};

/// One batch in so many is held out, until there are so many rows.
const HELD_OUT: usize = 8;
const MOST_HELD_OUT: usize = 3072;
/// The outputs that a thread takes at a time.
const STRIP: usize = 64;
/// What may be added to each input's square, as a share of it. The rows that were held out choose.
const RIDGES: [f32; 4] = [0.01, 0.05, 0.25, 1.25];

pub struct Regression {
    pub inputs: Moments,
    /// The rows in the sums.
    pub count: u64,
    /// For each output, the sum of what it misses times each input.
    products: Vec<f32>,
    /// The inputs and the misses. Rows of one batch may be much alike, so batches stay whole.
    held_out: [Vec<f32>; 2],
    batches: usize,
    room: Room,
}

impl Regression {
    /// Neither is zero.
    pub fn new(inputs: usize, outputs: usize) -> Result<Self> {
        let mut room = Room::new(usize::MAX, None);
        let (products, held_out) = (vec![0.0; inputs * outputs], Default::default());
        Ok(Self {
            inputs: Moments::zeros(inputs, inputs, &mut room)?,
            count: 0,
            products,
            held_out,
            batches: 0,
            room,
        })
    }

    /// The outputs and the inputs.
    pub fn dims(&self) -> [usize; 2] {
        [self.products.len() / self.inputs.len(), self.inputs.len()]
    }

    /// Both have a row for each sample.
    pub fn add(&mut self, inputs: &[f32], misses: &[f32]) -> Result<()> {
        if !inputs.iter().chain(misses).all(|value| value.is_finite()) {
            return Err(Error::Statistics(
                "its inputs, or what it misses, are not finite".to_owned(),
            ));
        }
        let ([outputs, len], [held_inputs, held_misses]) = (self.dims(), &mut self.held_out);
        let rows = inputs.len() / len;
        self.batches += 1;
        if self.batches % HELD_OUT == 2 && held_inputs.len() < MOST_HELD_OUT * len {
            held_inputs.extend(inputs.iter().take(MOST_HELD_OUT * len));
            held_misses.extend(misses.iter().take(MOST_HELD_OUT * outputs));
            return Ok(());
        }
        let (columns, misses) = (
            MatRef::from_column_major_slice(inputs, len, rows),
            MatRef::from_row_major_slice(misses, rows, outputs),
        );
        map_jobs(self.products.chunks_mut(STRIP * len), |strip, sums| {
            let width = sums.len() / len;
            let sums = MatMut::from_column_major_slice_mut(sums, len, width);
            matmul(sums, Accum::Add, columns, misses.subcols(strip * STRIP, width), 1.0, Par::Seq);
        });
        self.count += rows as u64;
        self.inputs.add(inputs, &mut self.room)
    }

    /// The weight that predicts the misses, with a row for each output. It is zero if nothing does so on the rows that were held out.
    pub fn solve(&self) -> Result<Vec<f32>> {
        let ([outputs, len], diagonal) = (self.dims(), &self.inputs.diagonal);
        let mut sorted = diagonal.clone();
        sorted.sort_by(f32::total_cmp);
        // An input that is nearly always zero has shown too little to be given a large weight.
        let unit = |&square: &f32| (square / 2.0 + sorted[len / 2] / 2.0).max(1e-30).sqrt().recip();
        let (units, squares) =
            (Vec::from_iter(diagonal.iter().map(unit)), self.inputs.squares(1.0)?);
        let product = |a: usize, b: usize| squares.first().map_or(diagonal[a], |all| all[(a, b)]);

        let (mut best, mut most) = (vec![0.0; outputs * len], 0.0);
        for ridge in RIDGES {
            let mut factor = Mat::from_fn(len, len, |a, b| {
                product(a, b) * units[a] * units[b] + if a == b { ridge } else { 0.0 }
            });
            // Rounding in the sums may call for more of a ridge.
            if cholesky(&mut factor).is_err() {
                continue;
            }
            let mut weight = self.products.clone();
            map_jobs(weight.chunks_mut(STRIP * len), |_, strip| {
                let scale = |strip: &mut [f32]| {
                    strip
                        .iter_mut()
                        .zip(units.iter().cycle())
                        .for_each(|(value, unit)| *value *= unit);
                };
                scale(strip);
                let width = strip.len() / len;
                let mut columns = MatMut::from_column_major_slice_mut(strip, len, width);
                solve_lower_triangular_in_place(factor.as_ref(), columns.as_mut(), Par::Seq);
                solve_upper_triangular_in_place(factor.transpose(), columns, Par::Seq);
                scale(strip);
            });
            let (gain, share) = self.try_out(&weight);
            if gain > most {
                (best, most) = (weight.iter().map(|value| value * share).collect(), gain);
            }
        }
        Ok(best)
    }

    /// What a weight takes off the squared misses that were held out, at the share of it that does best. Each output counts alike.
    fn try_out(&self, weight: &[f32]) -> (f64, f32) {
        let ([outputs, len], [inputs, misses]) = (self.dims(), &self.held_out);
        let (rows, mut sizes) = (inputs.len() / len, vec![0.0; outputs]);
        add_squares(&mut sizes, misses);
        let sums = map_jobs(weight.chunks(STRIP * len), |strip, weight| {
            let mut predicted = Mat::<f32>::zeros(rows, weight.len() / len);
            let weight = MatRef::from_column_major_slice(weight, len, predicted.ncols());
            let inputs = MatRef::from_row_major_slice(inputs, rows, len);
            matmul(predicted.as_mut(), Accum::Replace, inputs, weight, 1.0, Par::Seq);
            let mut sums = [0.0; 2];
            for (own, output) in
                (0..predicted.ncols()).zip(strip * STRIP..).filter(|&(_, at)| sizes[at] > 0.0)
            {
                for (&value, &miss) in
                    predicted.col_as_slice(own).iter().zip(misses[output..].iter().step_by(outputs))
                {
                    sums[0] += f64::from(value * miss / sizes[output]);
                    sums[1] += f64::from(value * value / sizes[output]);
                }
            }
            sums
        });
        let [along, square] = [0, 1].map(|which| sums.iter().map(|sums| sums[which]).sum::<f64>());
        let share = (along / square).clamp(0.0, 1.0);
        (share * (2.0 * along - share * square), share as f32)
    }
}
