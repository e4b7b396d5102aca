//! The formats that are only read: codebooks, ternary digits, one or two bits, and 8-bit floats.
//!
//! They lie in memory as in a file, with the codebook behind them for GPUs to read. A format is
//! described by where its fields are, so that the CPU and the GPU decode from one description.

use half::f16;

use super::{CodedFormat, STEP, float8, with_coded_codec};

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
    const fn every(span: usize, at: usize, width: usize, stride: usize) -> Self {
        Self { at, width, span, strides: (stride, 4 * stride) }
    }

    /// Four side by side, and the next four `stride` further.
    const fn fours(span: usize, at: usize, width: usize, stride: usize) -> Self {
        Self { at, width, span, strides: (width, stride) }
    }

    #[cfg(feature = "cubecl")]
    pub fn crosses_bytes(&self) -> bool {
        (0..32).any(|index| {
            (self.at + index % 4 * self.strides.0 + index / 4 * self.strides.1) % 8 + self.width > 8
        })
    }

    #[inline(always)]
    fn read(&self, block: &[u8], value: usize) -> usize {
        let index = value / self.span;
        let bit = self.at + index % 4 * self.strides.0 + index / 4 * self.strides.1;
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
pub struct CodedSpec {
    /// The values in a block, and its size.
    pub block: usize,
    pub bytes: usize,
    /// The four nibbles of the f16 scale.
    pub scale: Field,
    pub codes: Codes,
}

pub trait CodedCodec {
    const SPEC: CodedSpec;
}

macro_rules! codecs {
    ($($name:ident = $spec:expr;)*) => {$(
        #[allow(non_camel_case_types)]
        pub struct $name;

        impl CodedCodec for $name {
            const SPEC: CodedSpec = $spec;
        }
    )*};
}

const fn with_scale(bytes: usize, scale_at: usize, codes: Codes) -> CodedSpec {
    CodedSpec { block: 256, bytes, scale: Field::every(1, 8 * scale_at, 4, 4), codes }
}

const fn even(block: usize, bits: usize, step: u8) -> CodedSpec {
    let codes = Codes::Even { code: Field::every(1, 16, bits, bits), step };
    CodedSpec { block, ..with_scale(2 + block * bits / 8, 0, codes) }
}

const fn floats(table: &'static [u8]) -> CodedSpec {
    CodedSpec { block: 1, ..with_scale(1, 0, Codes::Float(table)) }
}

const fn book(bytes: usize, book: Codebook) -> CodedSpec {
    with_scale(bytes, 0, Codes::Codebook(book))
}

/// Its levels are eight times ggml's, which makes their shift a whole number.
const IQ1_S_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq1_s.bin"),
    levels: [-8, 0, 8, 0, 0, 0, 0, 0],
    index: (Field::every(8, 16, 8, 8), Some(Field::fours(8, 272, 3, 16))),
    signs: None,
    lowered: Some(Field::every(32, 287, 1, 16)),
    sub_scale: Field::every(32, 284, 3, 16),
    divisor: 8,
};

const IQ1_M_BOOK: Codebook = Codebook {
    index: (Field::every(8, 0, 8, 8), Some(Field::every(8, 256, 3, 4))),
    lowered: Some(Field::every(8, 259, 1, 4)),
    sub_scale: Field::fours(16, 384, 3, 16),
    ..IQ1_S_BOOK
};

const IQ2_XXS_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq2_xxs.bin"),
    levels: [8, 25, 43, 0, 0, 0, 0, 0],
    index: (Field::fours(8, 16, 8, 64), None),
    signs: Some(Field::fours(8, 48, 7, 64)),
    lowered: None,
    sub_scale: Field::every(32, 76, 4, 64),
    divisor: 8,
};

const IQ2_XS_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq2_xs.bin"),
    index: (Field::every(8, 16, 9, 16), None),
    signs: Some(Field::every(8, 25, 7, 16)),
    sub_scale: Field::every(16, 528, 4, 4),
    ..IQ2_XXS_BOOK
};

