//! GGUF's K-quants: blocks of 256 evenly spaced codes with an integer sub-scale for each group.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::spec::{Block, BlockCodec, Described, Levels, Spec, join_nibbles, split_nibbles};

/// Eight sub-scales and eight sub-minimums of six bits each.
///
/// The first four of each stand whole in a byte. The last four have their low nibbles in `rest`,
/// and their top bits in the spare bits of the first four.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SixBitPairs {
    scales: [u8; 4],
    minimums: [u8; 4],
    rest: [u8; 4],
}

impl SixBitPairs {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        for i in 0..4 {
            let (scale, minimum, rest) = (self.scales[i], self.minimums[i], self.rest[i]);
            block.sub_scales[i] = (scale & 63) as i8;
            block.sub_minimums[i] = (minimum & 63) as i8;
            block.sub_scales[4 + i] = (scale >> 6 << 4 | rest & 0xf) as i8;
            block.sub_minimums[4 + i] = (minimum >> 6 << 4 | rest >> 4) as i8;
        }
    }

    fn pack(block: &Block) -> Self {
        let scales = block.sub_scales.map(i8::cast_unsigned);
        let minimums = block.sub_minimums.map(i8::cast_unsigned);
        Self {
            scales: from_fn(|i| scales[i] | scales[4 + i] >> 4 << 6),
            minimums: from_fn(|i| minimums[i] | minimums[4 + i] >> 4 << 6),
            rest: from_fn(|i| scales[4 + i] & 0xf | minimums[4 + i] << 4),
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct Q4_K {
    scale: [u8; 2],
    minimum: [u8; 2],
    pairs: SixBitPairs,
    codes: [[u8; 32]; 4],
}
const _: () = assert!(size_of::<Q4_K>() == 144);

impl Described for Q4_K {
    const SPEC: Spec = Spec {
        bits: 4,
        levels: Levels::Linear { offset: 0 },
        block: 256,
        scale_bytes: 2,
        group: 32,
        sub_scales: Some((0, 63)),
        minimum: true,
    };
}

impl BlockCodec for Q4_K {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = f16::from_le_bytes(self.scale);
        block.minimum = f16::from_le_bytes(self.minimum);
        self.pairs.unpack(block);
        for (bytes, codes) in self.codes.iter().zip(block.codes.chunks_exact_mut(64)) {
            split_nibbles(bytes, codes);
        }
    }

    fn pack(block: &Block) -> Self {
        Self {
            scale: block.scale.to_le_bytes(),
            minimum: block.minimum.to_le_bytes(),
            pairs: SixBitPairs::pack(block),
            codes: from_fn(|quarter| join_nibbles(&block.codes[64 * quarter..])),
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct Q6_K {
    /// The low four bits, by half block.
    low: [[u8; 64]; 2],
    /// The top two bits, by half block: a byte serves four codes that stand 32 apart.
    high: [[u8; 32]; 2],
    sub_scales: [i8; 16],
    scale: [u8; 2],
}
const _: () = assert!(size_of::<Q6_K>() == 210);

impl Described for Q6_K {
    const SPEC: Spec = Spec {
        bits: 6,
        levels: Levels::Linear { offset: 32 },
        block: 256,
        scale_bytes: 2,
        group: 16,
        sub_scales: Some((-128, 127)),
        minimum: false,
    };
}

impl BlockCodec for Q6_K {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = f16::from_le_bytes(self.scale);
        block.sub_scales = self.sub_scales;
        for (half, codes) in block.codes.chunks_exact_mut(128).enumerate() {
            split_nibbles(&self.low[half], codes);
            for (pair, codes) in codes.chunks_exact_mut(32).enumerate() {
                for (code, high) in codes.iter_mut().zip(self.high[half]) {
                    *code |= (high >> (2 * pair) & 3) << 4;
                }
            }
        }
    }

    fn pack(block: &Block) -> Self {
        let top_bits = |first: usize| -> u8 {
            (0..4).map(|pair| block.codes[first + 32 * pair] >> 4 << (2 * pair)).sum()
        };
        Self {
            low: from_fn(|half| join_nibbles(&block.codes[128 * half..])),
            high: from_fn(|half| from_fn(|i| top_bits(128 * half + i))),
            sub_scales: block.sub_scales,
            scale: block.scale.to_le_bytes(),
        }
    }
}
