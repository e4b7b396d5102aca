//! Adds a batch's gradients to a weight's statistics.
//!
//! For the weight's gradient `D`, `H` gains `DᵀD` and `G` gains `DDᵀ`. One input vector `x` with the
//! gradient `g` at its outputs has `D = g xᵀ`, so `H` gains `|g|² x xᵀ` and `G` gains `|x|² g gᵀ`.

use burn::tensor::Gradients;
use burn_quant_kernels::calibration::{Moments, Room};

use super::record::Record;
use crate::Result;
use crate::device::Sight;
use crate::tensor::floats;

/// The squared length of each row.
fn sizes(rows: &[f32], len: usize) -> Vec<f64> {
    rows.chunks_exact(len).map(|row| row.iter().map(|&x| f64::from(x).powi(2)).sum()).collect()
}

/// Scales rows so that their squares count in proportion to `weights`, and sum to `total`.
fn weigh(rows: &mut [f32], sizes: &[f64], weights: impl Iterator<Item = f64> + Clone, total: f64) {
    let sum: f64 = sizes.iter().zip(weights.clone()).map(|(size, weight)| size * weight).sum();
    for (row, weight) in rows.chunks_exact_mut(rows.len() / sizes.len()).zip(weights) {
        let factor = if sum == 0.0 { 0.0 } else { (weight * total / sum).sqrt() as f32 };
        row.iter_mut().for_each(|value| *value *= factor);
    }
}

impl Record {
    fn outputs(&mut self, room: &mut Room) -> Result<&mut Moments> {
        let outputs = match self.statistics.outputs.take() {
            Some(outputs) => outputs,
            None => Moments::zeros(self.dims[0], self.spans[0], room)?,
        };
        Ok(self.statistics.outputs.insert(outputs))
    }

    /// Counts the inputs of the forward pass, and gives all that it showed.
    pub fn count_inputs(&mut self) -> Result<Vec<Sight>> {
        let sights = self.watcher.take();
        for sight in &sights {
            if let Sight::Product { inputs, .. } = sight {
                self.count(&floats(inputs.clone()));
            }
        }
        self.statistics.check_finite().map(|()| sights)
    }

    pub fn add_gradients(
        &mut self,
        sights: Vec<Sight>,
        gradients: &mut Gradients,
        room: &mut Room,
    ) -> Result<()> {
        let [outputs, inputs] = self.dims;
        for sight in sights {
            match sight {
                Sight::Product { inputs: x, probe } => {
                    let Some(probe) = probe else {
                        // The weight's whole gradient follows, in which one input is a small part.
                        self.hold_out(&floats(x), room)?;
                        continue;
                    };
                    let Some(g) = probe.grad_remove(gradients) else { continue };
                    let (mut x, mut g) = (floats(x), floats(g));
                    let (x_sizes, g_sizes) = (sizes(&x, inputs), sizes(&g, outputs));
                    let total = x_sizes.iter().zip(&g_sizes).map(|(x, g)| x * g).sum();
                    // The exact weights let a few tokens with huge values stand for all. Milder ones
                    // with the same total do better on unseen text.
                    weigh(&mut x, &x_sizes, g_sizes.iter().map(|size| size.sqrt()), total);
                    weigh(&mut g, &g_sizes, std::iter::repeat(1.0), total);
                    self.add_vectors(x, room)?;
                    self.outputs(room)?.add(&g, room)?;
                }
                // Here the gradient runs along the row as `x` does, and `g` is one at the index.
                Sight::Lookup { indices, probe } => {
                    let Some(along) = probe.grad_remove(gradients).map(floats) else { continue };
                    self.inputs(room)?.add(&along, room)?;
                    let (rows, indices) = (&mut self.outputs(room)?.diagonal, indices.into_data());
                    for (row, size) in indices.iter::<i64>().zip(sizes(&along, inputs)) {
                        rows[row as usize] += size as f32;
                    }
                }
                Sight::Parameter(read) => {
                    let Some(whole) = read(gradients).map(floats) else { continue };
                    // A table's gradient is zero in all but a few rows.
                    let used =
                        whole.chunks_exact(inputs).filter(|row| row.iter().any(|&x| x != 0.0));
                    self.inputs(room)?.add(&Vec::from_iter(used.flatten().copied()), room)?;
                    self.outputs(room)?.add_columns(&whole, room)?;
                }
            }
        }
        self.statistics.check_finite()
    }
}
