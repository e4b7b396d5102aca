//! How a [`Weight`] starts and ends its training, and what it computes meanwhile.

use burn::tensor::{Int, Tensor};

use super::{Gains, Rounding, Tuning};
use crate::nn::Weight;
use crate::nn::weight::Values;
use crate::tensor::{check_last_axis, spread, zeros_through};
use crate::{Format, QTensor, Result};

impl Weight {
    /// Trains its floats, which start with these codes. Unless `is_plain` says that they are the floats'
    /// nearest, the floats become their values.
    pub fn train_floats(&mut self, format: Format, packed: QTensor, is_plain: bool) {
        let was_packed = self.packed().is_some();
        if was_packed || !is_plain {
            let dtype = self
                .stock
                .as_ref()
                .map(|stock| stock.dtype)
                .or((!was_packed).then(|| self.to_float().dtype()));
            let values = dtype
                .map_or_else(|| packed.dequantize(), |dtype| packed.dequantize_as(dtype.into()));
            self.set_float(values.detach());
        }
        if was_packed {
            self.set_require_grad(true);
        }
        let rounding =
            Rounding::new((format, self.id()), packed, self.to_float(), is_plain && !was_packed);
        self.tuning = Some(Tuning::Floats(rounding));
    }

    /// Trains its scales, and gives whether it has any that can be.
    pub fn train_scales(&mut self) -> bool {
        self.tuning = self.packed().and_then(Gains::new).map(Tuning::Scales);
        self.tuning.is_some()
    }

    /// Packs it as it computes now. A stock layer that has left the device gets those values as floats.
    pub fn finish_training(&mut self) -> Result<()> {
        match self.tuned()?.map(|packed| packed.clone().moved_to(&self.device())).transpose()? {
            Some(packed) if self.obstacle().is_none() => self.set_packed(packed),
            Some(packed) => self.set_float(packed.dequantize_as(self.to_float().dtype().into())),
            None if self.tuning.is_some() => self.set_float(self.to_float().detach()),
            None => {}
        }
        Ok(())
    }

    /// Applies any gains to its floats. It has both once Burn has decoded it in a move or a load.
    pub(in crate::nn) fn with_gains(&self, values: Tensor<2>) -> Tensor<2> {
        let Some(Tuning::Scales(gains)) = &self.tuning else { return values };
        gains.of_weights(None, values.dims()[1]).exp().cast(values.dtype()) * values
    }

    /// The format that its floats are being trained for.
    pub fn trained_format(&self) -> Option<Format> {
        if let Some(Tuning::Floats(rounding)) = &self.tuning { Some(rounding.format) } else { None }
    }

    /// The matrix that it computes with, if it is being trained.
    pub fn tuned(&self) -> Result<Option<&QTensor>> {
        match (&self.tuning, self.packed()) {
            (Some(Tuning::Floats(rounding)), _) => {
                rounding.codes(self.role, || self.to_float()).map(Some)
            }
            (Some(Tuning::Scales(gains)), Some(base)) => gains.applied(base).map(Some),
            _ => Ok(None),
        }
    }

    /// What is being trained, if gradients could reach it.
    fn learning(&self) -> Option<&Tuning> {
        self.tuning.as_ref().filter(|tuning| match (tuning, &self.values) {
            (Tuning::Scales(gains), _) => gains.are_under_autodiff(),
            (_, values) => {
                matches!(values, Values::Float(param) if param.lazy_device().is_autodiff())
            }
        })
    }

    /// The product with what [`Weight::tuned`] gave.
    pub(in crate::nn) fn tuned_product<const D: usize>(
        &self,
        packed: &QTensor,
        input: Tensor<D>,
    ) -> Result<Tensor<D>> {
        let ([rows, cols], mut input) = (packed.dims(), input.dequantize());
        check_last_axis("input", &input.dims(), cols)?;
        let gains = match self.learning().filter(|_| rows > 0 && !input.dims().contains(&0)) {
            None => return packed.linear(input, self.compute),
            Some(Tuning::Floats(_)) => {
                return packed.linear_through(input, (self.to_float(), None), self.compute);
            }
            Some(Tuning::Scales(gains)) => gains,
        };
        // The gain of a whole row or column needs no gradient of the weight.
        let dtype = input.dtype();
        let ones = |logs: Tensor<2>| {
            (zeros_through(logs) + 1.0).flatten::<1>(0, 1).cast(dtype).unsqueeze::<D>()
        };
        if let Some(factors) = &gains.factors {
            input = input * ones(spread(factors.param.val(), factors.group, cols));
        }
        match (gains.scales.param.val(), gains.scales.group) {
            (logs, group) if group >= cols => Ok(packed.linear(input, self.compute)? * ones(logs)),
            (logs, group) => packed.linear_through(input, (logs, Some(group)), self.compute),
        }
    }

    /// Lets gradients pass from some of its rows to what is being trained.
    pub(in crate::nn) fn through_rows(
        &self,
        indices: &Tensor<1, Int>,
        rows: Tensor<2>,
    ) -> Tensor<2> {
        let (dtype, dims) = (rows.dtype(), rows.dims());
        match self.learning().filter(|_| !dims.contains(&0)) {
            None => rows,
            Some(Tuning::Floats(_)) => {
                rows + zeros_through(self.to_float().select(0, indices.clone())).cast(dtype)
            }
            Some(Tuning::Scales(gains)) => {
                rows * (zeros_through(gains.of_weights(Some(indices.clone()), dims[1])) + 1.0)
                    .cast(dtype)
            }
        }
    }
}
