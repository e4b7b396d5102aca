//! GGUF's formats with one float scale for each 32 evenly spaced codes.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::spec::{Block, BlockCodec, Described, Levels, Spec, join_nibbles, split_nibbles};

pub(super) const fn per_32(bits: usize, levels: Levels) -> Spec {
    Spec { bits, levels, block: 32, scale_bytes: 2, group: 32, sub_scales: None, minimum: false }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q4_0 {
    scale: [u8; 2],
    codes: [u8; 16],
}
const _: () = assert!(size_of::<Q4_0>() == 18);

impl Described for Q4_0 {
    const SPEC: Spec = per_32(4, Levels::Linear { offset: 8 });
}

impl BlockCodec for Q4_0 {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = f16::from_le_bytes(self.scale);
        split_nibbles(&self.codes, &mut block.codes);
    }

    fn pack(block: &Block) -> Self {
        Self { scale: block.scale.to_le_bytes(), codes: join_nibbles(&block.codes) }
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
    const SPEC: Spec = per_32(8, Levels::Linear { offset: 128 });
}

impl BlockCodec for Q8_0 {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = f16::from_le_bytes(self.scale);
        for (code, level) in block.codes.iter_mut().zip(self.levels) {
            *code = level ^ 0x80;
        }
    }

    fn pack(block: &Block) -> Self {
        let levels = core::array::from_fn(|i| block.codes[i] ^ 0x80);
        Self { scale: block.scale.to_le_bytes(), levels }
    }
}
