//! Floats that the kernel reads where they lie, since decoding them would only be a copy.

use bytemuck::{Pod, Zeroable};

use crate::cpu::isa::Isa;
use crate::format::{LANES, Lanes, lanes};

/// All of a source's lines, each of whole vectors.
#[derive(Clone, Copy)]
pub enum InPlace<'a> {
    F32(&'a [Lanes]),
    F16(&'a [F16s]),
    BF16(&'a [BF16s]),
}

/// A vector as memory has it.
pub trait Stored: Pod {
    fn load<I: Isa>(&self, isa: I) -> I::Float;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F16s([u8; 2 * LANES]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct BF16s([[u8; 2]; LANES]);

impl Stored for Lanes {
    #[inline(always)]
    fn load<I: Isa>(&self, isa: I) -> I::Float {
        isa.load(self)
    }
}

impl Stored for F16s {
    #[inline(always)]
    fn load<I: Isa>(&self, isa: I) -> I::Float {
        isa.load_f16(&self.0)
    }
}

impl Stored for BF16s {
    #[inline(always)]
    fn load<I: Isa>(&self, isa: I) -> I::Float {
        isa.load(&lanes!(i => f32::from_bits(u32::from(u16::from_le_bytes(self.0[i])) << 16)))
    }
}
