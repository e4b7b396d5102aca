//! Packed tensors as the bytes that files hold.

use std::sync::Arc;

use burn::tensor::Device;
use burn_quant_kernels::cpu;
use burn_quant_kernels::format::Layout;

use super::{QTensor, check_device};
use crate::ops::{as_bytes, packed_words};
use crate::{Format, Result};

impl<const D: usize> QTensor<D> {
    /// Takes blocks as GGUF stores them, row after row, without encoding them again.
    ///
    /// A row that the block does not divide is padded to whole blocks. For a
    /// [`Format::Scheme`], the bytes are those of Burn's `TensorData`. `docs/stored.md` has
    /// those of a [`Format::Absmax`].
    ///
    /// # Errors
    ///
    /// If the length does not fit the shape, or a block would decode to NaN or an infinity.
    pub fn from_bytes(
        bytes: &[u8],
        dims: [usize; D],
        format: Format,
        device: &Device,
    ) -> Result<Self> {
        let layout = Layout::new(format, &dims)?;
        check_device(device, &layout)?;
        layout.check_file(bytes, &dims)?;
        let words = packed_words(layout.words(), |buffer| cpu::from_file(&layout, bytes, buffer))?;
        Self::from_words(words, layout, dims, device)
    }

    /// The bytes that [`QTensor::from_bytes`] takes.
    pub fn to_bytes(&self) -> Vec<u8> {
        cpu::to_file(self.layout(), as_bytes(&self.host_words()))
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        (self.layout(), self.scale(), self.device())
            == (other.layout(), other.scale(), other.device())
            && match self.layout().is_window() {
                _ if self
                    .packed
                    .split()
                    .zip(other.packed.split())
                    .is_some_and(|(a, b)| Arc::ptr_eq(&a.parts, &b.parts)) =>
                {
                    true
                }
                true => self.to_bytes() == other.to_bytes(),
                // A table is large, and this takes no copy of it.
                false => as_bytes(&self.host_words()) == as_bytes(&other.host_words()),
            }
    }

    #[cfg(feature = "testing-gpu")]
    pub(crate) fn raw(&self) -> (burn::tensor::TensorData, &Layout) {
        (self.anchor().to_data(), self.layout())
    }
}
