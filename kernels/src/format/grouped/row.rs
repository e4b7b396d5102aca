//! One row with its fields apart, and its bytes in a file.
//!
//! There each group is its scale, its zero point or bias, and a stream of its codes.

use half::{bf16, f16};

use super::{Codes, Grouped, GroupedLayout, Offset, ScaleType, stream};
use crate::format::absmax::E4M3;
use crate::format::{LANES, Tile, TileMut};

impl ScaleType {
    /// The number that starts `bytes`.
    #[inline]
    pub fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[0]).to_f32(),
            Self::BF16 => bf16::from_le_bytes(bytes.as_chunks().0[0]).to_f32(),
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[0]),
        }
    }

    /// The inverse of [`ScaleType::read`], which rounds to the nearest.
    #[inline]
    pub fn write(self, number: f32, bytes: &mut [u8]) {
        match self {
            Self::F16 => bytes.as_chunks_mut().0[0] = f16::from_f32(number).to_le_bytes(),
            Self::BF16 => bytes.as_chunks_mut().0[0] = bf16::from_f32(number).to_le_bytes(),
            Self::F32 => bytes.as_chunks_mut().0[0] = number.to_le_bytes(),
        }
    }

    pub fn round(self, number: f32) -> f32 {
        let mut bytes = [0; 4];
        self.write(number, &mut bytes);
        self.read(&bytes)
    }
}

/// A group's values are `scale * (level - zero) + bias`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Numbers {
    pub scale: f32,
    pub zero: u8,
    pub bias: f32,
}

impl Grouped {
    #[inline]
    #[doc(hidden)]
    pub fn read_numbers(self, scale: &[u8], offset: &[u8]) -> Numbers {
        let usual = Numbers { scale: self.scale.read(scale), zero: self.usual_zero(), bias: 0.0 };
        match self.offset() {
            Offset::Middle => usual,
            Offset::ZeroPoint => Numbers { zero: offset[0], ..usual },
            Offset::Bias => Numbers { bias: self.scale.read(offset), ..usual },
        }
    }

    #[inline]
    #[doc(hidden)]
    pub fn write_numbers(self, numbers: Numbers, scale: &mut [u8], offset: &mut [u8]) {
        self.scale.write(numbers.scale, scale);
        match self.offset() {
            Offset::Middle => {}
            Offset::ZeroPoint => offset[0] = numbers.zero,
            Offset::Bias => self.scale.write(numbers.bias, offset),
        }
    }

    /// The reference decoding.
    #[inline]
    #[doc(hidden)]
    pub fn value(self, Numbers { scale, zero, bias }: Numbers, code: u8) -> f32 {
        match self.codes {
            Codes::E4M3 => scale * E4M3.levels()[usize::from(code)],
            Codes::Integers(_, Offset::Bias) => scale * f32::from(code) + bias,
            Codes::Integers(..) => scale * (f32::from(code) - f32::from(zero)),
        }
    }
}

pub struct GroupedRow {
    /// In the stored order of the inputs.
    pub codes: Vec<u8>,
    /// For each group.
    pub numbers: Vec<Numbers>,
}

impl GroupedRow {
    pub fn new(layout: &GroupedLayout) -> Self {
        Self { codes: vec![0; layout.cols], numbers: vec![Numbers::default(); layout.groups()] }
    }

    pub fn unpack(&mut self, layout: &GroupedLayout, bytes: &[u8]) {
        let (format, [scale, offset]) = (layout.format, layout.format.number_bytes());
        let groups = self.codes.chunks_mut(layout.group()).zip(&mut self.numbers);
        for ((codes, numbers), bytes) in groups.zip(bytes.chunks(layout.file_group_bytes())) {
            *numbers = format.read_numbers(bytes, &bytes[scale..]);
            stream::unpack(&bytes[scale + offset..], format.bits(), codes);
        }
    }

    pub fn pack(&self, layout: &GroupedLayout, bytes: &mut [u8]) {
        let (format, [scale, offset]) = (layout.format, layout.format.number_bytes());
        let groups = self.codes.chunks(layout.group()).zip(&self.numbers);
        for ((codes, &numbers), bytes) in groups.zip(bytes.chunks_mut(layout.file_group_bytes())) {
            let (first, rest) = bytes.split_at_mut(scale);
            format.write_numbers(numbers, first, rest);
            stream::pack(codes, format.bits(), &mut rest[offset..]);
        }
    }

    /// Whether no code of its groups would decode to NaN or an infinity.
    pub fn is_finite(&self, format: Grouped) -> bool {
        let is_fp8 = format.codes == Codes::E4M3;
        let top = if is_fp8 { 448.0 } else { (1 << format.bits()) as f32 };
        let reach = |one: &Numbers| one.scale.abs() * top.max(one.zero.into()) + one.bias.abs();
        // Folding without an early exit vectorizes.
        let has_nan = || self.codes.iter().fold(false, |nan, code| nan | (code & 0x7f == 0x7f));
        self.numbers.iter().all(|one| reach(one).is_finite()) && !(is_fp8 && has_nan())
    }
}

impl GroupedLayout {
    pub fn read_row(&self, bytes: &[u8], index: usize, row: &mut GroupedRow) {
        let (tile, lane) = (self.tile(bytes, index / LANES), index % LANES);
        if self.format.codes == Codes::E4M3 {
            let columns = tile.lines.as_flattened().as_chunks::<LANES>().0;
            row.codes.iter_mut().zip(columns).for_each(|(code, column)| *code = column[lane]);
        } else {
            tile.read_codes(self.format.bits(), lane, &mut row.codes);
        }
        self.read_numbers(&tile, lane, &mut row.numbers);
    }

    pub fn read_numbers(&self, tile: &Tile<'_>, lane: usize, numbers: &mut [Numbers]) {
        let [scale, offset] = self.format.number_bytes();
        for (numbers, header) in numbers.iter_mut().zip(tile.headers.chunks(self.header_bytes())) {
            let (scales, offsets) = header.split_at(LANES * scale);
            *numbers = self.format.read_numbers(&scales[lane * scale..], &offsets[lane * offset..]);
        }
    }

    pub fn write_row(&self, tile: &mut TileMut<'_>, lane: usize, row: &GroupedRow) {
        if self.format.codes == Codes::E4M3 {
            let columns = tile.lines.as_flattened_mut().as_chunks_mut::<LANES>().0;
            columns.iter_mut().zip(&row.codes).for_each(|(column, &code)| column[lane] = code);
        } else {
            tile.write_codes(self.format.bits(), lane, &row.codes);
        }
        let [scale, offset] = self.format.number_bytes();
        for (&numbers, header) in
            row.numbers.iter().zip(tile.headers.chunks_mut(self.header_bytes()))
        {
            let (scales, offsets) = header.split_at_mut(LANES * scale);
            let (scale, offset) = (&mut scales[lane * scale..], &mut offsets[lane * offset..]);
            self.format.write_numbers(numbers, scale, offset);
        }
    }
}
