//! Moves a module to another device with the codes of its stock layers, which Burn would decode.

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{DType, Device, Tensor};

use super::walk::Weights;
use crate::device::group_of;
use crate::tensor::check_device;
use crate::{Format, QTensor, Result};

pub fn moved<M: Module>(module: &M, device: &Device) -> Result<M> {
    for (path, weight) in module.weights() {
        let stays_packed = !weight.is_stock() || group_of(device).is_some();
        if let Some(format) = weight.format().filter(|_| stays_packed) {
            let layout = weight.role.layout(format, weight.dims());
            layout
                .and_then(|layout| check_device(device, &layout))
                .map_err(|error| error.in_layer(&path))?;
        }
    }
    Ok(module.clone().map(&mut Mover(device)).fork(device))
}

struct Mover<'a>(&'a Device);

impl Mover<'_> {
    fn moved<const D: usize>(&self, tensor: &Tensor<D>) -> Option<Tensor<D>> {
        let device = self.0.clone().with_autodiff_context_from(&tensor.device());
        let quantized = |data: burn::tensor::TensorData| {
            let dtype = data.dtype();
            Tensor::from_data(data, (&device, dtype))
        };
        if let DType::QFloat(_) = tensor.dtype() {
            // Burn cannot move these from one group to another.
            return Some(quantized(tensor.to_data()));
        }
        let parts = QTensor::behind(tensor)?;
        if group_of(&device).is_some() {
            let matrix = parts.matrix.to_device(&device);
            return Some(matrix.as_float(
                parts.transposed,
                tensor.dims(),
                tensor.dtype().into(),
                parts.compute,
            ));
        }
        // Burn's backends hold a scheme, if its blocks are whole.
        let matrix = parts.turned(false).filter(|_| D == 2)?;
        let Format::Scheme(scheme) = matrix.format() else { return None };
        let blocks = scheme.block_size().map_or(vec![1; 2], |block| block.to_dim_vec(2));
        let is_whole = |(len, block): (usize, u8)| len.is_multiple_of(block.into());
        matrix
            .dims()
            .into_iter()
            .zip(blocks)
            .all(is_whole)
            .then(|| matrix.to_data().ok().map(quantized))?
    }
}

impl ModuleMapper for Mover<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_leaving = param.is_initialized() && param.device() != *self.0;
        match is_leaving.then(|| self.moved(&param)).flatten() {
            Some(tensor) => param.map(|_| tensor),
            None => param,
        }
    }
}
