//! Arithmetic on *twins*: two 16-bit floats in a word, the first in its low half.

use burn_std::DType;
use cubecl::prelude::*;
use half::{bf16, f16};

use crate::cube::encode::narrow::narrow;
use crate::cube::matmul::band::{Four, Two};
use crate::cube::numbers::{INFINITY, MAGNITUDE, Minifloat, widen};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float16 {
    F16,
    BF16,
}

impl Float16 {
    pub fn of(dtype: DType) -> Option<Self> {
        [Self::F16, Self::BF16].into_iter().find(|float| float.dtype() == dtype)
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
        }
    }

    /// The nearest value's bits.
    pub fn bits(self, value: f32) -> u32 {
        u32::from(match self {
            Self::F16 => f16::from_f32(value).to_bits(),
            Self::BF16 => bf16::from_f32(value).to_bits(),
        })
    }

    /// The power of two whose lowest bit is worth one. Adding an integer below it sets only low bits.
    pub fn whole(self) -> f32 {
        match self {
            Self::F16 => 1024.0,
            Self::BF16 => 128.0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Twins {
    pub float: Float16,
    /// If not, the device cannot compute in the type, and does so in f32 and integers.
    pub native: bool,
}

#[cube]
fn rounded_bits(value: f32, #[comptime] float: Float16) -> u32 {
    let bits = u32::reinterpret(value);
    let magnitude = bits & MAGNITUDE;
    let finite = match float {
        Float16::F16 => select(
            magnitude < comptime!(65_520f32.to_bits()),
            narrow(magnitude, Minifloat::F16, false),
            0x7c00u32,
        ),
        Float16::BF16 => (magnitude + 0x7fff + ((magnitude >> 16) & 1)) >> 16,
    };
    select(magnitude > INFINITY, 0x7fffu32, finite) | bits >> 31 << 15
}

#[cube]
pub fn twin_of(values: Two<f32>, #[comptime] twins: Twins) -> u32 {
    if comptime!(!twins.native) {
        let float = comptime!(twins.float);
        rounded_bits(values.extract(0usize), float)
            | rounded_bits(values.extract(1usize), float) << 16
    } else if comptime!(twins.float == Float16::F16) {
        u32::reinterpret(Two::<f16>::cast_from(values))
    } else {
        u32::reinterpret(Two::<bf16>::cast_from(values))
    }
}

#[cube]
pub fn values_of(twin: u32, #[comptime] twins: Twins) -> Two<f32> {
    let mut values = Two::<f32>::empty();
    if comptime!(twins.float == Float16::BF16) {
        values.insert(0usize, f32::reinterpret(twin << 16));
        values.insert(1usize, f32::reinterpret(twin & 0xffff_0000));
    } else if comptime!(twins.native) {
        values = Two::<f32>::cast_from(Two::<f16>::reinterpret(twin));
    } else {
        values.insert(0usize, widen(twin, Minifloat::F16));
        values.insert(1usize, widen(twin >> 16, Minifloat::F16));
    }
    values
}

/// Each value twice.
#[cube]
pub fn doubled(values: Four<f32>, #[comptime] twins: Twins) -> Four<u32> {
    let mut words = Four::<u32>::empty();
    #[unroll]
    for lane in 0..4usize {
        words.insert(lane, twin_of(Two::new(values.extract(lane)), twins));
    }
    words
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Minus,
    Times,
}

#[cube]
fn apply_in<F: Float>(left: Two<F>, right: Two<F>, #[comptime] op: Op) -> Two<F> {
    match op {
        Op::Minus => left - right,
        Op::Times => left * right,
    }
}

#[cube]
pub fn apply(left: u32, #[comptime] op: Op, right: u32, #[comptime] twins: Twins) -> u32 {
    if comptime!(!twins.native) {
        twin_of(apply_in::<f32>(values_of(left, twins), values_of(right, twins), op), twins)
    } else if comptime!(twins.float == Float16::F16) {
        u32::reinterpret(apply_in::<f16>(Two::reinterpret(left), Two::reinterpret(right), op))
    } else {
        u32::reinterpret(apply_in::<bf16>(Two::reinterpret(left), Two::reinterpret(right), op))
    }
}
