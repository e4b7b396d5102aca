//! Unquantized floats, which lie in memory as they do in a file: row after row.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{FamilyFormat, FamilyLayout, MatrixLayout, PlainFormat, with_plain_codec};
use crate::Result;

impl FamilyFormat for PlainFormat {
    type Layout = PlainLayout;

    fn layout(self, shape: &[usize]) -> Result<PlainLayout> {
        Ok(PlainLayout::new(self, shape))
    }

    fn bits_per_weight(self) -> f64 {
        with_plain_codec!(self, C => 8.0 * size_of::<C>() as f64)
    }

    fn limit(self) -> Option<(f32, &'static str)> {
        Some(with_plain_codec!(self, C => (C::LIMIT, C::NUMBERS)))
    }

    fn row_block(self) -> Option<usize> {
        Some(1)
    }
}

pub type PlainLayout = MatrixLayout<PlainFormat>;

impl FamilyLayout for PlainLayout {
    fn memory_bytes(&self) -> usize {
        self.stored_rows * self.row_bytes()
    }

    fn file_bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }
}

impl PlainLayout {
    pub fn row_bytes(&self) -> usize {
        self.cols * with_plain_codec!(self.format, C => size_of::<C>())
    }

    pub fn row<'a, C: PlainCodec>(&self, bytes: &'a [u8], row: usize) -> &'a [C] {
        let len = self.cols * size_of::<C>();
        bytemuck::cast_slice(&bytes[(self.first_row + row) * len..][..len])
    }
}

/// One stored value.
pub trait PlainCodec: Pod + Send + Sync {
    /// The largest finite value.
    const LIMIT: f32;
    /// The number type, as an error names it.
    const NUMBERS: &'static str;

    /// Whether the values are f16, which instruction sets widen faster than a library call can.
    const IS_F16: bool = false;

    fn decode(stored: &[Self], out: &mut [f32]);

    fn encode(values: &[f32], out: &mut [Self]);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F32(f32);

impl PlainCodec for F32 {
    const LIMIT: f32 = f32::MAX;
    const NUMBERS: &'static str = "f32 values";

    #[inline(always)]
    fn decode(stored: &[Self], out: &mut [f32]) {
        out.copy_from_slice(bytemuck::cast_slice(stored));
    }

    fn encode(values: &[f32], out: &mut [Self]) {
        out.copy_from_slice(bytemuck::cast_slice(values));
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F16(f16);

impl PlainCodec for F16 {
    const LIMIT: f32 = f16::MAX.to_f32_const();
    const NUMBERS: &'static str = "f16 values";
    const IS_F16: bool = true;

    #[inline(always)]
    fn decode(stored: &[Self], out: &mut [f32]) {
        bytemuck::cast_slice::<_, f16>(stored).convert_to_f32_slice(out);
    }

    fn encode(values: &[f32], out: &mut [Self]) {
        bytemuck::cast_slice_mut::<_, f16>(out).convert_from_f32_slice(values);
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct BF16(bf16);

impl PlainCodec for BF16 {
    const LIMIT: f32 = bf16::MAX.to_f32_const();
    const NUMBERS: &'static str = "bf16 values";

    #[inline(always)]
    fn decode(stored: &[Self], out: &mut [f32]) {
        for (value, stored) in out.iter_mut().zip(stored) {
            *value = f32::from_bits(u32::from(stored.0.to_bits()) << 16);
        }
    }

    fn encode(values: &[f32], out: &mut [Self]) {
        bytemuck::cast_slice_mut::<_, bf16>(out).convert_from_f32_slice(values);
    }
}