const IQ2_S_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq2_s.bin"),
    index: (Field::every(8, 16, 8, 8), Some(Field::every(8, 528, 2, 2))),
    signs: Some(Field::every(8, 272, 8, 8)),
    sub_scale: Field::every(16, 592, 4, 4),
    ..IQ2_XXS_BOOK
};

const IQ3_XXS_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq3_xxs.bin"),
    levels: [4, 12, 20, 28, 36, 44, 52, 62],
    index: (Field::every(4, 16, 8, 8), None),
    signs: Some(Field::fours(8, 528, 7, 32)),
    lowered: None,
    sub_scale: Field::every(32, 556, 4, 32),
    divisor: 4,
};

const IQ3_S_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq3_s.bin"),
    levels: [1, 3, 5, 7, 9, 11, 13, 15],
    index: (Field::every(4, 16, 8, 8), Some(Field::every(4, 528, 1, 1))),
    signs: Some(Field::every(8, 592, 8, 8)),
    lowered: None,
    sub_scale: Field::every(32, 848, 4, 4),
    divisor: 1,
};

pub mod codecs {
    use super::*;

    codecs! {
            IQ1_S = book(50, IQ1_S_BOOK);
            IQ1_M = CodedSpec { scale: Field::every(1, 396, 4, 16), ..book(56, IQ1_M_BOOK) };
            IQ2_XXS = book(66, IQ2_XXS_BOOK);
            IQ2_XS = book(74, IQ2_XS_BOOK);
            IQ2_S = book(82, IQ2_S_BOOK);
            IQ3_XXS = book(98, IQ3_XXS_BOOK);
            IQ3_S = book(110, IQ3_S_BOOK);
            TQ1_0 = with_scale(54, 52, Codes::Trits);
            TQ2_0 = with_scale(66, 64, Codes::TwoBits);
            Q1_0 = even(128, 1, 2);
            Q2_0 = even(64, 2, 1);
            F8_E4M3 = floats(&float8::E4M3);
            F8_E5M2 = floats(&float8::E5M2);
            F8_E4M3FNUZ = floats(&float8::E4M3FNUZ);
            F8_E5M2FNUZ = floats(&float8::E5M2FNUZ);
            F8_E8M0 = floats(&float8::E8M0);
    }
}

impl CodedSpec {
    #[inline(always)]
    fn scale(&self, block: &[u8]) -> f16 {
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
    fn decode(&self, block: &[u8], first: usize, out: &mut [f32; STEP]) {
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

impl CodedFormat {
    pub fn spec(self) -> CodedSpec {
        with_coded_codec!(self, C => C::SPEC)
    }
}

/// A matrix in a coded format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Coded {
    pub format: CodedFormat,
    pub rows: usize,
    pub cols: usize,
}

impl Coded {
    pub fn row_bytes(&self) -> usize {
        let spec = self.format.spec();
        self.cols.div_ceil(spec.block) * spec.bytes
    }

    pub fn codebook_at(&self) -> usize {
        (self.rows * self.row_bytes()).next_multiple_of(4)
    }

    /// Decodes part of a row, from a column that starts a step.
    pub fn decode(&self, bytes: &[u8], row: usize, first: usize, out: &mut [f32]) {
        let row = &bytes[row * self.row_bytes()..];
        with_coded_codec!(self.format, C => decode_steps::<C>(row, first, out));
    }
}

fn decode_steps<C: CodedCodec>(row: &[u8], first: usize, out: &mut [f32]) {
    if let Codes::Float(table) = C::SPEC.codes {
        let pairs = out.iter_mut().zip(&row[first..]);
        return pairs.for_each(|(out, &byte)| *out = float8::value(table, byte));
    }
    let mut step = [0.0; STEP];
    for (col, out) in (first..).step_by(STEP).zip(out.chunks_mut(STEP)) {
        C::SPEC.decode(
            &row[col / C::SPEC.block * C::SPEC.bytes..][..C::SPEC.bytes],
            col % C::SPEC.block / STEP * STEP,
            &mut step,
        );
        match out.first_chunk_mut() {
            Some(whole) => *whole = step,
            None => out.copy_from_slice(&step[..out.len()]),
        }
    }
}
