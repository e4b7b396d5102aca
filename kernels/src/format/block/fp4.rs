//! GGUF's formats whose codes are E2M1 floats. Levels are doubled to integers, and scales halved.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::bits::{join_nibbles, split_nibbles};
use super::per_32;
use super::spec::{Block, BlockCodec, Described, Levels, Scale, Spec, Subs, Table};

/// Twice the level of each E2M1 code.
pub const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
const LEVELS: Levels = Levels::Table(&Table::new(DOUBLED_E2M1));

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct MXFP4 {
    exponent: u8,
    codes: [u8; 16],
}
const _: () = assert!(size_of::<MXFP4>() == 17);

impl Described for MXFP4 {
    const SPEC: Spec = Spec { scale: Scale::PowerOfTwo, ..per_32(4, LEVELS) };
}

impl BlockCodec for MXFP4 {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = [self.exponent, 0];
        split_nibbles(&self.codes, &mut block.codes);
    }

    fn pack(block: &Block) -> Self {
        Self { exponent: block.scale[0], codes: join_nibbles(&block.codes) }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct NVFP4 {
    scales: [i8; 4],
    codes: [[u8; 8]; 4],
}
const _: () = assert!(size_of::<NVFP4>() == 36);

impl Described for NVFP4 {
    const SPEC: Spec =
        Spec { block: 64, scale: Scale::One, group: 16, subs: Subs::HalvedE4M3, ..MXFP4::SPEC };
}

impl BlockCodec for NVFP4 {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        for (group, (&scale, codes)) in self.scales.iter().zip(&self.codes).enumerate() {
            // ggml reads this NaN as zero.
            block.sub_scales[group] = if scale == 0x7f { 0 } else { scale };
            split_nibbles(codes, &mut block.codes[16 * group..]);
        }
    }

    fn pack(block: &Block) -> Self {
        Self {
            scales: from_fn(|group| block.sub_scales[group]),
            codes: from_fn(|group| join_nibbles(&block.codes[16 * group..])),
        }
    }
}
