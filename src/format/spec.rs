//! The description of a block format, from which its encoder, decoder and kernels all follow.

use half::f16;

/// The values of a row that kernels take at a time. Blocks are whole steps.
pub const STEP: usize = 32;

pub const MAX_BLOCK: usize = 256;
pub const MAX_GROUPS: usize = 16;

/// A value is `scale * sub_scale * level(code) - minimum * sub_minimum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    /// The bits of a code.
    pub bits: usize,
    pub levels: Levels,
    /// The values that share a float scale.
    pub block: usize,
    /// The bytes of that scale: an f16, or an f32 in tiles that are made on the fly.
    pub scale_bytes: usize,
    /// The values that share a sub-scale: a step or half of one.
    pub group: usize,
    /// The lowest and highest integer sub-scale, if groups have one.
    pub sub_scales: Option<(i8, i8)>,
    /// Whether blocks have a float minimum, with a sub-minimum beside each sub-scale.
    pub minimum: bool,
}

/// The integer that each code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// `code - offset`.
    Linear { offset: u8 },
    /// `table[code]`, in ascending order.
    Table(&'static [i8; 16]),
}

impl Spec {
    #[inline(always)]
    pub const fn groups(&self) -> usize {
        self.block / self.group
    }

    #[inline(always)]
    pub const fn max_code(&self) -> u8 {
        ((1u32 << self.bits) - 1) as u8
    }

    /// The bits in the low and the high plane. Each divides a byte, so no code is widened.
    #[inline(always)]
    pub const fn planes(&self) -> (usize, usize) {
        let low = 1 << self.bits.ilog2();
        (low, self.bits - low)
    }

    #[inline(always)]
    pub const fn level(&self, code: u8) -> i32 {
        match self.levels {
            Levels::Linear { offset } => code as i32 - offset as i32,
            Levels::Table(table) => table[code as usize % 16] as i32,
        }
    }

    /// The magnitude up to which values of either sign can be encoded.
    pub fn limit(&self) -> f32 {
        let sub_scale = self.sub_scales.map_or(1, |(_, highest)| highest);
        let level = if self.minimum { 1 } else { self.level(self.max_code()) };
        f16::MAX.to_f32() * f32::from(sub_scale) * level as f32
    }
}

/// One block with its fields apart, whichever way a file or memory interleaves them.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub scale: f16,
    pub minimum: f16,
    pub sub_scales: [i8; MAX_GROUPS],
    pub sub_minimums: [i8; MAX_GROUPS],
    pub codes: [u8; MAX_BLOCK],
}

impl Block {
    pub const EMPTY: Self = Self {
        scale: f16::ZERO,
        minimum: f16::ZERO,
        sub_scales: [1; MAX_GROUPS],
        sub_minimums: [1; MAX_GROUPS],
        codes: [0; MAX_BLOCK],
    };

    pub fn is_finite(&self) -> bool {
        self.scale.is_finite() && self.minimum.is_finite()
    }

    /// The reference decoding of the first `out.len()` values.
    #[inline(always)]
    pub fn decode(&self, spec: &Spec, out: &mut [f32]) {
        let (scale, minimum) = (self.scale.to_f32(), self.minimum.to_f32());
        let groups = out.chunks_mut(spec.group).zip(self.codes.chunks(spec.group));
        for (group, (out, codes)) in groups.enumerate() {
            let scale = scale * f32::from(self.sub_scales[group]);
            let minimum = minimum * f32::from(self.sub_minimums[group]);
            for (value, &code) in out.iter_mut().zip(codes) {
                *value = scale * spec.level(code) as f32;
                if spec.minimum {
                    *value -= minimum;
                }
            }
        }
    }
}

/// A description that is known at compile time, which is all that a kernel needs.
pub trait Described: Copy + Send + Sync {
    const SPEC: Spec;
}

/// A block as files store it. Implementors are `repr(C)` and have no alignment.
pub trait BlockCodec: Described + bytemuck::Pod {
    /// Fills the fields that the format has, and leaves the others.
    fn unpack(&self, block: &mut Block);

    fn pack(block: &Block) -> Self;
}

/// Reads two codes a byte: the low nibbles come first, then the high ones.
#[inline(always)]
pub fn split_nibbles(bytes: &[u8], codes: &mut [u8]) {
    let (low, high) = codes[..2 * bytes.len()].split_at_mut(bytes.len());
    for ((byte, low), high) in bytes.iter().zip(low).zip(high) {
        (*low, *high) = (byte & 0xf, byte >> 4);
    }
}

/// The inverse of [`split_nibbles`], which takes the low four bits of each code.
#[inline(always)]
pub fn join_nibbles<const N: usize>(codes: &[u8]) -> [u8; N] {
    core::array::from_fn(|i| codes[i] & 0xf | codes[N + i] << 4)
}
