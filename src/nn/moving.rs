//! Moves a module to another device with the codes of its stock layers, which Burn would decode.

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{DType, Device, Tensor, TensorData};

use super::clone_apart;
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
    let mut mover = Mover { device, quantized: Vec::new() };
    let forked = clone_apart(module).map(&mut mover).fork(device);
    Ok(forked.map(&mut Restorer(mover.quantized.into_iter())))
}

struct Mover<'a> {
    device: &'a Device,
    /// For each parameter, its data if it is to be one of Burn's quantized tensors. Those wait here,
    /// since Burn decodes them in a fork and cannot move them from one group to another.
    quantized: Vec<Option<TensorData>>,
}

/// The data of a matrix in a scheme, if its blocks are whole, as Burn's backends need them.
fn scheme_data(matrix: &QTensor) -> Option<TensorData> {
    let Format::Scheme(scheme) = matrix.format() else { return None };
    let blocks = scheme.block_size().map_or(vec![1; 2], |block| block.to_dim_vec(2));
    let is_whole = |(len, block): (usize, u8)| len.is_multiple_of(block.into());
    matrix.dims().into_iter().zip(blocks).all(is_whole).then(|| matrix.to_data().ok())?
}

impl Mover<'_> {
    /// The tensor that is to be forked, and the data that is then to replace it.
    fn moved<const D: usize>(&self, tensor: Tensor<D>) -> (Tensor<D>, Option<TensorData>) {
        let device = self.device.clone().with_autodiff_context_from(&tensor.device());
        let data = match (tensor.dtype(), QTensor::behind(&tensor)) {
            (DType::QFloat(_), _) => Some(tensor.to_data()),
            (dtype, Some(parts)) if group_of(&device).is_some() => {
                let (matrix, dims) = (parts.matrix.to_device(&device), tensor.dims());
                return (
                    matrix.as_float(parts.transposed, dims, dtype.into(), parts.compute),
                    None,
                );
            }
            (_, Some(parts)) if D == 2 => parts.turned(false).as_ref().and_then(scheme_data),
            _ => None,
        };
        (if data.is_some() { Tensor::zeros([1; D], &device) } else { tensor }, data)
    }
}

impl ModuleMapper for Mover<'_> {
    fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let mut data = None;
        if param.is_initialized() {
            param = param.map(|mut tensor| {
                (tensor, data) = self.moved(tensor);
                tensor
            });
        }
        self.quantized.push(data);
        param
    }
}

struct Restorer(std::vec::IntoIter<Option<TensorData>>);

impl ModuleMapper for Restorer {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(data) = self.0.next().flatten() else { return param };
        let dtype = data.dtype();
        param.map(|stand_in| Tensor::from_data(data, (&stand_in.device(), dtype)))
    }
}
