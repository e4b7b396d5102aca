//! GGUF's formats whose 4-bit codes index a table of unevenly spaced levels.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::bits::{join_nibbles, split_nibbles};
use super::classic::Q4_0;
use super::per_32;
use super::spec::{Block, BlockCodec, Described, Levels, Spec, Subs, Table};

const LEVELS: Levels = Levels::Table(&Table::new([
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
]));

/// The bytes of `Q4_0`, with other levels.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
#[allow(non_camel_case_types)]
pub struct IQ4_NL(Q4_0);

impl Described for IQ4_NL {
    const SPEC: Spec = per_32(4, LEVELS);
}

impl BlockCodec for IQ4_NL {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        self.0.unpack(block);
    }

    fn pack(block: &Block) -> Self {
        Self(Q4_0::pack(block))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct IQ4_XS {
    scale: [u8; 2],
    /// The top two bits of each sub-scale plus 32.
    sub_scales_high: [u8; 2],
    sub_scales_low: [u8; 4],
    codes: [[u8; 16]; 8],
}
const _: () = assert!(size_of::<IQ4_XS>() == 136);

impl Described for IQ4_XS {
    const SPEC: Spec = Spec { block: 256, subs: Subs::Bytes(-32, 31), ..IQ4_NL::SPEC };
}

impl BlockCodec for IQ4_XS {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = self.scale;
        let high = u16::from_le_bytes(self.sub_scales_high);
        let low = u32::from_le_bytes(self.sub_scales_low);
        for (group, codes) in self.codes.iter().enumerate() {
            let (high, low) = (high >> (2 * group) & 3, low >> (4 * group) & 0xf);
            block.sub_scales[group] = ((high as i8) << 4 | low as i8) - 32;
            split_nibbles(codes, &mut block.codes[32 * group..]);
        }
    }

    fn pack(block: &Block) -> Self {
        let (mut high, mut low) = (0u16, 0u32);
        for group in 0..8 {
            let stored = (block.sub_scales[group] + 32) as u8;
            high |= u16::from(stored >> 4) << (2 * group);
            low |= u32::from(stored & 0xf) << (4 * group);
        }
        Self {
            scale: block.scale,
            sub_scales_high: high.to_le_bytes(),
            sub_scales_low: low.to_le_bytes(),
            codes: from_fn(|group| join_nibbles(&block.codes[32 * group..])),
        }
    }
}
