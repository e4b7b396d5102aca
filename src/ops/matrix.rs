//! The one way from a packed weight to its products and its values.
//!
//! A [`QTensor`](crate::QTensor) and a packed tensor of the device each hold a [`PackedMatrix`].

use core::ops::Range;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, FloatDType, TensorMetadata};
use burn_quant_kernels::cpu::Matrix;
use burn_quant_kernels::format::{Compute, Layout, Product};

use super::fp8::rounded_to_fp8;
use super::{PackedOps, Part, Split, as_bytes, flex};
use crate::Result;
use crate::buffer::Buffer;
use crate::error::or_panic;

/// Blocks on the devices that multiply them, under a scale for all of them.
#[derive(Clone, Debug)]
pub struct PackedMatrix {
    pub blocks: Blocks,
    pub scale: f32,
}

#[derive(Clone, Debug)]
pub enum Blocks {
    Whole(Buffer<DispatchTensor>),
    Split(Split),
}

impl From<Buffer<DispatchTensor>> for PackedMatrix {
    fn from(buffer: Buffer<DispatchTensor>) -> Self {
        Self { blocks: Blocks::Whole(buffer), scale: 1.0 }
    }
}

impl PackedMatrix {
    pub fn layout(&self) -> &Layout {
        match &self.blocks {
            Blocks::Whole(buffer) => buffer.layout(),
            Blocks::Split(split) => &split.layout,
        }
    }

    /// A tensor on the device that its operands come from. Unless it is split, that is its words.
    pub fn anchor(&self) -> &DispatchTensor {
        match &self.blocks {
            Blocks::Whole(buffer) => buffer.words(),
            Blocks::Split(split) => &split.anchor,
        }
    }

    pub fn map_anchor(self, map: impl FnOnce(DispatchTensor) -> DispatchTensor) -> Self {
        let blocks = match self.blocks {
            Blocks::Whole(buffer) => Blocks::Whole(buffer.map_words(map)),
            Blocks::Split(split) => Blocks::Split(Split { anchor: map(split.anchor), ..split }),
        };
        Self { blocks, ..self }
    }

    pub fn whole(&self) -> Option<&Buffer<DispatchTensor>> {
        if let Blocks::Whole(buffer) = &self.blocks { Some(buffer) } else { None }
    }

    pub fn split(&self) -> Option<&Split> {
        if let Blocks::Split(split) = &self.blocks { Some(split) } else { None }
    }

    /// Other blocks under the same scale.
    pub fn with_buffer(&self, buffer: Buffer<DispatchTensor>) -> Self {
        Self { scale: self.scale, ..buffer.into() }
    }

    /// A view of some rows, if there is one.
    pub fn window(&self, rows: Range<usize>) -> Option<Self> {
        let blocks = match &self.blocks {
            Blocks::Whole(buffer) => Blocks::Whole(buffer.rows(rows)?),
            Blocks::Split(split) => Blocks::Split(split.window(rows)?),
        };
        Some(Self { blocks, scale: self.scale })
    }

    /// The product along the last axis of an input of any rank, in the input's type.
    pub fn product(&self, input: DispatchTensor, product: Product) -> DispatchTensor {
        or_panic(self.try_product(input, product), "matmul")
    }

    /// The same, with an error if a device that has a part fails.
    pub fn try_product(&self, input: DispatchTensor, product: Product) -> Result<DispatchTensor> {
        let buffer = match &self.blocks {
            Blocks::Whole(buffer) => buffer,
            Blocks::Split(split) => return split.product(self.scale, input, product),
        };
        let input = if self.is_rounded_apart(product) { rounded_to_fp8(input) } else { input };
        let own = input.dtype().into();
        Ok(self.scaled(own, |dtype| {
            let input = if dtype == own { input } else { Dispatch::float_cast(input, dtype) };
            let (layout, memo) = (buffer.layout().clone(), buffer.memo().clone());
            Dispatch::packed_matmul(input, buffer.words().clone(), layout, memo, product)
        }))
    }

    /// Whether [`PackedMatrix::product`] runs any of Burn's ops beside its kernel.
    pub fn needs_other_ops(&self, product: Product) -> bool {
        self.scale != 1.0 || self.is_rounded_apart(product) || self.split().is_some()
    }

    /// A GPU's kernels round to FP8 themselves.
    fn is_rounded_apart(&self, product: Product) -> bool {
        product.compute == Compute::Fp8 && flex(self.anchor()).is_some()
    }

    /// The same matrix for kernels that take several at once, or parts of one, if it is on the CPU.
    pub fn on_host(&self) -> Option<Matrix<'_>> {
        let buffer = self.whole()?;
        let bytes = as_bytes(flex(buffer.words())?);
        Some(Matrix {
            layout: buffer.layout(),
            bytes,
            scale: self.scale,
            memo: Some(buffer.memo()),
        })
    }

    /// All values, in the shape of [`Layout::dims`].
    pub fn decode(&self, dtype: FloatDType) -> DispatchTensor {
        let (words, layout) = match &self.blocks {
            Blocks::Whole(buffer) => buffer.clone().into_parts(),
            Blocks::Split(split) => return or_panic(split.decode(self.scale, dtype), "dequantize"),
        };
        self.scaled(dtype, |dtype| Dispatch::packed_decode(words, layout, Part::Values(dtype)))
    }

    /// The rows that a vector of `indices` names. On a GPU the caller has checked those.
    pub fn try_rows(&self, indices: DispatchTensor, dtype: FloatDType) -> Result<DispatchTensor> {
        let (words, layout) = match &self.blocks {
            Blocks::Whole(buffer) => buffer.clone().into_parts(),
            Blocks::Split(split) => return split.rows(self.scale, indices, dtype),
        };
        Ok(self.scaled(dtype, |dtype| {
            Dispatch::packed_rows(words, layout, indices, Part::Values(dtype))
        }))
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
