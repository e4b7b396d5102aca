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
    pub scale: Scale,
    /// The values that share a sub-scale: a step or half of one.
    pub group: usize,
    pub subs: Subs,
    /// Whether blocks have an f16 minimum, with a sub-minimum beside each sub-scale.
    pub minimum: bool,
}

/// The type of a block's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scale {
    /// Blocks have none.
    One,
    /// A byte, for `2^(byte - 128)`.
    PowerOfTwo,
    F16,
    /// Only in tiles that are made on the fly. Each group has its own, and a minimum is f32 too.
    F32,
}

impl Scale {
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::One => 0,
            Self::PowerOfTwo => 1,
            Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    #[inline(always)]
    pub fn value(self, stored: [u8; 2]) -> f32 {
        match (self, stored[0]) {
            (Self::One, _) => 1.0,
            (Self::PowerOfTwo, byte @ ..2) => f32::from_bits(0x0020_0000 << byte),
            (Self::PowerOfTwo, byte) => f32::from_bits(u32::from(byte - 1) << 23),
            (Self::F16 | Self::F32, _) => f16::from_le_bytes(stored).to_f32(),
        }
    }

    /// The inverse of [`Scale::value`], for a value that the type holds.
    #[inline(always)]
    pub fn store(self, value: f32) -> [u8; 2] {
        match self {
            Self::One => [0; 2],
            Self::PowerOfTwo => [(value.to_bits() >> 23) as u8 + 1, 0],
            Self::F16 | Self::F32 => f16::from_f32(value).to_le_bytes(),
        }
    }
}

/// The type of a group's sub-scale and sub-minimum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subs {
    None,
    /// Integers from the lowest to the highest, which take a byte each in memory.
    Bytes(i8, i8),
    /// Integers up to 15. The two share a byte, with the sub-scale low.
    Nibbles,
    /// Half of an E4M3 float, whose sign bit counts for nothing.
    HalvedE4M3,
}

impl Subs {
    /// The largest [`Subs::HalvedE4M3`].
    pub const LARGEST_FLOAT: f32 = 224.0;

    #[inline(always)]
    pub const fn exist(self) -> bool {
        !matches!(self, Self::None)
    }

    /// The lowest and the highest, if they are integers.
    #[inline(always)]
    pub const fn range(self) -> Option<(i8, i8)> {
        match self {
            Self::Bytes(low, high) => Some((low, high)),
            Self::Nibbles => Some((0, 15)),
            Self::None | Self::HalvedE4M3 => None,
        }
    }

    #[inline(always)]
    pub fn value(self, stored: i8) -> f32 {
        match (self, stored as u32 & 0x7f) {
            (Self::HalvedE4M3, small @ ..8) => small as f32 / 1024.0,
            (Self::HalvedE4M3, bits) => f32::from_bits((bits << 20) + (119 << 23)),
            _ => stored.into(),
        }
    }

    /// The inverse of [`Subs::value`], for a value that the type holds.
    #[inline(always)]
    pub fn store(self, value: f32) -> i8 {
        match self {
            Self::HalvedE4M3 if value < 8.0 / 1024.0 => (value * 1024.0) as i8,
            Self::HalvedE4M3 => ((value.to_bits() - (119 << 23)) >> 20) as i8,
            _ => value as i8,
        }
    }
}

