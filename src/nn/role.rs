//! What a weight is for, which says how its axes become a matrix.

use burn::tensor::Tensor;
use burn_quant_kernels::format::Layout;

use crate::tensor::{over_scale, peak_for};
use crate::{Format, QTensor, Result};

/// The Burn layer whose weight this is, or stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// `Linear`, stored `[inputs, outputs]`.
    RowLinear,
    /// `Linear` with `LinearLayout::Col`, stored `[outputs, inputs]`.
    ColLinear,
    Embedding,
    /// A convolution's, with so many taps for each channel.
    Filters(usize),
    /// Any other with its outputs first. The other axes are its inputs.
    Rows,
    /// Any other with its inputs first: a transposed convolution's, or a parameter under `matmul`.
    Columns,
}

impl Role {
    pub fn is_linear(self) -> bool {
        matches!(self, Self::RowLinear | Self::ColLinear)
    }

    pub fn has_inputs_first(self) -> bool {
        matches!(self, Self::RowLinear | Self::Columns)
    }

    /// The outputs and inputs of a parameter of this shape.
    pub fn matrix(self, shape: &[usize]) -> [usize; 2] {
        let (first, rest) = (shape[0], shape[1..].iter().product());
        if self.has_inputs_first() { [rest, first] } else { [first, rest] }
    }

    /// Turns a parameter's matrix so that it has a row for each output, or back.
    pub fn oriented(self, values: Tensor<2>) -> Tensor<2> {
        if self.has_inputs_first() { values.transpose() } else { values }
    }

    /// Whether a scheme speaks of the weight as `[inputs, outputs]`: in a linear layer it means
    /// what it means for Burn's `Linear`.
    pub fn turns_schemes(self) -> bool {
        self.is_linear() || self.has_inputs_first()
    }

    /// Whether `format` speaks of the weight as `[inputs, outputs]`.
    pub fn turns(self, format: Format) -> bool {
        matches!(format, Format::Scheme(_)) && self.turns_schemes()
    }

    /// Packs values that have a row for each output, and gives them so.
    pub fn quantize(self, values: Tensor<2>, format: Format) -> Result<QTensor> {
        let (values, scale) = without_tensor_scale(values, format);
        self.quantize_blocks(values, format)?.with_scale(scale)
    }

    /// The same with no scale for the whole tensor.
    pub fn quantize_blocks(self, values: Tensor<2>, format: Format) -> Result<QTensor> {
        match self.turns(format) {
            true => QTensor::quantize_blocks(values.transpose(), format, 1)?.transpose(),
            false => QTensor::quantize_blocks(values, format, self.taps()),
        }
    }

    pub fn taps(self) -> usize {
        if let Self::Filters(taps) = self { taps } else { 1 }
    }

    /// The layout that [`Role::quantize`] gives, up to the order of its axes.
    pub fn layout(self, format: Format, [outputs, inputs]: [usize; 2]) -> Result<Layout> {
        Layout::new(format, &if self.turns(format) { [inputs, outputs] } else { [outputs, inputs] })
    }
}

/// The values divided by the scale that a layer in `format` has for the whole tensor, and that scale.
pub fn without_tensor_scale(values: Tensor<2>, format: Format) -> (Tensor<2>, f32) {
    let scale = format.tensor_scale(peak_for(format, &values));
    (over_scale(values, scale), scale)
}
