//! GGUF's formats with one float scale for each 32 evenly spaced codes.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::bits::{eight, join_nibbles, split_nibbles};
use super::spec::{Block, BlockCodec, Described, Levels, Spec, per_32};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q4_0 {
    scale: [u8; 2],
    codes: [u8; 16],
}
const _: () = assert!(size_of::<Q4_0>() == 18);

impl Described for Q4_0 {
    const COMMON: bool = true;
    const SPEC: Spec = per_32(4, Levels::Linear { offset: 8 });
}

impl BlockCodec for Q4_0 {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = self.scale;
        split_nibbles(&self.codes, &mut block.codes);
    }

    fn pack(block: &Block) -> Self {
        Self { scale: block.scale, codes: join_nibbles(&block.codes) }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8_0 {
    scale: [u8; 2],
    /// In two's complement.
    levels: [u8; 32],
}
const _: () = assert!(size_of::<Q8_0>() == 34);

impl Described for Q8_0 {
    const COMMON: bool = true;
    const SPEC: Spec = per_32(8, Levels::Linear { offset: 128 });
}

impl BlockCodec for Q8_0 {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = self.scale;
        for (codes, levels) in block.codes.as_chunks_mut().0.iter_mut().zip(self.levels.chunks(8)) {
            *codes = (eight(levels) ^ 0x8080_8080_8080_8080).to_le_bytes();
        }
    }

    fn pack(block: &Block) -> Self {
        let levels = core::array::from_fn(|i| block.codes[i] ^ 0x80);
        Self { scale: block.scale, levels }
    }
}

/// Thirty-two codes of five bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FiveBits {
    /// The top bit of each code, in order.
    high: [u8; 4],
    low: [u8; 16],
}

impl FiveBits {
    #[inline(always)]
    fn unpack(&self, codes: &mut [u8]) {
        split_nibbles(&self.low, codes);
        for (codes, high) in codes.as_chunks_mut().0.iter_mut().zip(self.high) {
            // Each byte keeps its own bit of a copy, and the sum carries that to the byte's top.
            let own = (u64::from(high) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
            let fifth = (own + 0x7f7f_7f7f_7f7f_7f7f) >> 3 & 0x1010_1010_1010_1010;
            *codes = (u64::from_le_bytes(*codes) | fifth).to_le_bytes();
        }
    }

    fn pack(codes: &[u8]) -> Self {
        let high: u32 = (0..32).map(|i| u32::from(codes[i] >> 4) << i).sum();
        Self { high: high.to_le_bytes(), low: join_nibbles(codes) }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q5_0 {
    scale: [u8; 2],
    codes: FiveBits,
}
const _: () = assert!(size_of::<Q5_0>() == 22);

impl Described for Q5_0 {
    const SPEC: Spec = per_32(5, Levels::Linear { offset: 16 });
}

impl BlockCodec for Q5_0 {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = self.scale;
        self.codes.unpack(&mut block.codes);
    }

    fn pack(block: &Block) -> Self {
        Self { scale: block.scale, codes: FiveBits::pack(&block.codes) }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q4_1 {
    scale: [u8; 2],
    /// The value of code zero.
    lowest: [u8; 2],
    codes: [u8; 16],
}
const _: () = assert!(size_of::<Q4_1>() == 20);

impl Described for Q4_1 {
    const SPEC: Spec = Spec { minimum: true, ..per_32(4, Levels::Linear { offset: 0 }) };
}

impl BlockCodec for Q4_1 {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        (block.scale, block.minimum) = (self.scale, -f16::from_le_bytes(self.lowest));
        split_nibbles(&self.codes, &mut block.codes);
    }

    fn pack(block: &Block) -> Self {
        Self {
            scale: block.scale,
            lowest: (-block.minimum).to_le_bytes(),
            codes: join_nibbles(&block.codes),
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q5_1 {
    scale: [u8; 2],
    /// The value of code zero.
    lowest: [u8; 2],
    codes: FiveBits,
}
const _: () = assert!(size_of::<Q5_1>() == 24);

impl Described for Q5_1 {
    const SPEC: Spec = Spec { bits: 5, ..Q4_1::SPEC };
}

impl BlockCodec for Q5_1 {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        (block.scale, block.minimum) = (self.scale, -f16::from_le_bytes(self.lowest));
        self.codes.unpack(&mut block.codes);
    }

    fn pack(block: &Block) -> Self {
        Self {
            scale: block.scale,
            lowest: (-block.minimum).to_le_bytes(),
            codes: FiveBits::pack(&block.codes),
        }
    }
}
