//! Reads tiles into vectors, for any block format and instruction set.

use core::marker::PhantomData;

use super::isa::Isa;
use crate::format::{Described, Levels, Line, STEP, Spec, Tile};

/// The groups of four codes in a step.
pub const QUADS: usize = STEP / 4;

/// Repeats a block for each listed value, which it then sees as a constant.
macro_rules! unroll {
    ($name:ident in [$($value:literal),*] $body:block) => {$({
        let $name: usize = $value;
        $body
    })*};
}
pub(super) use unroll;

#[inline(always)]
fn field<const N: usize>(header: &[u8], at: usize) -> &[u8; N] {
    header[at..].first_chunk().expect("a header holds its fields")
}

#[inline(always)]
fn plane<I: Isa>(isa: I, lines: &[Line], bits: usize, below: usize, quad: usize) -> I::Int {
    let words = isa.load_int(&lines[below + quad % bits]);
    let shift = quad / bits * bits;
    let moved = match shift >= below {
        true => isa.shift_right(words, (shift - below) as u32),
        false => isa.shift_left(words, (below - shift) as u32),
    };
    isa.and(moved, isa.splat_int((((1 << bits) - 1) << below) * 0x0101_0101))
}

/// A matrix in memory, with its format as a type.
pub struct Stored<'a, M, C> {
    pub matrix: &'a M,
    pub bytes: &'a [u8],
    format: PhantomData<C>,
}

impl<'a, M, C> Stored<'a, M, C> {
    pub fn new(matrix: &'a M, bytes: &'a [u8]) -> Self {
        Self { matrix, bytes, format: PhantomData }
    }
}

/// One step of a tile.
#[derive(Clone, Copy)]
pub struct StepOf<'a, C> {
    pub lines: &'a [Line],
    pub header: &'a [u8],
    /// The step's first group within its block.
    first_group: usize,
    codec: PhantomData<C>,
}

impl<'a, C: Described> StepOf<'a, C> {
    #[inline(always)]
    pub fn new(tile: &Tile<'a>, step: usize) -> Self {
        let (spec, steps) = (C::SPEC, C::SPEC.block / STEP);
        Self {
            lines: &tile.lines[step * spec.bits..][..spec.bits],
            header: &tile.headers[step / steps * spec.header_bytes()..][..spec.header_bytes()],
            first_group: step % steps * (STEP / spec.group),
            codec: PhantomData,
        }
    }

    /// Four codes of each row, one to a byte.
    #[inline(always)]
    pub fn codes<I: Isa>(&self, isa: I, quad: usize) -> I::Int {
        let (low, high) = const { C::SPEC.planes() };
        let codes = plane(isa, self.lines, low, 0, quad);
        if high == 0 { codes } else { isa.xor(codes, plane(isa, self.lines, high, low, quad)) }
    }

    /// Four levels of each row plus `bias`, which is 0 or 128, for a format with wide levels.
    #[inline(always)]
    pub fn wide_levels<I: Isa>(&self, isa: I, quad: usize, bias: u8) -> I::Int {
        let codes = self.codes(isa, quad);
        match C::SPEC.levels {
            Levels::Table(table) => {
                let table = u128::from_le_bytes(bytemuck::cast(*table));
                let bias = u128::from_le_bytes([bias; 16]);
                isa.look_up(&(table ^ bias).to_le_bytes(), codes)
            }
            Levels::Linear { offset } => {
                isa.xor(codes, isa.splat_int(u32::from_le_bytes([offset ^ bias; 4])))
            }
        }
    }

    /// The whole scale of the step's `group`.
    #[inline(always)]
    pub fn scale<I: Isa>(&self, isa: I, group: usize) -> I::Float {
        self.float_times_sub(isa, 0, C::SPEC.sub_scales_at(self.first_group + group))
    }

    /// The whole minimum of the step's `group`.
    #[inline(always)]
    pub fn minimum<I: Isa>(&self, isa: I, group: usize) -> I::Float {
        let sub_at = C::SPEC.sub_minimums_at(self.first_group + group);
        self.float_times_sub(isa, C::SPEC.minimums_at(), sub_at)
    }

    #[inline(always)]
    fn float_times_sub<I: Isa>(&self, isa: I, float_at: usize, sub_at: usize) -> I::Float {
        let float = match C::SPEC.scale_bytes {
            2 => isa.load_f16(field(self.header, float_at)),
            _ => isa.load(&bytemuck::cast::<Line, _>(*field(self.header, float_at))),
        };
        match C::SPEC.sub_scales {
            Some(_) => isa.mul(float, isa.to_float(isa.load_i8(field(self.header, sub_at)))),
            None => float,
        }
    }

    /// Asks for the same step of the tile that lies `codes` and `headers` bytes further on.
    #[inline(always)]
    pub fn prefetch<I: Isa>(&self, isa: I, (codes, headers): (usize, usize)) {
        for line in self.lines {
            isa.prefetch(line.as_ptr().wrapping_add(codes));
        }
        let part = self.first_group * C::SPEC.header_bytes() / C::SPEC.groups();
        isa.prefetch(self.header.as_ptr().wrapping_add(part + headers));
    }
}

/// The offset of a format whose codes are small enough to multiply as they are.
///
/// The others have wide levels: a table, or eight bits around an offset of 128.
pub const fn narrow_offset(spec: &Spec) -> Option<u8> {
    match spec.levels {
        Levels::Linear { offset } if spec.bits < 8 => Some(offset),
        Levels::Linear { offset } => {
            assert!(offset == 128);
            None
        }
        Levels::Table(_) => None,
    }
}
