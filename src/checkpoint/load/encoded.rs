//! Some rows of a tensor, encoded on their own.

use core::ops::Range;

use burn_quant_kernels::calibration::{ErrorSum, Errors, Guide};
use burn_quant_kernels::cpu::{self, AnyIsa, Floats};
use burn_quant_kernels::format::Layout;
use bytemuck::{cast_slice, cast_slice_mut};

use crate::checkpoint::file::zeroed;
use crate::{Format, Result};

pub struct Encoded {
    pub layout: Layout,
    words: Vec<u32>,
}

impl Encoded {
    fn empty(format: Format, dims: [usize; 2]) -> Result<Self> {
        let layout = Layout::new(format, &dims)?;
        Ok(Self { words: zeroed(layout.words())?, layout })
    }

    /// Encodes these `rows` of a tensor of this `shape`, and adds what that loses to `error`.
    pub fn new(
        format: Format,
        values: &[f32],
        rows: Range<usize>,
        shape: &[usize],
        error: &mut ErrorSum,
    ) -> Result<Self> {
        let cols = values.len() / rows.len();
        format.check_values(values, rows.start * cols, shape)?;
        let (mut this, mut decoded) =
            (Self::empty(format, [rows.len(), cols])?, zeroed(values.len())?);
        let part = |rows: Range<usize>| Ok(values[rows.start * cols..rows.end * cols].to_vec());
        cpu::encode(AnyIsa::selected(), &this.layout, &part, cast_slice_mut(&mut this.words))?;
        cpu::decode(&this.layout, this.bytes(), None, &mut decoded);
        error.add(values, &decoded);
        Ok(this)
    }

    pub fn calibrated(
        format: Format,
        dims: [usize; 2],
        values: Floats<'_>,
        guide: &Guide<'_>,
    ) -> Result<(Self, Errors)> {
        let mut this = Self::empty(format, dims)?;
        let errors =
            guide.encode((&this.layout, false), values, cast_slice_mut(&mut this.words))?;
        Ok((this, errors))
    }

    pub fn bytes(&self) -> &[u8] {
        cast_slice(&self.words)
    }

    pub fn to_file(&self) -> Vec<u8> {
        cpu::to_file(&self.layout, self.bytes())
    }
}
