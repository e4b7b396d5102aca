//! What training needs of a packed matrix: new codes, new scales, and gradients that pass through it.

use core::ops::Range;

use burn::backend::Dispatch;
use burn::tensor::{Tensor, module::linear};
use burn_quant_kernels::cpu::{AnyIsa, tuning};

use super::{QTensor, with_autodiff_of};
use crate::device::{from_view, group_of};
use crate::ops::{PackedOps, as_bytes, packed_words};
use crate::{Compute, Error, Result};

/// Repeats each column `group` times, and cuts the rows to `cols`.
pub(crate) fn spread(values: Tensor<2>, group: usize, cols: usize) -> Tensor<2> {
    let [rows, groups] = values.dims();
    let repeated = values.unsqueeze_dim::<3>(2).expand([rows, groups, group]);
    repeated.reshape([rows, groups * group]).narrow(1, 0, cols)
}

/// Zeros whose gradient goes to `tensor`.
pub(crate) fn zeros_through<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    tensor.clone() - tensor.without_autodiff()
}

impl QTensor<2> {
    /// The same values in a buffer of their own.
    fn whole(&self) -> Self {
        if self.layout().is_window() { self.clone().own_rows() } else { self.clone() }
    }

    fn edited(&self, edit: impl FnOnce(&Self, &mut [u8]) -> Result<()>) -> Result<Self> {
        let whole = self.whole();
        let words = packed_words(whole.layout().words(), |buffer| {
            buffer.copy_from_slice(as_bytes(&whole.host_words()));
            edit(&whole, buffer)
        })?;
        Self::from_words(words, whole.layout().clone(), self.dims, &self.device())?
            .with_scale(self.scale())
    }

    /// Whether [`QTensor::rounded_again`] takes it.
    pub(crate) fn keeps_scales(&self) -> bool {
        !self.dims.contains(&0) && tuning::keeps_scales(self.layout())
    }

    /// The codes that are nearest to other values, under the same scales.
    pub(crate) fn rounded_again(&self, values: &[f32]) -> Result<Self> {
        let (cols, inverse, (limit, _)) =
            (self.dims[1], self.scale().recip(), self.format().limit()?);
        // The scales clip what has outgrown them anyway.
        let within = |value: &f32| {
            if value.is_finite() { (value * inverse).clamp(-limit, limit) } else { *value }
        };
        let rows = |rows: Range<usize>| {
            let own = Vec::from_iter(values[rows.start * cols..rows.end * cols].iter().map(within));
            self.format().check_values(&own, rows.start * cols, &self.dims).map(|()| own)
        };
        self.edited(|whole, buffer| {
            tuning::round_again(AnyIsa::selected(), whole.layout(), &rows, buffer)
        })
    }

    /// The columns that share a scale and those that share any factor, if its scales can be trained.
    pub(crate) fn scale_groups(&self) -> Option<(usize, Option<usize>)> {
        let whole = (!self.dims.contains(&0)).then(|| self.whole())?;
        let group = tuning::scale_group(whole.layout())?;
        Some((group, tuning::factor_group(whole.layout(), as_bytes(&whole.host_words()))))
    }

    /// The same codes, with each of the [groups](QTensor::scale_groups) multiplied by its gain.
    pub(crate) fn rescaled(&self, gains: &[f32], factor_gains: &[f32]) -> Result<Self> {
        self.edited(|whole, buffer| {
            match tuning::rescale(whole.layout(), buffer, gains, factor_gains) {
                true => Ok(()),
                false => Err(Error::InvalidData(
                    "training has left its scales too large, or not finite".to_owned(),
                )),
            }
        })
    }

    /// Its values, `transposed` or not, as a tensor like `other`, which gets their gradient. They stay packed if the device allows.
    pub(crate) fn in_place_of<const D: usize>(
        &self,
        other: Tensor<D>,
        transposed: bool,
        compute: Compute,
    ) -> Tensor<D> {
        let (device, dims, dtype) = (other.device(), other.dims(), other.dtype().into());
        if group_of(&device).is_none() {
            let values = self.dequantize_as(dtype);
            return (if transposed { values.transpose() } else { values }).reshape(dims)
                + zeros_through(other);
        }
        let mut view = self.view(transposed, dims, dtype, compute);
        view.replaces = device.is_autodiff();
        let values = from_view(view, &device);
        if device.is_autodiff() { other + values } else { values }
    }

    /// As [`QTensor::linear`] for an input that is not empty, with a gradient for `param`, which is under autodiff.
    ///
    /// That stands for the matrix's values, or with a `group` for the logarithm of the scale of so many columns.
    pub(crate) fn linear_through<const D: usize>(
        &self,
        input: Tensor<D>,
        (param, group): (Tensor<2>, Option<usize>),
        compute: Compute,
    ) -> Result<Tensor<D>> {
        let ([rows, cols], device, dtype) = (self.dims, param.device(), input.dtype());
        if self.group.is_some() {
            self.check_same_device("input", input.device())?;
            let other = match group {
                Some(group) => {
                    spread(param, group, cols).cast(dtype)
                        * self.as_float(false, self.dims, dtype.into(), compute)
                }
                None => param.cast(dtype),
            };
            return Ok(linear(input, self.in_place_of(other.transpose(), true, compute), None));
        }
        let input =
            if input.device().is_autodiff() { input } else { with_autodiff_of(input, &device) };
        let output = self.linear(input.clone(), compute)?;
        let (dims, param) = (
            output.dims(),
            if group.is_some() && self.scale() != 1.0 { param * self.scale() } else { param },
        );
        let [output, input] = [(output, rows), (input, cols)]
            .map(|(tensor, len)| tensor.reshape([-1, len as isize]).into_dispatch());
        let (words, layout) = self
            .clone()
            .moved_to(&device)?
            .packed
            .whole()
            .expect("no bare device splits it")
            .clone()
            .into_parts();
        let output =
            Dispatch::packed_through(output, input, param.into_dispatch(), words, layout, group);
        Ok(Tensor::<2>::from_dispatch(output).reshape(dims))
    }
}
