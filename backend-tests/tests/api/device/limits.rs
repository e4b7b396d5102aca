//! What the manual says is not as on Flex.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, Flex, backend_extension};
use burn::tensor::DType;

use super::*;
use crate::schemes::scheme;
use crate::support::values;

fn message<T>(op: impl FnOnce() -> T) -> String {
    let payload = catch_unwind(AssertUnwindSafe(op)).err().expect("it should panic");
    let text = payload.downcast_ref::<String>().cloned();
    text.or(payload.downcast_ref::<&str>().map(|&text| text.into())).unwrap()
}

#[backend_extension(Flex)]
trait Mirror: Backend {
    fn mirrored(tensor: FloatTensor<Self>) -> FloatTensor<Self>;
}

impl Mirror for Flex {
    fn mirrored(tensor: FloatTensor<Self>) -> FloatTensor<Self> {
        Self::float_neg(tensor)
    }
}

#[test]
fn an_extension_op_is_refused_by_name_and_works_after_a_move() {
    let mirrored =
        |tensor: Tensor<1>| Tensor::<1>::from_dispatch(Dispatch::mirrored(tensor.into_dispatch()));
    let tensor = on(&device(), [4], 1);
    assert!(message(|| mirrored(tensor.clone())).contains("`mirrored`"));
    let result = mirrored(tensor.clone().to_device(&Device::flex())).to_device(&device());
    assert_eq!(values(result), values(-tensor));
}

#[test]
fn a_tensor_is_no_primitive_of_flex() {
    assert!(on(&device(), [4], 1).try_into_primitive::<Flex>().is_err());
}

#[test]
fn a_code_that_does_not_exist_is_refused_at_its_first_use() {
    let scheme = scheme("Q4F:store=native");
    let data = TensorData::quantized(vec![1i8, 100], [2], scheme, &[1.0], None);
    let tensor = Tensor::<1>::from_data(data, (&private_device(), DType::QFloat(scheme)));
    let message = message(|| values(tensor.dequantize()));
    assert!(message.contains("100") && message.contains("Q4F"), "{message}");
}

#[test]
fn a_quantized_tensor_that_loses_an_axis_has_its_values_and_data_that_decode_to_them() {
    let tensor = on(&device(), [2, 8], 1).quantize_dynamic(&scheme("Q8S:block=4"));
    let flat = tensor.clone().reshape([16]);
    assert_eq!(values(flat.clone().dequantize()), values(tensor.clone().dequantize()));
    let column = tensor.narrow(0, 0, 1).transpose();
    let flat = column.clone().reshape([8]);
    let (data, expected) = (flat.to_data(), values(column.dequantize()));
    let dtype = data.dtype();
    assert_eq!(values(flat.dequantize()), expected);
    assert_eq!(values(Tensor::<1>::from_data(data, (&device(), dtype)).dequantize()), expected);
}

#[test]
fn a_table_does_not_take_the_indices_of_its_twin_on_another_device() {
    let twin = |token: i32| {
        let device = private_device();
        let table = burn::nn::EmbeddingConfig::new(8, 4).init(&device);
        let indices = Tensor::<2, burn::tensor::Int>::from_data([[token]], &device);
        values(table.forward(indices.clone()));
        (table, indices)
    };
    let [(table, _kept), (_, foreign)] = [twin(1), twin(2)];
    let message = message(|| values(table.forward(foreign.clone())));
    assert!(message.contains("no entry found for key"), "{message}");
}
