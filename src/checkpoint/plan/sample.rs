//! Some rows of a tensor, on which a budget tries formats.

use core::ops::Range;

use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::Result;
use crate::checkpoint::file::{Checkpoint, Chunk};
use crate::nn::Role;

impl Checkpoint {
    /// Some rows of the matrix that a float tensor makes in this role, in ascending order.
    pub(crate) fn sample_as(
        &self,
        index: usize,
        role: Role,
        picked: &[usize],
    ) -> Result<Tensor<2>> {
        let entry = &self.entries[index];
        let is_turned = matches!(role, Role::Rows | Role::Columns);
        let [outputs, inputs] = if is_turned { role.matrix(&entry.shape) } else { entry.matrix() };
        let mut rows = vec![Vec::with_capacity(inputs); picked.len()];
        let (output_stride, input_stride) =
            if role == Role::Columns { (1, outputs) } else { (inputs, 1) };
        let read = if !is_turned && entry.has_separate_rows() && inputs > 0 {
            let mut both = picked.iter().zip(&mut rows);
            both.try_for_each(|(&row, out)| {
                self.read_rows(index, row..row + 1).map(|row| *out = row)
            })
        } else {
            self.for_each_chunk(index, None, |chunk| {
                let first = chunk.rows.start * entry.matrix()[1];
                let values = chunk.floats()?;
                for (output, row) in picked.iter().zip(&mut rows) {
                    let missing = row.len()..inputs;
                    let at = |input| output * output_stride + input * input_stride - first;
                    row.extend(missing.map_while(|input| values.get(at(input))));
                }
                Ok(())
            })
        };
        read.map_err(|error| error.in_tensor(&entry.name))?;
        let values = TensorData::new(rows.concat(), [picked.len(), inputs]);
        Ok(Tensor::from_data(values, (&Device::flex(), DType::F32)))
    }

    /// Some rows of a float tensor that stores them one by one.
    pub(crate) fn read_rows(&self, index: usize, rows: Range<usize>) -> Result<Vec<f32>> {
        let (entry, extent) = (&self.entries[index], self.extents[index][0]);
        let row_bytes = entry.stored.bytes(&[entry.matrix()[1]])?;
        let mut bytes = vec![0; rows.len() * row_bytes];
        self.files[extent.file]
            .read_at(extent.offset + (rows.start * row_bytes) as u64, &mut bytes)?;
        Ok(Chunk::new(entry, rows, &bytes).floats()?.to_vec())
    }
}
