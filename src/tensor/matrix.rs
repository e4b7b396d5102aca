//! What a packed matrix does as a weight.

use burn::tensor::{Device, Int, Tensor, module::linear};
use burn_quant_kernels::format::Product;

use super::QTensor;
use crate::device::{from_member, to_member};
use crate::ops::{positions, split_products};
use crate::{Compute, Error, Result};

impl QTensor<2> {
    /// `input · selfᵀ`: turns `[.., cols]` into `[.., rows]`, in the input's float type.
    ///
    /// Sums are kept in f32, and the float matrix is never built.
    ///
    /// # Errors
    ///
    /// If the input's last axis is not the matrix's, or it is on another device. Also if a
    /// server that holds a part of the matrix fails.
    pub fn linear<const D: usize>(&self, input: Tensor<D>, compute: Compute) -> Result<Tensor<D>> {
        check_last_axis("input", &input.dims(), self.dims[1])?;
        self.check_same_device("input", input.device())?;
        // Gradients pass only through the device's own ops.
        if self.group.is_some() && input.device().is_autodiff() {
            let input = input.dequantize();
            let weight =
                self.as_float(true, [self.dims[1], self.dims[0]], input.dtype().into(), compute);
            return Ok(linear(input, weight, None));
        }
        let (device, input) = (input.device(), to_member(input));
        let output = self.packed.try_product(input.into_dispatch(), Product::forward(compute))?;
        Ok(from_member(Tensor::from_dispatch(output), &device))
    }

    /// Decodes the given rows and no others, in the device's default float type.
    ///
    /// # Errors
    ///
    /// If an index is negative or beyond the last row, or the indices are on another device.
    pub fn select_rows(&self, indices: Tensor<1, Int>) -> Result<Tensor<2>> {
        self.check_same_device("indices", indices.device())?;
        checked_indices(&indices, self.dims[0])?;
        self.checked_rows(indices)
    }

    /// As [`QTensor::select_rows`], for indices that are known to be in range.
    pub(crate) fn checked_rows(&self, indices: Tensor<1, Int>) -> Result<Tensor<2>> {
        let dtype = self.device().settings().float_dtype;
        let indices = indices.to_device(&self.anchor().device()).into_dispatch();
        let rows = self.packed.try_rows(indices, dtype)?;
        Ok(from_member(Tensor::from_dispatch(rows), &self.device()))
    }

    pub(super) fn check_same_device(&self, operand: &str, device: Device) -> Result<()> {
        match self.device() {
            own if own == device => Ok(()),
            own => Err(Error::Device(format!(
                "the weight is on {own:?}, but its {operand} on {device:?}"
            ))),
        }
    }
}

/// Each weight's [`QTensor::linear`] in one exchange with the members, if all are split and no gradient is needed.
pub(crate) fn split_linears<const D: usize>(
    weights: &[(&QTensor, Compute)],
    input: &Tensor<D>,
) -> Option<Result<Vec<Tensor<D>>>> {
    let (device, dims) = (input.device(), input.dims());
    let matrices = weights.iter().map(|&(weight, compute)| {
        let split = weight.packed.split()?;
        let fits = weight.dims[1] == dims[D - 1] && weight.device() == device;
        fits.then_some((split, weight.scale(), Product::forward(compute)))
    });
    let matrices: Vec<_> = matrices.collect::<Option<_>>()?;
    (!device.is_autodiff() && !dims.contains(&0)).then(|| {
        let outputs = split_products(&matrices, &to_member(input.clone()).into_dispatch())?;
        Ok(outputs
            .into_iter()
            .map(|one| from_member(Tensor::from_dispatch(one), &device))
            .collect())
    })
}

/// Burn's `linear`, kept from Flex's batched product, which reads past the end of an empty operand.
pub(crate) fn float_linear<const D: usize>(input: Tensor<D>, weight: Tensor<2>) -> Tensor<D> {
    let mut dims = input.dims();
    if !dims.contains(&0) && !weight.dims().contains(&0) {
        return linear(input, weight, None);
    }
    dims[D - 1] = weight.dims()[1];
    Tensor::zeros(dims, (&input.device(), input.dtype()))
}

pub(crate) fn check_last_axis(
    operand: &'static str,
    shape: &[usize],
    expected: usize,
) -> Result<()> {
    match shape.last() == Some(&expected) {
        true => Ok(()),
        false => Err(Error::shape_mismatch(operand, shape.to_vec(), expected)),
    }
}

/// The indices on the host, if each is below `rows`.
pub(crate) fn checked_indices<const D: usize>(
    indices: &Tensor<D, Int>,
    rows: usize,
) -> Result<Vec<usize>> {
    positions(&indices.to_data(), rows)
}
