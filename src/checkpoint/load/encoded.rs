//! Some rows of a tensor, encoded on their own.

use core::ops::Range;

use burn_quant_kernels::calibration::{ErrorSum, Errors, Guide, LayerStatistics, encode_stack};
use burn_quant_kernels::cpu::{self, AnyIsa, Floats};
use burn_quant_kernels::format::Layout;
use bytemuck::{cast_slice, cast_slice_mut};

use crate::checkpoint::file::zeroed;
use crate::policy::MEASURED;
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
        (dims, taps): ([usize; 2], usize),
        values: Floats<'_>,
        guide: &Guide<'_>,
    ) -> Result<(Self, Errors)> {
        let mut this = Self::empty(format, dims)?;
        let errors =
            guide.encode((&this.layout, false, taps), values, cast_slice_mut(&mut this.words))?;
        Ok((this, errors))
    }

    /// A whole tensor in a rotated format, under the `statistics` of its equal parts if there are any.
    pub fn rotated(
        format: Format,
        matrix @ ([rows, cols], taps): ([usize; 2], usize),
        values: Floats<'_>,
        statistics: &[Option<&LayerStatistics>],
    ) -> Result<(Self, Errors)> {
        if let [Some(statistics)] = statistics {
            return Self::calibrated(format, matrix, values, &Guide::new(statistics)?);
        }
        let mut this = Self::empty(format, [rows, cols])?;
        let (Layout::Rotated(layout), buffer) = (&this.layout, cast_slice_mut(&mut this.words))
        else {
            unreachable!("the format is rotated")
        };
        if statistics.len() > 1 && format == format.for_other_rows() {
            let errors = encode_stack(layout, statistics, values, buffer)?;
            return Ok((this, errors));
        }
        cpu::rotated::encode(AnyIsa::selected(), layout, taps, values, buffer)?;
        let mut error = ErrorSum::default();
        for rows in cpu::cut(0..rows, MEASURED.div_ceil(cols)) {
            let mut decoded = vec![0.0; rows.len() * cols];
            cpu::decode(
                &this.layout,
                this.bytes(),
                Some(&Vec::from_iter(rows.clone())),
                &mut decoded,
            );
            error.add(&values(rows)?, &decoded);
        }
        Ok((this, Errors::of_weights(error.relative())))
    }

    pub fn bytes(&self) -> &[u8] {
        cast_slice(&self.words)
    }

    pub fn to_file(&self) -> Vec<u8> {
        cpu::to_file(&self.layout, self.bytes())
    }
}
