//! Reads tiles into vectors, for any block format and instruction set.

use core::marker::PhantomData;

use super::isa::Isa;
use super::known::{HasSpec, Known};
use crate::format::block::Table;
use crate::format::{Described, Levels, Line, STEP, Scale, Spec, Subs, Tile};

/// The groups of four codes in a step.
pub const QUADS: usize = STEP / 4;

/// Repeats a block for each listed value, which it then sees as a constant. Given an instruction
/// set, it is a plain loop if that has [one copy](Isa::ONE_COPY) for all formats.
macro_rules! unroll {
    ($isa:ty, $name:ident in [$($value:literal),*] $body:block) => {
        if const { <$isa as $crate::cpu::isa::Isa>::ONE_COPY } {
            let all: &[usize] = &[$($value),*];
            for &$name in all $body
        } else {
            unroll!($name in [$($value),*] $body)
        }
    };
    ($name:ident in [$($value:literal),*] $body:block) => {{$({
        let $name: usize = $value;
        $body
    })*}};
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

/// The magnitude of the E4M3 float in each lane's low byte, over 256. No subnormal f32 is made,
/// which some processors take a hundred cycles over.
#[inline(always)]
pub fn e4m3_over_256<I: Isa>(isa: I, codes: I::Int) -> I::Float {
    let bits = isa.shift_left(isa.and(codes, isa.splat_int(0x7f)), 20);
    // Read as if normal, the subnormals lie above this line and all others below it.
    let normal = isa.reinterpret(isa.xor(bits, isa.splat_int(112 << 23)));
    isa.min(normal, isa.mul_add(normal, isa.splat(2.0), isa.splat(-1.0 / 16384.0)))
}

/// The level of each byte's code, plus `bias`.
#[inline(always)]
pub fn look_up_levels<I: Isa>(isa: I, table: &Table, codes: I::Int, bias: u8) -> I::Int {
    // Adds to all sixteen bytes at once, with no carry from one to the next.
    const ONES: u128 = u128::MAX / 0xff;
    let (levels, bias) =
        (u128::from_le_bytes(bytemuck::cast(table.levels)), ONES * u128::from(bias));
    let raised =
        ((levels & (0x7f * ONES)) + (bias & (0x7f * ONES))) ^ ((levels ^ bias) & (0x80 * ONES));
    isa.look_up(&raised.to_le_bytes(), codes)
}

/// One step of a tile.
#[derive(Clone, Copy)]
pub struct TileStep<'a, S> {
    pub lines: &'a [Line],
    pub header: &'a [u8],
    /// The step's first group within its block.
    first_group: usize,
    pub spec: S,
}

/// The same in a format that is known at compile time.
pub type StepOf<'a, C> = TileStep<'a, Known<C>>;

impl<'a, C: Described> StepOf<'a, C> {
    #[inline(always)]
    pub fn new(tile: &Tile<'a>, step: usize) -> Self {
        Self::of(Known::SPEC, tile, step)
    }
}

impl<'a, S: HasSpec> TileStep<'a, S> {
    #[inline(always)]
    pub fn of(spec: S, tile: &Tile<'a>, step: usize) -> Self {
        let steps = spec.block / STEP;
        let sharing = if matches!(spec.scale, Scale::F32) { tile.sharing } else { 0 };
        let header = (step / steps) >> sharing;
        Self {
            lines: &tile.lines[step * spec.bits..][..spec.bits],
            header: &tile.headers[header * spec.header_bytes()..][..spec.header_bytes()],
            first_group: step % steps * (STEP / spec.group),
            spec,
        }
    }

    /// Four codes of each row, one to a byte.
    #[inline(always)]
    pub fn codes<I: Isa>(&self, isa: I, quad: usize) -> I::Int {
        let (low, high) = self.spec.planes();
        let codes = plane(isa, self.lines, low, 0, quad);
        if high == 0 { codes } else { isa.xor(codes, plane(isa, self.lines, high, low, quad)) }
    }

    /// Four levels of each row, each plus `bias`, in a byte that may wrap.
    #[inline(always)]
    pub fn levels<I: Isa>(&self, isa: I, quad: usize, bias: u8) -> I::Int {
        let codes = self.codes(isa, quad);
        match self.spec.levels {
            Levels::Table(table) => look_up_levels(isa, table, codes, bias),
            Levels::Linear { offset } if offset == bias => codes,
            Levels::Linear { offset } => {
                debug_assert!(bias == 0);
                let raised =
                    isa.add_int(codes, isa.splat_int(u32::from(128 - offset) * 0x0101_0101));
                isa.xor(raised, isa.splat_int(0x8080_8080))
            }
        }
    }

