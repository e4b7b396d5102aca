//! The operations on the Flex CPU backend.

use std::borrow::Cow;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, FloatDType};
use burn_flex::FlexTensor;
use burn_std::{Bytes, Shape};

use super::{PackedOps, as_bytes};
use crate::cpu::{self, AnyIsa};
use crate::format::{Layout, Product};

/// The values of any float tensor or view, in row-major order.
pub fn as_f32(tensor: &FlexTensor) -> Cow<'_, [f32]> {
    if tensor.layout().num_elements() == 0 {
        return Cow::Borrowed(&[]);
    }
    match tensor.as_slice() {
        Some(values) => Cow::Borrowed(values),
        None => {
            let data = Flex::float_cast(tensor.to_contiguous(), FloatDType::F32).into_data();
            Cow::Owned(data.try_into_vec().expect("the cast gave f32"))
        }
    }
}

fn float_tensor(shape: Shape, dtype: FloatDType, fill: impl FnOnce(&mut [f32])) -> FlexTensor {
    let mut values = vec![0.0; shape.num_elements()];
    fill(&mut values);
    let layout = burn_flex::Layout::contiguous(shape);
    Flex::float_cast(FlexTensor::new(Bytes::from_elems(values), layout, DType::F32), dtype)
}

impl PackedOps for Flex {
    fn packed_decode(words: FlexTensor, layout: &Layout, dtype: FloatDType) -> FlexTensor {
        float_tensor(layout.matrix().into(), dtype, |out| {
            cpu::decode_rows(layout, as_bytes(&words), |row| row, out)
        })
    }

    fn packed_rows(
        words: FlexTensor,
        layout: &Layout,
        indices: FlexTensor,
        dtype: FloatDType,
    ) -> FlexTensor {
        let rows: Vec<u64> = indices.into_data().iter().collect();
        float_tensor(Shape::new([rows.len(), layout.matrix()[1]]), dtype, |out| {
            cpu::decode_rows(layout, as_bytes(&words), |index| rows[index] as usize, out);
        })
    }

    fn packed_matmul(
        input: FlexTensor,
        words: FlexTensor,
        layout: &Layout,
        product: Product,
    ) -> FlexTensor {
        let mut shape = input.shape();
        let last = shape.num_dims() - 1;
        shape[last] = product.lengths(layout.matrix()).1;
        float_tensor(shape, input.dtype().into(), |out| {
            cpu::matmul(
                AnyIsa::selected(),
                layout,
                as_bytes(&words),
                product,
                &as_f32(&input),
                out,
            );
        })
    }
}
