//! The backend under test, spoken to in plain arrays.

use burn::backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn::backend::tensor::{FloatTensor, IntTensor, QuantizedTensor};
use burn::backend::{Backend, FloatDType, IntDType, TensorData, TensorMetadata, read_sync};

use crate::dense::Dense;
use crate::oracle::{Encoded, Parameters};

pub const INDEX: IntDType = IntDType::I32;

#[derive(Clone)]
pub struct Subject<B: Backend> {
    pub device: B::Device,
}

impl<B: Backend> Subject<B> {
    pub fn floats(&self, values: &Dense) -> FloatTensor<B> {
        B::float_from_data(TensorData::new(values.items.clone(), values.dims.clone()), &self.device)
    }

    pub fn indices(&self, positions: &Dense<usize>) -> IntTensor<B> {
        let items: Vec<_> = positions.items.iter().map(|&position| position as i32).collect();
        B::int_from_data(TensorData::new(items, positions.dims.clone()), &self.device)
    }

    pub fn quantize(&self, values: &Dense, scheme: &QuantScheme) -> QuantizedTensor<B> {
        B::quantize_dynamic(self.floats(values), scheme)
    }

    pub fn quantize_given(
        &self,
        values: &Dense,
        scheme: &QuantScheme,
        given: &Parameters,
    ) -> QuantizedTensor<B> {
        let global = given.global.map(|global| self.floats(&Dense::new(&[1], [global])));
        B::quantize(
            self.floats(values),
            scheme,
            QuantizationParametersPrimitive { scales: self.floats(&given.scales), global },
        )
    }

    /// The oracle's encoding of `values`, so that a case does not depend on the backend's encoder.
    pub fn load(&self, values: &Dense, scheme: &QuantScheme) -> (QuantizedTensor<B>, Dense) {
        let Encoded { data, values } = Encoded::dynamic(values, scheme);
        (B::q_from_data(data, &self.device), values)
    }

    pub fn read(&self, tensor: FloatTensor<B>) -> Dense {
        let data = read_sync(B::float_into_data(tensor)).unwrap();
        Dense::new(data.shape(), data.iter().collect::<Vec<_>>())
    }

    pub fn read_indices(&self, tensor: IntTensor<B>) -> Dense<usize> {
        let data = read_sync(B::int_into_data(tensor)).unwrap();
        Dense::new(data.shape(), data.iter::<i64>().map(|index| index as usize).collect::<Vec<_>>())
    }

    pub fn values(&self, tensor: &QuantizedTensor<B>) -> Dense {
        self.read(B::dequantize(tensor.clone(), FloatDType::F32))
    }

    pub fn data(&self, tensor: &QuantizedTensor<B>) -> TensorData {
        read_sync(B::q_into_data(tensor.clone())).unwrap()
    }

    /// Checks that a trip through `TensorData` keeps the values and the scheme.
    #[track_caller]
    pub fn assert_survives_its_data(&self, tensor: &QuantizedTensor<B>) {
        let again = B::q_from_data(self.data(tensor), &self.device);
        assert_eq!(again.scheme(), tensor.scheme());
        assert_eq!(self.values(&again).bits(), self.values(tensor).bits(), "{:?}", tensor.scheme());
    }
}