    /// The whole scale of the step's `group`.
    #[inline(always)]
    pub fn scale<I: Isa>(&self, isa: I, group: usize) -> I::Float {
        let scale = match self.spec.scale {
            Scale::One => isa.splat(1.0),
            // The lowest byte gives zero for 2^-128.
            Scale::PowerOfTwo => {
                let exponent = isa.and(isa.load_i8(field(self.header, 0)), isa.splat_int(0xff));
                isa.mul(isa.reinterpret(isa.shift_left(exponent, 23)), isa.splat(0.5))
            }
            Scale::F16 => isa.load_f16(field(self.header, 0)),
            Scale::F32 => {
                isa.load(&bytemuck::cast::<Line, _>(*field(self.header, group * size_of::<Line>())))
            }
        };
        let at = self.spec.sub_scales_at(self.first_group + group);
        let sub_scale = match self.spec.subs {
            Subs::None => return scale,
            Subs::Bytes(..) => isa.to_float(isa.load_i8(field(self.header, at))),
            Subs::Nibbles => {
                isa.to_float(isa.and(isa.load_i8(field(self.header, at)), isa.splat_int(0xf)))
            }
            Subs::HalvedE4M3 => {
                isa.mul(e4m3_over_256(isa, isa.load_i8(field(self.header, at))), isa.splat(128.0))
            }
        };
        isa.mul(scale, sub_scale)
    }

    /// The whole minimum of the step's `group`.
    #[inline(always)]
    pub fn minimum<I: Isa>(&self, isa: I, group: usize) -> I::Float {
        let minimum = match (self.spec.scale, self.spec.minimums_at()) {
            (Scale::F32, at) => isa.load(&bytemuck::cast::<Line, _>(*field(self.header, at))),
            (_, at) => isa.load_f16(field(self.header, at)),
        };
        if !self.spec.subs.exist() {
            return minimum;
        }
        let mut sub =
            isa.load_i8(field(self.header, self.spec.sub_minimums_at(self.first_group + group)));
        if matches!(self.spec.subs, Subs::Nibbles) {
            sub = isa.and(isa.shift_right(sub, 4), isa.splat_int(0xf));
        }
        isa.mul(minimum, isa.to_float(sub))
    }
}

/// Asks for the tile that lies some bytes beyond another, a step at a time.
#[derive(Clone, Copy)]
pub struct Prefetcher<C> {
    /// Of the codes and of the headers: where the next request goes, and how far it moves on.
    runs: [(*const u8, usize); 2],
    format: PhantomData<C>,
}

impl<C: Described> Prefetcher<C> {
    /// With a `slowness` of `n`, it takes `n` requests to get past a step.
    #[inline(always)]
    pub fn new(tile: &Tile<'_>, (codes, headers): (usize, usize), slowness: usize) -> Self {
        let runs = [
            (
                tile.lines.as_ptr().cast::<u8>().wrapping_add(codes),
                C::SPEC.bits * size_of::<Line>() / slowness,
            ),
            (
                tile.headers.as_ptr().wrapping_add(headers),
                (C::SPEC.header_bytes() * STEP / C::SPEC.block).div_ceil(slowness),
            ),
        ];
        Self { runs, format: PhantomData }
    }

    #[inline(always)]
    pub fn skip(mut self, requests: usize) -> Self {
        for (address, stride) in &mut self.runs {
            *address = address.wrapping_add(requests * *stride);
        }
        self
    }

    #[inline(always)]
    pub fn request<I: Isa>(&mut self, isa: I) {
        let [(codes, stride), (headers, _)] = self.runs;
        isa.prefetch(codes);
        // With many bands a request moves on by less than a line.
        if stride > size_of::<Line>() {
            for line in 1..C::SPEC.bits {
                isa.prefetch(codes.wrapping_add(line * size_of::<Line>()));
            }
        }
        isa.prefetch(headers);
        *self = self.skip(1);
    }
}

/// What makes a format's levels unsigned, if they then stay small enough to multiply as they are.
///
/// The others are wide: they take all eight bits.
#[inline(always)]
pub const fn narrow_offset(spec: &Spec) -> Option<u8> {
    let (low, high) = spec.level_range();
    if high - low < 128 { Some(-low as u8) } else { None }
}
