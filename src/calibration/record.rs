//! Adds what a weight's watcher has seen to its statistics.

use burn_quant_kernels::calibration::{LayerStatistics, Moments, Room, add_squares};

use crate::Result;
use crate::device::{Sight, Watcher};
use crate::tensor::floats;

/// One weight, which several layers may share.
pub struct Record {
    pub paths: Vec<String>,
    pub watcher: Watcher,
    /// The outputs and inputs, and the span of each one's moments.
    pub dims: [usize; 2],
    pub spans: [usize; 2],
    /// Its moments take no room until it has run.
    pub statistics: LayerStatistics,
}

/// A tensor's values, row by row.
impl Record {
    /// Counts input vectors.
    pub fn count(&mut self, inputs: &[f32]) {
        self.statistics.count += (inputs.len() / self.dims[1]) as u64;
        add_squares(&mut self.statistics.squares, inputs);
    }

    pub fn inputs(&mut self, room: &mut Room) -> Result<&mut Moments> {
        if self.statistics.inputs.len() == 0 {
            self.statistics.inputs = Moments::zeros(self.dims[1], self.spans[1], room)?;
        }
        Ok(&mut self.statistics.inputs)
    }

    /// Holds some of these inputs out, and gives their indices. Without products there is nothing to overfit.
    pub fn hold_out(&mut self, inputs: &[f32], room: &mut Room) -> Result<Vec<usize>> {
        match self.spans[1] {
            1 => Ok(Vec::new()),
            _ => self.statistics.held_out.take(inputs, self.dims[1], room),
        }
    }

    /// Adds inputs to the moments, except for the products of those that it holds out.
    pub fn add_vectors(&mut self, mut inputs: Vec<f32>, room: &mut Room) -> Result<()> {
        let (held, len) = (self.hold_out(&inputs, room)?, self.dims[1]);
        let moments = self.inputs(room)?;
        for index in held {
            let vector = &mut inputs[index * len..][..len];
            add_squares(&mut moments.diagonal, vector);
            vector.fill(0.0);
        }
        moments.add(&inputs, room)
    }

    pub fn add_inputs(&mut self, room: &mut Room) -> Result<()> {
        for sight in self.watcher.take() {
            if let Sight::Product { inputs, .. } = sight {
                let inputs = floats(inputs);
                self.count(&inputs);
                self.add_vectors(inputs, room)?;
            }
        }
        self.statistics.check_finite()
    }

    /// A weight whose moments have nothing in them goes by its inputs' squares, if it has those.
    pub fn finish(mut self) -> (Vec<String>, LayerStatistics) {
        let layer = &mut self.statistics;
        if layer.inputs.trace() == 0.0 || layer.outputs.as_ref().is_some_and(|g| g.trace() == 0.0) {
            (layer.inputs, layer.outputs) = (Moments::of_diagonal(layer.squares.clone()), None);
        }
        (self.paths, self.statistics)
    }
}
