//! The operations on the Flex CPU backend.

use std::borrow::Cow;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{
    BackendTensor, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind, Flex,
    TensorMetadata,
};
use burn::tensor::{DType, FloatDType};
use burn_flex::FlexTensor;
use burn_quant_kernels::cpu::scheme::{Reader, Scales};
use burn_quant_kernels::cpu::{self, AnyIsa};
use burn_quant_kernels::format::scheme::Transfer;
use burn_quant_kernels::format::{Layout, Memo, Product, SchemeLayout};
use burn_std::{Bytes, Shape};

use super::{PackedOps, Part, as_bytes, filled_words, positions};
use crate::error::or_panic;

/// The tensor of any kind, if it is on Flex.
pub fn flex(tensor: &DispatchTensor) -> Option<&FlexTensor> {
    match &tensor.kind {
        DispatchTensorKind::Flex(
            BackendTensor::Float(tensor) | BackendTensor::Int(tensor) | BackendTensor::Bool(tensor),
        ) => Some(tensor),
        _ => None,
    }
}

pub fn from_flex(tensor: FlexTensor) -> DispatchTensor {
    let kind = DispatchTensorKind::Flex(BackendTensor::Float(tensor));
    DispatchTensor { kind, autodiff: DispatchAutodiffContext::Disabled }
}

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

pub fn float_tensor(shape: Shape, dtype: FloatDType, fill: impl FnOnce(&mut [f32])) -> FlexTensor {
    let mut values = vec![0.0; shape.num_elements()];
    fill(&mut values);
    host_tensor(values, shape, dtype)
}

pub fn host_tensor(values: Vec<f32>, shape: Shape, dtype: FloatDType) -> FlexTensor {
    let layout = burn_flex::Layout::contiguous(shape);
    Flex::float_cast(FlexTensor::new(Bytes::from_elems(values), layout, DType::F32), dtype)
}

/// Positions along an axis of length `len`.
pub fn checked_indices(indices: FlexTensor, len: usize) -> Vec<usize> {
    or_panic(positions(&indices.into_data(), len), "select")
}

fn decode(words: &FlexTensor, layout: &Layout, rows: Option<&[usize]>, part: Part) -> FlexTensor {
    let (dims, bytes) = (
        rows.map_or_else(|| layout.dims(), |rows| layout.dims_of_rows(rows.len())),
        as_bytes(words),
    );
    match (part, layout) {
        (Part::Values(dtype), _) => {
            float_tensor(dims.into(), dtype, |out| cpu::decode(layout, bytes, rows, out))
        }
        (Part::Scales, Layout::Scheme(layout)) => {
            float_tensor(dims.into(), FloatDType::F32, |out| {
                Reader::new(layout, bytes).value_scales(rows, out)
            })
        }
        (Part::Scales, _) => unreachable!("only schemes are moved"),
    }
}

fn encode(values: &[f32], layout: &SchemeLayout, scales: Scales<'_>) -> FlexTensor {
    filled_words(layout.words(), |buffer| cpu::scheme::encode(layout, values, scales, buffer))
}

impl PackedOps for Flex {
    fn packed_decode(words: FlexTensor, layout: Layout, part: Part) -> FlexTensor {
        decode(&words, &layout, None, part)
    }

    fn packed_rows(
        words: FlexTensor,
        layout: Layout,
        indices: FlexTensor,
        part: Part,
    ) -> FlexTensor {
        decode(&words, &layout, Some(&checked_indices(indices, layout.dims()[0])), part)
    }

    fn packed_global(words: FlexTensor, layout: SchemeLayout) -> FlexTensor {
        float_tensor(Shape::new([1]), FloatDType::F32, |out| {
            out[0] = Reader::new(&layout, as_bytes(&words)).global
        })
    }

    fn packed_transfer(
        mut out: FlexTensor,
        words: FlexTensor,
        list: FlexTensor,
        transfer: Transfer,
    ) -> FlexTensor {
        let list = transfer.listed_len().map_or(Vec::new(), |len| checked_indices(list, len));
        let (start, end) = out.layout().contiguous_offsets().expect("packed words are contiguous");
        let bytes = bytemuck::cast_slice_mut(&mut out.storage_mut::<u32>()[start..end]);
        cpu::scheme::transfer(&transfer, &list, as_bytes(&words), bytes);
        out
    }

    fn packed_encode(values: FlexTensor, layout: SchemeLayout, tight: bool) -> FlexTensor {
        encode(&as_f32(&values), &layout, if tight { Scales::Tight } else { Scales::Dynamic })
    }

    fn packed_encode_given(
        values: FlexTensor,
        layout: SchemeLayout,
        scales: FlexTensor,
        global: FlexTensor,
    ) -> FlexTensor {
        encode(&as_f32(&values), &layout, Scales::Given(&as_f32(&scales), as_f32(&global)[0]))
    }

    fn packed_encode_moved(
        values: FlexTensor,
        layout: SchemeLayout,
        scales: FlexTensor,
        global: FlexTensor,
    ) -> FlexTensor {
        encode(&as_f32(&values), &layout, Scales::Kept(&as_f32(&scales), as_f32(&global)[0]))
    }

    fn packed_through(
        output: FlexTensor,
        _: FlexTensor,
        _: FlexTensor,
        _: FlexTensor,
        _: Layout,
        _: Option<usize>,
    ) -> FlexTensor {
        output
    }

    fn packed_matmul(
        input: FlexTensor,
        words: FlexTensor,
        layout: Layout,
        memo: Memo,
        product: Product,
    ) -> FlexTensor {
        let (dims, bytes) = (product.output_dims(&input.shape(), &layout), as_bytes(&words));
        let rows = (dims[..dims.len() - 1].iter().product(), &*as_f32(&input));
        let matrix = cpu::Matrix { memo: Some(&memo), ..cpu::Matrix::new(&layout, bytes) };
        let out = matrix.linear(AnyIsa::selected(), product, rows);
        host_tensor(out, dims.into(), input.dtype().into())
    }
}