/// The integer that each code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// `code - offset`.
    Linear {
        offset: u8,
    },
    Table(&'static Table),
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Table {
    pub levels: [i8; 16],
    /// The codes, from the lowest level to the highest.
    pub ascending: [u8; 16],
    /// [`Table::rungs`] as bits, and their number.
    rungs: ([[u32; 3]; 15], usize),
}

impl Table {
    pub const fn new(levels: [i8; 16]) -> Self {
        let (mut ascending, mut code) = ([0; 16], 0);
        while code < 16 {
            let mut at = code;
            while at > 0 && levels[ascending[at - 1] as usize] > levels[code] {
                ascending[at] = ascending[at - 1];
                at -= 1;
            }
            ascending[at] = code as u8;
            code += 1;
        }
        let (mut rungs, mut count, mut rank) = ([[0; 3]; 15], 0, 1);
        while rank < 16 {
            let code = ascending[rank];
            let (below, level) =
                (levels[ascending[rank - 1] as usize] as f32, levels[code as usize] as f32);
            if level > below {
                rungs[count] =
                    [((below + level) / 2.0).to_bits(), level.to_bits(), (code as f32).to_bits()];
                count += 1;
            }
            rank += 1;
        }
        Self { levels, ascending, rungs: (rungs, count) }
    }

    /// For each level above the lowest, in order: where it starts to be the nearest, itself, and its code.
    #[inline(always)]
    pub fn rungs(&self) -> &[[f32; 3]] {
        bytemuck::cast_slice(&self.rungs.0[..self.rungs.1])
    }
}

impl Spec {
    /// Unsigned codes with no header.
    pub const fn of_codes(bits: usize) -> Self {
        Self { scale: Scale::One, ..per_32(bits, Levels::Linear { offset: 0 }) }
    }

    /// Integer codes with numbers in f32.
    pub const fn widened(bits: usize, minimum: bool) -> Self {
        // A level has to fit a signed byte.
        let offset = if minimum && bits < 8 { 0 } else { 1 << (bits - 1) };
        Self {
            levels: Levels::Linear { offset },
            scale: Scale::F32,
            minimum,
            ..Self::of_codes(bits)
        }
    }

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
            Levels::Table(table) => table.levels[code as usize % 16] as i32,
        }
    }

    /// The lowest and the highest level.
    #[inline(always)]
    pub const fn level_range(&self) -> (i32, i32) {
        match self.levels {
            Levels::Linear { .. } => (self.level(0), self.level(self.max_code())),
            Levels::Table(table) => {
                (self.level(table.ascending[0]), self.level(table.ascending[15]))
            }
        }
    }

    /// The magnitude up to which values of either sign can be encoded, and the type that sets it.
    pub fn limit(&self) -> (f32, &'static str) {
        let level = if self.minimum { 1.0 } else { self.level_range().1 as f32 };
        let sub_scale = f32::from(self.subs.range().map_or(1, |(_, highest)| highest));
        match self.scale {
            Scale::One => (Subs::LARGEST_FLOAT * level, "ue4m3 scales"),
            Scale::PowerOfTwo => (LARGEST_POWER * level, "e8m0 scales"),
            Scale::F16 | Scale::F32 => (f16::MAX.to_f32() * sub_scale * level, "f16 scales"),
        }
    }
}

/// The largest [`Scale::PowerOfTwo`] under which every level is finite: 2^124.
pub const LARGEST_POWER: f32 = f32::from_bits(251 << 23);

/// One block with its fields apart, whichever way a file or memory interleaves them.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub scale: [u8; 2],
    pub minimum: f16,
    pub sub_scales: [i8; MAX_GROUPS],
    pub sub_minimums: [i8; MAX_GROUPS],
    pub codes: [u8; MAX_BLOCK],
}

impl Block {
    pub const EMPTY: Self = Self {
        scale: [0; 2],
        minimum: f16::ZERO,
        sub_scales: [1; MAX_GROUPS],
        sub_minimums: [1; MAX_GROUPS],
        codes: [0; MAX_BLOCK],
    };

    #[inline(always)]
    pub fn is_finite(&self, spec: &Spec) -> bool {
        match spec.scale {
            Scale::F16 => f16::from_le_bytes(self.scale).is_finite() && self.minimum.is_finite(),
            other => other.value(self.scale) <= LARGEST_POWER,
        }
    }

    /// The reference decoding of the first `out.len()` values.
    #[inline(always)]
    pub fn decode(&self, spec: &Spec, out: &mut [f32]) {
        let (scale, minimum) = (spec.scale.value(self.scale), self.minimum.to_f32());
        let groups = out.chunks_mut(spec.group).zip(self.codes.chunks(spec.group));
        for (group, (out, codes)) in groups.enumerate() {
            let scale = scale * spec.subs.value(self.sub_scales[group]);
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
    /// Whether so many models use it that every instruction set gets a kernel of its own.
    const COMMON: bool = false;
}

/// The codes alone, of a family whose scales lie elsewhere.
#[derive(Clone, Copy)]
pub struct BareCodes<const BITS: usize>;

impl<const BITS: usize> Described for BareCodes<BITS> {
    const SPEC: Spec = Spec::of_codes(BITS);
}

/// Integer codes under headers in f32, which are made on the fly.
#[derive(Clone, Copy)]
pub struct Widened<const BITS: usize, const MINIMUM: bool>;

impl<const BITS: usize, const MINIMUM: bool> Described for Widened<BITS, MINIMUM> {
    const SPEC: Spec = Spec::widened(BITS, MINIMUM);
}

/// A block as files store it. Implementors are `repr(C)` and have no alignment.
pub trait BlockCodec: Described + bytemuck::Pod {
    /// Fills the fields that the format has, and leaves the others.
    fn unpack(&self, block: &mut Block);

    fn pack(block: &Block) -> Self;
}

pub const fn per_32(bits: usize, levels: Levels) -> Spec {
    Spec { bits, levels, block: 32, scale: Scale::F16, group: 32, subs: Subs::None, minimum: false }
}
