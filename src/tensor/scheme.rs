//! To and from Burn's own quantized tensors, with every code and scale unchanged.

use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_quant_kernels::format::Layout;

use super::QTensor;
use crate::{Error, Format, Result};

impl<const D: usize> QTensor<D> {
    /// Takes quantized `TensorData`, in any `QuantScheme`.
    ///
    /// ```
    /// use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
    /// use burn::tensor::{Device, Tensor};
    /// use burn_quant::QTensor;
    ///
    /// let device = Device::flex();
    /// let scheme = QuantScheme::default().with_value(QuantValue::Q4S).per_block([32], ScaleDtype::F16);
    /// let data = Tensor::<2>::ones([8, 64], &device).quantize_dynamic(&scheme).into_data();
    /// let packed = QTensor::<2>::from_data(&data, &device)?;
    /// assert_eq!(packed.to_data()?, data);
    /// # Ok::<(), burn_quant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the data is not quantized, is of another rank, does not fit its scheme, or would decode
    /// to NaN or an infinity.
    pub fn from_data(data: &TensorData, device: &Device) -> Result<Self> {
        let DType::QFloat(scheme) = data.dtype() else {
            return Err(Error::NotAScheme(format!("{:?}", data.dtype())));
        };
        let wrong_rank = |shape| Error::invalid_shape(shape, "is not of the QTensor's rank");
        let dims = data.shape().to_vec().try_into().map_err(wrong_rank)?;
        Self::from_bytes(data.as_bytes(), dims, scheme.into(), device)
    }

    /// Takes a tensor that Burn has quantized.
    ///
    /// # Errors
    ///
    /// As [`QTensor::from_data`].
    pub fn from_tensor(tensor: Tensor<D>) -> Result<Self> {
        let device = tensor.device();
        Self::from_data(&tensor.into_data(), &device)
    }

    /// Quantized `TensorData` that any Burn backend reads.
    ///
    /// # Errors
    ///
    /// If the format is not a [`Format::Scheme`].
    pub fn to_data(&self) -> Result<TensorData> {
        match self.format() {
            Format::Scheme(scheme) => {
                Ok(TensorData::from_bytes_vec(self.to_bytes(), self.dims, DType::QFloat(scheme)))
            }
            other => Err(Error::NotAScheme(other.to_string())),
        }
    }

    /// A quantized tensor of the device's own backend.
    ///
    /// # Errors
    ///
    /// As [`QTensor::to_data`].
    pub fn to_tensor(&self) -> Result<Tensor<D>> {
        let data = self.to_data()?;
        let dtype = data.dtype();
        Ok(Tensor::from_data(data, (&self.device(), dtype)))
    }
}

impl QTensor<2> {
    /// Swaps the axes of a matrix in a scheme, without a copy unless it is split among devices. The scheme follows.
    ///
    /// It turns the `[inputs, outputs]` weight of Burn's `Linear` into one with a row for each output.
    ///
    /// # Errors
    ///
    /// If the format is not a [`Format::Scheme`]: the blocks of the others can only run along rows.
    pub fn transpose(&self) -> Result<Self> {
        if !matches!(self.layout(), Layout::Scheme(_)) {
            return Err(Error::NotAScheme(self.format().to_string()));
        }
        let buffer = self.buffer();
        let Layout::Scheme(layout) = buffer.layout() else { unreachable!("it is in a scheme") };
        let buffer = buffer.with_layout(layout.swapped(0, 1).expect("a block can have two axes"));
        Self::new(buffer, [self.dims[1], self.dims[0]]).moved_to(&self.device())
    }
}
