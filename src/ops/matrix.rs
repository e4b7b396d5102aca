//! The one way from a packed weight to its products and its values.
//!
//! A [`QTensor`](crate::QTensor) and a packed tensor of the device each hold a [`PackedMatrix`].

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, FloatDType, TensorMetadata};
use burn_quant_kernels::cpu::Matrix;
use burn_quant_kernels::format::{Compute, Layout, Product};

use super::fp8::rounded_to_fp8;
use super::{PackedOps, Part, as_bytes, flex};
use crate::buffer::Buffer;

/// Blocks on the device that multiplies them, under a scale for all of them.
#[derive(Clone, Debug)]
pub struct PackedMatrix {
    pub buffer: Buffer<DispatchTensor>,
    pub scale: f32,
}

impl From<Buffer<DispatchTensor>> for PackedMatrix {
    fn from(buffer: Buffer<DispatchTensor>) -> Self {
        Self { buffer, scale: 1.0 }
    }
}

impl PackedMatrix {
    pub fn layout(&self) -> &Layout {
        self.buffer.layout()
    }

    pub fn words(&self) -> &DispatchTensor {
        self.buffer.words()
    }

    /// Other blocks under the same scale.
    pub fn with_buffer(&self, buffer: Buffer<DispatchTensor>) -> Self {
        Self { buffer, scale: self.scale }
    }

    /// The product along the last axis of an input of any rank, in the input's type.
    pub fn product(&self, input: DispatchTensor, product: Product) -> DispatchTensor {
        let input = if self.is_rounded_apart(product) { rounded_to_fp8(input) } else { input };
        let own = input.dtype().into();
        self.scaled(own, |dtype| {
            let input = if dtype == own { input } else { Dispatch::float_cast(input, dtype) };
            let (layout, memo) = (self.layout().clone(), self.buffer.memo().clone());
            Dispatch::packed_matmul(input, self.words().clone(), layout, memo, product)
        })
    }

    /// Whether [`PackedMatrix::product`] runs any of Burn's ops beside its kernel.
    pub fn needs_other_ops(&self, product: Product) -> bool {
        self.scale != 1.0 || self.is_rounded_apart(product)
    }

    /// A GPU's kernels round to FP8 themselves.
    fn is_rounded_apart(&self, product: Product) -> bool {
        product.compute == Compute::Fp8 && flex(self.words()).is_some()
    }

    /// The same matrix for kernels that take several at once, or parts of one, if it is on the CPU.
    pub fn on_host(&self) -> Option<Matrix<'_>> {
        let bytes = as_bytes(flex(self.words())?);
        Some(Matrix {
            layout: self.layout(),
            bytes,
            scale: self.scale,
            memo: Some(self.buffer.memo()),
        })
    }

    /// All values, in the shape of [`Layout::dims`].
    pub fn decode(&self, dtype: FloatDType) -> DispatchTensor {
        let (words, layout) = self.buffer.clone().into_parts();
        self.scaled(dtype, |dtype| Dispatch::packed_decode(words, layout, Part::Values(dtype)))
    }

    /// The rows that a vector of `indices` names.
    pub fn rows(&self, indices: DispatchTensor, dtype: FloatDType) -> DispatchTensor {
        let (words, layout) = self.buffer.clone().into_parts();
        self.scaled(dtype, |dtype| {
            Dispatch::packed_rows(words, layout, indices, Part::Values(dtype))
        })
    }

    /// The scale times what `make` gives in the type that it is asked for.
    pub fn scaled(
        &self,
        dtype: FloatDType,
        make: impl FnOnce(FloatDType) -> DispatchTensor,
    ) -> DispatchTensor {
        if self.scale == 1.0 {
            return make(dtype);
        }
        // Without their scale the values are thousands of times as large, which f16 may not hold.
        let values = Dispatch::float_mul_scalar(make(FloatDType::F32), self.scale.into());
        Dispatch::float_cast(values, dtype)
    }
}
