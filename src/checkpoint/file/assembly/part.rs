//! One tensor of a layer.

use super::{Outcome, Refusal, damaged};
use crate::checkpoint::file::Entry;
use crate::checkpoint::file::entry::Extent;

#[derive(Clone, Debug)]
pub struct Part {
    pub entry: Entry,
    pub extent: Extent,
}

impl Part {
    pub fn misfit(&self, wanted: impl core::fmt::Display) -> Refusal {
        let Entry { name, stored, shape, .. } = &self.entry;
        damaged(format!("its part {name:?} is {stored} of shape {shape:?}, and should be {wanted}"))
    }

    pub fn shaped(self, shape: &[usize]) -> Outcome<Self> {
        match self.entry.shape == shape {
            true => Ok(self),
            false => {
                Err(self.misfit(format!("of shape {shape:?} by the config and the other parts")))
            }
        }
    }

    pub fn matrix(&self) -> Outcome<[usize; 2]> {
        self.entry.shape[..].try_into().map_err(|_| self.misfit("a matrix"))
    }

    /// The shape of the weight, if each of its rows is a stream of codes of so many bits.
    pub fn unpacked_shape(&self, bits: usize) -> Outcome<Vec<usize>> {
        let (mut shape, [rows, _]) = (self.entry.shape.clone(), self.entry.matrix());
        let row_bits = 8 * self.extent.len / rows;
        match &mut shape[..] {
            [.., _, inputs] if row_bits.is_multiple_of(bits) => *inputs = row_bits / bits,
            _ => return Err(self.misfit(format!("rows of {bits}-bit codes"))),
        }
        Ok(shape)
    }

    pub fn is(&self, dtype: &str) -> bool {
        self.entry.stored.to_string() == dtype
    }
}
