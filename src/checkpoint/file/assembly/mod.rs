//! Where a layer's codes and numbers lie among its tensors.

mod part;
mod refusal;

use burn_quant_kernels::format::grouped::{Codes, Offset, ScaleType};

pub use self::part::Part;
pub use self::refusal::{Outcome, Refusal, damaged};
use crate::{Format, Grouped};

/// How a tensor holds an integer for each output and each input or group.
///
/// A stream is codes laid end to end in little-endian words, the first in the lowest bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// A row for each output, which is a stream.
    Rows,
    /// As `Rows`, in bytes that count from -128.
    SignedRows,
    /// A column of words for each output, which is a stream.
    Columns,
    /// A row for each input or group, which is a stream along the outputs.
    RowsAcross,
    /// As `RowsAcross`, with each number one too small.
    RowsAcrossLessOne,
    /// As `RowsAcross`, with a word's nibbles for the outputs 0 2 4 6 1 3 5 7.
    ShuffledRowsAcross,
    /// A column of words for each group, which is a stream along the outputs.
    ColumnsAcross,
}

#[derive(Clone, Debug)]
pub struct Integers(pub Part, pub Packing);

/// A scale or bias for each group, which several rows may share.
#[derive(Clone, Debug)]
pub struct Floats {
    pub part: Part,
    /// The rows of one matrix that share a number.
    pub rows: usize,
    /// Whether the tensor has a row for each group, and not for each output.
    pub is_turned: bool,
    pub divisor: f32,
}

impl Floats {
    /// One for each group of each row of a weight of this shape.
    pub fn by_row(part: Part, shape: &[usize], group: Option<usize>) -> Outcome<Self> {
        Self::by_block(part, shape, 1, group)
    }

    pub fn by_block(
        part: Part,
        shape: &[usize],
        rows: usize,
        group: Option<usize>,
    ) -> Outcome<Self> {
        let (mut grid, last) = (shape.to_vec(), shape.len() - 1);
        (grid[last - 1], grid[last]) = (shape[last - 1].div_ceil(rows), groups(shape[last], group));
        // Tools differ in the axes of length one that they keep.
        let long = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&len| len != 1));
        let part = if long(&part.entry.shape) == long(&grid) { part } else { part.shaped(&grid)? };
        Ok(Self { part, rows, is_turned: false, divisor: 1.0 })
    }

    /// As [`Floats::by_row`], in a tensor that has a row for each group.
    pub fn by_group(part: Part, outputs: usize, groups: usize) -> Outcome<Self> {
        Ok(Self { part: part.shaped(&[groups, outputs])?, rows: 1, is_turned: true, divisor: 1.0 })
    }

    /// One in all, one for each matrix, or one for each row, as the tensor's size says.
    pub fn by_matrix_or_row(part: Part, shape: &[usize]) -> Outcome<Self> {
        let (leading, matrix) = shape.split_at(shape.len() - 2);
        if part.entry.values() == 1 {
            return Self::by_block(part, matrix, matrix[0], None);
        }
        let is_by_matrix = part.entry.values() == leading.iter().product::<usize>();
        Self::by_block(part, shape, if is_by_matrix { matrix[0] } else { 1 }, None)
    }

    /// The type of its numbers, unless they are bytes that hold an exponent.
    pub fn stored_type(&self) -> Option<ScaleType> {
        self.part.entry.stored.dtype().and_then(ScaleType::of)
    }

    /// One that holds them all exactly.
    fn exact_type(&self) -> ScaleType {
        match self.stored_type() {
            _ if self.divisor != 1.0 => ScaleType::F32,
            stored => stored.unwrap_or(ScaleType::BF16),
        }
    }
}

/// The groups in a row.
pub fn groups(inputs: usize, group: Option<usize>) -> usize {
    group.map_or(1, |len| inputs.div_ceil(len))
}

/// What places a group's integer codes around zero.
#[derive(Clone, Debug)]
pub enum Offsets {
    None,
    ZeroPoints(Integers),
    Biases(Floats),
}

/// A layer whose tensors have been checked against each other.
#[derive(Clone, Debug)]
pub struct Assembly {
    pub format: Format,
    /// Any experts, the outputs and the inputs.
    pub shape: Vec<usize>,
    pub codes: Integers,
    pub scales: Floats,
    pub offsets: Offsets,
    /// Where in a row each input's code goes, unless that is its own place.
    pub order: Vec<u32>,
    pub tensor_scales: Vec<f32>,
    /// Whether the float weight has the inputs before the outputs.
    pub is_listed_turned: bool,
}

impl Assembly {
    fn new(format: Format, shape: Vec<usize>, codes: Integers, scales: Floats) -> Self {
        let (offsets, order, tensor_scales) = (Offsets::None, Vec::new(), Vec::new());
        Self {
            format,
            shape,
            codes,
            scales,
            offsets,
            order,
            tensor_scales,
            is_listed_turned: false,
        }
    }

    fn grouped(codes: Codes, group: Option<usize>, scales: &Floats) -> Format {
        Grouped::new(codes, group, scales.exact_type()).into()
    }

    pub fn integers(
        shape: Vec<usize>,
        (bits, group): (usize, Option<usize>),
        codes: Integers,
        scales: Floats,
        offsets: Offsets,
    ) -> Outcome<Self> {
        let offset = match offsets {
            Offsets::None => Offset::Middle,
            Offsets::ZeroPoints(_) => Offset::ZeroPoint,
            Offsets::Biases(_) => Offset::Bias,
        };
        let format =
            Self::grouped(Codes::Integers(checked_bits(bits)? as u8, offset), group, &scales);
        Ok(Self { offsets, ..Self::new(format, shape, codes, scales) })
    }

    pub fn fp8(shape: Vec<usize>, group: Option<usize>, codes: Part, scales: Floats) -> Self {
        let format = Self::grouped(Codes::E4M3, group, &scales);
        Self::new(format, shape, Integers(codes, Packing::Rows), scales)
    }

    /// MXFP4 or NVFP4, from rows that are streams of E2M1 codes, and a byte for each group.
    pub fn fp4(format: Format, shape: Vec<usize>, codes: Part, scales: Part) -> Outcome<Self> {
        let group = if format == Format::MXFP4 { 32 } else { 16 };
        let scales = Floats::by_row(scales, &shape, Some(group))?;
        Ok(Self::new(format, shape, Integers(codes, Packing::Rows), scales))
    }

    pub fn with_order(self, order: Vec<u32>) -> Self {
        match self.format {
            Format::Grouped(format) if !order.is_sorted() => {
                Self { format: format.with_order().into(), order, ..self }
            }
            _ => self,
        }
    }

    /// The bits of a code.
    pub fn bits(&self) -> usize {
        if let Format::Grouped(format) = self.format { format.bits() } else { 4 }
    }
}

/// Refuses a width of integer codes that no format has.
pub fn checked_bits(bits: usize) -> Outcome<usize> {
    let unread = || Refusal::Unread(format!("codes of {bits} bits"));
    Codes::integers(bits, Offset::Middle).map(|_| bits).ok_or_else(unread)
}
