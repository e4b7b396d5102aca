//! Some rows of a tensor, on which a budget tries formats.

use burn::tensor::{DType, Device, Tensor, TensorData};

use super::{Route, matrix};
use crate::Result;
use crate::checkpoint::file::Checkpoint;
use crate::nn::Role;

impl Checkpoint {
    /// Some rows of the matrix that a float tensor makes by this route and in this role.
    pub(crate) fn sample_as(
        &self,
        index: usize,
        (route, role): (&Route, Role),
        picked: &[usize],
    ) -> Result<Tensor<2>> {
        let (entry, [outputs, inputs]) = (&self.entries[index], matrix(role, &route.shape()));
        let [output_stride, input_stride] =
            if role == Role::Columns { [1, outputs] } else { [inputs, 1] };
        let places = picked.iter().flat_map(|output| {
            (0..inputs).map(move |input| output * output_stride + input * input_stride)
        });
        // Each value's index in the source and in the sample, so that no row is read twice.
        let mut wanted = Vec::from_iter(places.map(|place| route.source_index(place)).zip(0..));
        wanted.sort_unstable();
        let (mut values, [rows, cols]) = (vec![0.0; wanted.len()], entry.matrix());
        let mut read = || {
            let (source, at_once) =
                (self.rows(index)?, if entry.has_separate_rows() { 1 } else { rows });
            for some in wanted.chunk_by(|a, b| a.0 / (at_once * cols) == b.0 / (at_once * cols)) {
                let first = some[0].0 / (at_once * cols);
                let own = source.floats(first..first + at_once)?;
                some.iter()
                    .for_each(|&(from, to): &(_, usize)| values[to] = own[from - first * cols]);
            }
            Ok(())
        };
        if entry.values() > 0 {
            read().map_err(|error: crate::Error| error.in_tensor(&entry.name))?;
        }
        route.compute(&mut values);
        let values = TensorData::new(values, [picked.len(), inputs]);
        Ok(Tensor::from_data(values, (&Device::flex(), DType::F32)))
    }
}
