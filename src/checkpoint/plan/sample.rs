//! The rows of a tensor on which a budget tries formats.

use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::Result;
use crate::checkpoint::file::{Checkpoint, Chunk, Stored};
use crate::nn::Role;
use crate::policy::sample_rows;

impl Checkpoint {
    /// As [`Checkpoint::sample`], of the matrix that the tensor makes in this role.
    pub(crate) fn sample_as(&self, index: usize, role: Role) -> Result<Tensor<2>> {
        if !matches!(role, Role::Rows | Role::Columns) {
            return self.sample(index);
        }
        let entry = &self.entries[index];
        let [outputs, inputs] = role.matrix(&entry.shape);
        let (output_stride, input_stride) =
            if role == Role::Rows { (inputs, 1) } else { (1, outputs) };
        let picked = Vec::from_iter(sample_rows(outputs));
        let mut rows = vec![Vec::with_capacity(inputs); picked.len()];
        let read = self.for_each_chunk(index, None, |chunk| {
            let first = chunk.rows.start * entry.matrix()[1];
            let values = chunk.floats()?;
            for (output, row) in picked.iter().zip(&mut rows) {
                let missing = row.len()..inputs;
                let at = |input| output * output_stride + input * input_stride - first;
                row.extend(missing.map_while(|input| values.get(at(input))));
            }
            Ok(())
        });
        read.map_err(|error| error.in_tensor(&entry.name))?;
        Ok(on_host(rows.concat(), [picked.len(), inputs]))
    }

    /// Some rows of a float tensor, on which a budget can try formats.
    pub(crate) fn sample(&self, index: usize) -> Result<Tensor<2>> {
        let (entry, mut values) = (&self.entries[index], Vec::<f32>::new());
        let ([rows, cols], extent) = (entry.matrix(), self.extents[index][0]);
        let picked: Vec<_> = sample_rows(rows).filter(|_| cols > 0).collect();
        if !entry.has_separate_rows() {
            self.for_each_chunk(index, None, |chunk| {
                let all = chunk.floats()?;
                picked.iter().for_each(|row| values.extend(&all[row * cols..][..cols]));
                Ok(())
            })?;
        } else {
            for &row in &picked {
                let row_bytes = Stored::bytes(&entry.stored, &[cols])?;
                let bytes = self.files[extent.file]
                    .read_some(extent.offset + (row * row_bytes) as u64, row_bytes)?;
                values.extend(Chunk::new(entry, row..row + 1, &bytes).floats()?);
            }
        }
        Ok(on_host(values, [picked.len(), cols]))
    }
}

fn on_host(values: Vec<f32>, dims: [usize; 2]) -> Tensor<2> {
    Tensor::from_data(TensorData::new(values, dims), (&Device::flex(), DType::F32))
}
