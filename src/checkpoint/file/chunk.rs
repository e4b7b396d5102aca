//! Some rows of a tensor as a file has them, and their values.

use core::ops::Range;

use burn::tensor::{DType, TensorData};
use burn_quant_kernels::cpu;
use burn_quant_kernels::format::Layout;
use bytemuck::try_zeroed_vec;

use super::{Entry, Stored};
use crate::ops::HostWords;
use crate::{Error, Format, Result};

/// Some rows of a source.
pub struct Chunk<'a> {
    entry: &'a Entry,
    pub rows: Range<usize>,
    pub bytes: &'a [u8],
    /// What follows the last row in a format that has an order of the inputs.
    pub order: &'a [u8],
    decoded: Option<Vec<f32>>,
    packed: Option<(Layout, HostWords)>,
}

impl<'a> Chunk<'a> {
    pub fn new(entry: &'a Entry, rows: Range<usize>, bytes: &'a [u8], order: &'a [u8]) -> Self {
        Self { entry, rows, bytes, order, decoded: None, packed: None }
    }

    pub fn floats(&mut self) -> Result<&[f32]> {
        if self.decoded.is_none() {
            let (mut values, [rows, cols]) = (self.decode()?, self.entry.matrix());
            let scales = self.entry.scales();
            for (row, values) in self.rows.clone().zip(values.chunks_mut(cols.max(1))) {
                if let Some(scale) = scales.get(row / (rows / scales.len().max(1))) {
                    values.iter_mut().for_each(|value| *value *= scale);
                }
            }
            self.decoded = Some(values);
        }
        Ok(self.decoded.get_or_insert_default())
    }

    fn decode(&self) -> Result<Vec<f32>> {
        let dims = [self.rows.len(), self.entry.matrix()[1]];
        let Stored::Format(format) = self.entry.stored else {
            let dtype = self.entry.stored.dtype().expect("an unknown type has no chunks");
            return Ok(match dtype {
                DType::Bool(_) => self.bytes.iter().map(|&byte| f32::from(byte != 0)).collect(),
                _ => TensorData::from_bytes_vec(self.bytes.to_vec(), dims, dtype).iter().collect(),
            });
        };
        let ((layout, mut buffer), mut values) =
            (self.in_memory(format)?, zeroed(dims[0] * dims[1])?);
        cpu::decode(&layout, buffer.bytes_mut(), None, &mut values);
        Ok(values)
    }

    /// The rows as kernels take them. They are in one of this crate's formats.
    pub fn packed(&mut self) -> Result<(&Layout, &[u8])> {
        let packed = match self.packed.take() {
            Some(packed) => packed,
            None => self.in_memory(self.entry.stored.format().expect("it has a format"))?,
        };
        let (layout, words) = self.packed.insert(packed);
        Ok((layout, words.bytes_mut()))
    }

    fn in_memory(&self, format: Format) -> Result<(Layout, HostWords)> {
        let dims = [self.rows.len(), self.entry.matrix()[1]];
        let is_scheme = matches!(format, Format::Scheme(_));
        let layout = Layout::new(format, if is_scheme { &self.entry.shape } else { &dims })?;
        let mut buffer = words_for(&layout)?;
        match layout {
            // A float may be anything, and only a packed output refuses what is not finite.
            Layout::Plain(_) => buffer.bytes_mut()[..self.bytes.len()].copy_from_slice(self.bytes),
            _ => {
                let joined = (!self.order.is_empty()).then(|| [self.bytes, self.order].concat());
                cpu::from_file(&layout, joined.as_deref().unwrap_or(self.bytes), buffer.bytes_mut())
                    .map_err(|error| match error {
                        Error::NotFiniteData { format, row, .. } => {
                            Error::not_finite_data(format, self.rows.start + row)
                        }
                        other => other,
                    })?
            }
        }
        Ok((layout, buffer))
    }
}

pub fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    try_zeroed_vec(len).map_err(|()| Error::allocation(len * size_of::<T>()))
}

pub fn words_for(layout: &Layout) -> Result<HostWords> {
    HostWords::new(layout.words()).ok_or(Error::allocation(4 * layout.words()))
}
