//! A format is described by where its fields are, so that the CPU and the GPU decode from one description.

use half::f16;

use super::float8;
use crate::format::STEP;

/// A field that repeats through a block. All places count bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub at: usize,
    pub width: usize,
    /// The values that share one.
    pub span: usize,
    /// From one to the next, and from one four to the next four.
    pub strides: (usize, usize),
}

impl Field {
    pub const fn every(span: usize, at: usize, width: usize, stride: usize) -> Self {
        Self { at, width, span, strides: (stride, 4 * stride) }
    }

    /// Four side by side, and the next four `stride` further.
    pub const fn fours(span: usize, at: usize, width: usize, stride: usize) -> Self {
        Self { at, width, span, strides: (width, stride) }
    }

    /// Where the field with this index starts.
    #[inline(always)]
    pub fn place(&self, index: usize) -> usize {
        self.at + index % 4 * self.strides.0 + index / 4 * self.strides.1
    }

    pub fn crosses_bytes(&self) -> bool {
        (0..32).any(|index| self.place(index) % 8 + self.width > 8)
    }

    #[inline(always)]
    fn read(&self, block: &[u8], value: usize) -> usize {
        let bit = self.place(value / self.span);
        let pair = [block[bit / 8], block[(bit + self.width - 1) / 8]];
        usize::from(u16::from_le_bytes(pair)) >> (bit % 8) & ((1 << self.width) - 1)
    }
}

/// A value is `scale * (2 * sub_scale + 1) * unit` times a level of a codebook entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Codebook {
    /// Entries of 16 bits, which hold the rank of each value's level, the first one lowest.
    pub entries: &'static [u8],
    pub levels: [i8; 8],
    /// The low bits of an entry's index, and the others.
    pub index: (Field, Option<Field>),
    /// A bit for each of eight values. With seven, the eighth makes their number even.
    pub signs: Option<Field>,
    /// Whether the levels are lowered by one. If not, they are raised by one.
    pub lowered: Option<Field>,
    pub sub_scale: Field,
    /// The inverse of the unit.
    pub divisor: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant)] // They are constants.
pub enum Codes {
    Codebook(Codebook),
    /// Digits of base three as fractions of a byte: five in each of 32 and 16 bytes, four in each of 4.
    Trits,
    /// Two bits each, in runs of 32 bytes.
    TwoBits,
    /// A code for each value. Its level is `step` times the code, less one.
    Even {
        code: Field,
        step: u8,
    },
    /// A byte for each value, with no scale. The table holds each byte's value as a bf16.
    Float(&'static [u8]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodebookSpec {
    /// The values in a block, and its size.
    pub block: usize,
    pub bytes: usize,
    /// The four nibbles of the f16 scale.
    pub scale: Field,
    pub codes: Codes,
}

pub trait CodebookCodec: Sync {
    const SPEC: CodebookSpec;
}

impl CodebookSpec {
    #[inline(always)]
    pub fn scale(&self, block: &[u8]) -> f16 {
        if self.scale.strides.0 == 4 {
            return f16::from_le_bytes([block[self.scale.at / 8], block[self.scale.at / 8 + 1]]);
        }
        f16::from_bits(
            (0..4).map(|nibble| (self.scale.read(block, nibble) as u16) << (4 * nibble)).sum(),
        )
    }

    #[inline(always)]
    pub fn is_finite(&self, block: &[u8]) -> bool {
        match self.codes {
            Codes::Float(table) => float8::value(table, block[0]).is_finite(),
            _ => self.scale(block).is_finite(),
        }
    }

    pub fn codebook(&self) -> &'static [u8] {
        match self.codes {
            Codes::Codebook(book) => book.entries,
            Codes::Float(table) => table,
            _ => &[],
        }
    }

    /// The reference decoding of the step that starts at value `first` of a block.
    #[inline(always)]
    pub fn decode(&self, block: &[u8], first: usize, out: &mut [f32; STEP]) {
        let scale = self.scale(block).to_f32();
        for (first, out) in (first..).step_by(8).zip(out.as_chunks_mut::<8>().0) {
            match &self.codes {
                Codes::Codebook(book) => *out = book.eight(block, first, scale),
                Codes::TwoBits => {
                    let bytes = &block[first / 128 * 32 + first % 32..][..8];
                    *out = core::array::from_fn(|i| {
                        (f32::from(bytes[i] >> (first / 32 % 4 * 2) & 3) - 1.0) * scale
                    });
                }
                Codes::Even { code, step } => {
                    let level = |i| f32::from(*step) * code.read(block, first + i) as f32 - 1.0;
                    *out = core::array::from_fn(|i| level(i) * scale);
                }
                Codes::Float(_) => unreachable!("a step is many such blocks"),
                Codes::Trits => {
                    *out =
                        core::array::from_fn(|i| (f32::from(trit(block, first + i)) - 1.0) * scale)
                }
            }
        }
    }
}

#[inline(always)]
fn trit(block: &[u8], value: usize) -> u16 {
    let (byte, digit) = match value {
        ..160 => (value % 32, value / 32),
        160..240 => (32 + value % 16, (value - 160) / 16),
        _ => (48 + value % 4, (value - 240) / 4),
    };
    (u16::from(block[byte].wrapping_mul([1, 3, 9, 27, 81][digit])) * 3) >> 8
}

impl Codebook {
    #[inline(always)]
    fn eight(&self, block: &[u8], first: usize, scale: f32) -> [f32; 8] {
        let (low, high) = self.index;
        let mut levels = [0.0; 8];
        for (value, levels) in (first..).step_by(low.span).zip(levels.chunks_exact_mut(low.span)) {
            let index =
                low.read(block, value) | high.map_or(0, |high| high.read(block, value) << 8);
            let entry = usize::from(u16::from_le_bytes(self.entries.as_chunks().0[index]));
            let width = 16 / low.span;
            for (i, level) in levels.iter_mut().enumerate() {
                *level = f32::from(self.levels[entry >> (width * i) & ((1 << width) - 1) & 7]);
            }
        }
        let signs = self.signs.map_or(0, |field| {
            let signs = field.read(block, first) as u32;
            if field.width == 7 { signs | (signs.count_ones() % 2) << 7 } else { signs }
        });
        let shift = self.lowered.map_or(0.0, |field| 1.0 - 2.0 * field.read(block, first) as f32);
        let scale =
            scale * (2 * self.sub_scale.read(block, first) + 1) as f32 / f32::from(self.divisor);
        core::array::from_fn(|i| {
            f32::from_bits((scale * (levels[i] + shift)).to_bits() ^ (signs >> i) << 31)
        })
    }
}
