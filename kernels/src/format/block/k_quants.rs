//! GGUF's K-quants: blocks of 256 evenly spaced codes with an integer sub-scale for each group.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::bits::{gather, join_nibbles, split_nibbles, spread};
use super::spec::{Block, BlockCodec, Described, Levels, Scale, Spec, Subs};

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
    const COMMON: bool = true;
    const SPEC: Spec = Spec {
        bits: 4,
        levels: Levels::Linear { offset: 0 },
        block: 256,
        scale: Scale::F16,
        group: 32,
        subs: Subs::Bytes(0, 63),
        minimum: true,
    };
}

impl BlockCodec for Q4_K {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = self.scale;
        block.minimum = f16::from_le_bytes(self.minimum);
        self.pairs.unpack(block);
        for (bytes, codes) in self.codes.iter().zip(block.codes.chunks_exact_mut(64)) {
            split_nibbles(bytes, codes);
        }
    }

    fn pack(block: &Block) -> Self {
        Self {
            scale: block.scale,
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
    const COMMON: bool = true;
    const SPEC: Spec = Spec {
        bits: 6,
        levels: Levels::Linear { offset: 32 },
        block: 256,
        scale: Scale::F16,
        group: 16,
        subs: Subs::Bytes(-128, 127),
        minimum: false,
    };
}

impl BlockCodec for Q6_K {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        block.scale = self.scale;
        block.sub_scales = self.sub_scales;
        for (half, codes) in block.codes.chunks_exact_mut(128).enumerate() {
            split_nibbles(&self.low[half], codes);
            spread::<2>(&self.high[half], 4, codes);
        }
    }

    fn pack(block: &Block) -> Self {
        Self {
            low: from_fn(|half| join_nibbles(&block.codes[128 * half..])),
            high: from_fn(|half| gather::<2, _>(&block.codes[128 * half..], 4)),
            sub_scales: block.sub_scales,
            scale: block.scale,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct Q5_K {
    scale: [u8; 2],
    minimum: [u8; 2],
    pairs: SixBitPairs,
    high: [u8; 32],
    low: [[u8; 32]; 4],
}
const _: () = assert!(size_of::<Q5_K>() == 176);

impl Described for Q5_K {
    const SPEC: Spec = Spec { bits: 5, ..Q4_K::SPEC };
}

impl BlockCodec for Q5_K {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        let Self { scale, minimum, pairs, high, low } = *self;
        Q4_K { scale, minimum, pairs, codes: low }.unpack(block);
        spread::<1>(&high, 4, &mut block.codes);
    }

    fn pack(block: &Block) -> Self {
        let Q4_K { scale, minimum, pairs, codes } = Q4_K::pack(block);
        Self { scale, minimum, pairs, high: gather::<1, _>(&block.codes, 4), low: codes }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct Q2_K {
    /// A sub-scale below a sub-minimum in each byte.
    pairs: [u8; 16],
    codes: [[u8; 32]; 2],
    scale: [u8; 2],
    minimum: [u8; 2],
}
const _: () = assert!(size_of::<Q2_K>() == 84);

impl Described for Q2_K {
    const SPEC: Spec = Spec { bits: 2, group: 16, subs: Subs::Nibbles, ..Q4_K::SPEC };
}

impl BlockCodec for Q2_K {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        (block.scale, block.minimum) = (self.scale, f16::from_le_bytes(self.minimum));
        block.sub_scales = self.pairs.map(|pair| (pair & 0xf) as i8);
        block.sub_minimums = self.pairs.map(|pair| (pair >> 4) as i8);
        for (bytes, codes) in self.codes.iter().zip(block.codes.chunks_exact_mut(128)) {
            spread::<2>(bytes, 0, codes);
        }
    }

    fn pack(block: &Block) -> Self {
        Self {
            pairs: from_fn(|i| block.sub_scales[i] as u8 | (block.sub_minimums[i] as u8) << 4),
            codes: from_fn(|half| gather::<2, _>(&block.codes[128 * half..], 0)),
            scale: block.scale,
            minimum: block.minimum.to_le_bytes(),
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct Q3_K {
    high: [u8; 32],
    low: [[u8; 32]; 2],
    /// The low four bits and the top two of each sub-scale plus 32.
    sub_scales_low: [u8; 8],
    sub_scales_high: [u8; 4],
    scale: [u8; 2],
}
const _: () = assert!(size_of::<Q3_K>() == 110);

impl Described for Q3_K {
    const SPEC: Spec = Spec {
        bits: 3,
        levels: Levels::Linear { offset: 4 },
        subs: Subs::Bytes(-32, 31),
        ..Q6_K::SPEC
    };
}

impl BlockCodec for Q3_K {
    #[inline(always)]
    fn unpack(&self, block: &mut Block) {
        let mut stored = [0; 16];
        split_nibbles(&self.sub_scales_low, &mut stored);
        spread::<2>(&self.sub_scales_high, 4, &mut stored);
        (block.scale, block.sub_scales) = (self.scale, stored.map(|stored| stored as i8 - 32));
        for (bytes, codes) in self.low.iter().zip(block.codes.chunks_exact_mut(128)) {
            spread::<2>(bytes, 0, codes);
        }
        spread::<1>(&self.high, 2, &mut block.codes);
    }

    fn pack(block: &Block) -> Self {
        let stored = block.sub_scales.map(|sub_scale| (sub_scale + 32) as u8);
        Self {
            high: gather::<1, _>(&block.codes, 2),
            low: from_fn(|half| gather::<2, _>(&block.codes[128 * half..], 0)),
            sub_scales_low: join_nibbles(&stored),
            sub_scales_high: gather::<2, _>(&stored, 4),
            scale: block.scale,
        }
    }
}
