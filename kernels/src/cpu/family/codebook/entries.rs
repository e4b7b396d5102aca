//! Reads what a codebook format's blocks say of their entries: indices, signs and scales.
//!
//! A value's code has four bits: its level's rank, and above it the sign or the shift.

use core::marker::PhantomData;

use bytemuck::cast;

use super::blocks::Blocks;
use crate::cpu::float::Vector;
use crate::cpu::isa::{Isa, MAX_ENTRIES};
use crate::cpu::known::HasCodebookSpec;
use crate::cpu::unpack::unroll;
use crate::format::block::{MAX_BLOCK, Table};
use crate::format::codebook::spec::{Codebook, CodebookCodec, CodebookSpec, Codes, Field};
use crate::format::{Described, Levels, STEP, Spec};

/// The indices of a block, as [`halves`]: [`Ranks::COUNT`] vectors for each step.
pub type Indices = [Vector; MAX_BLOCK / 8];

#[inline(always)]
pub const fn book_of(spec: &CodebookSpec) -> &Codebook {
    match &spec.codes {
        Codes::Codebook(book) => book,
        _ => panic!("the format has no codebook"),
    }
}

/// The codes of codec `C`.
pub struct Ranks<C>(PhantomData<fn() -> C>);

impl<C> Clone for Ranks<C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C> Copy for Ranks<C> {}

impl<C: CodebookCodec> Ranks<C> {
    pub const BOOK: Codebook = *book_of(&C::SPEC);
    /// The values in an entry.
    pub const SPAN: usize = Self::BOOK.index.0.span;
    /// The entries in half a step.
    pub const COUNT: usize = STEP / 2 / Self::SPAN;
    /// The entries in the codebook.
    pub const LEN: usize = Self::BOOK.entries.len() / 2;

    pub const TABLE: &'static Table = &{
        let (mut levels, mut rank) = ([0; 16], 0);
        while rank < 8 {
            let level = Self::BOOK.levels[rank];
            (levels[rank], levels[rank + 8]) =
                if Self::BOOK.lowered.is_some() { (level + 1, level - 1) } else { (level, -level) };
            rank += 1;
        }
        Table::new(levels)
    };

    /// Each entry with the rank of its value `v` moved to the bit `places[v]`. The compiler works
    /// this out, slowly, so the loop holds as little as it can.
    pub const fn spread(places: [u32; 8]) -> [u64; MAX_ENTRIES] {
        let (bytes, width) = (Self::BOOK.entries, 16 / Self::SPAN);
        let ([a, b, c, d, e, f, g, h], mask) = (places, ((1 << width) - 1) & 7);
        let (mut entries, mut at) = ([0; MAX_ENTRIES], 0);
        while at < Self::LEN {
            let all = bytes[2 * at] as u64 | (bytes[2 * at + 1] as u64) << 8;
            entries[at] = (all & mask) << a
                | (all >> width & mask) << b
                | (all >> (2 * width) & mask) << c
                | (all >> (3 * width) & mask) << d
                | (all >> (4 * width) & mask) << e
                | (all >> (5 * width) & mask) << f
                | (all >> (6 * width) & mask) << g
                | (all >> (7 * width) & mask) << h;
            at += 1;
        }
        entries
    }
}

impl<C: CodebookCodec> Described for Ranks<C> {
    const SPEC: Spec = Spec {
        levels: Levels::Table(Self::TABLE),
        group: Self::BOOK.sub_scale.span,
        ..Spec::widened(4, false)
    };
}

#[inline(always)]
pub fn read_indices<I: Isa>(
    isa: I,
    spec: impl HasCodebookSpec,
    blocks: &Blocks<I>,
    indices: &mut Indices,
) {
    let (spec, (low, high)) = (&*spec, book_of(&spec).index);
    let count = STEP / 2 / low.span;
    unroll!(I, step in [0, 1, 2, 3, 4, 5, 6, 7] {
        unroll!(entry in [0, 1, 2, 3] {
            if entry < count {
                let value = step * STEP + entry * low.span;
                let mut index = halves(isa, spec, blocks, low, value);
                if let Some(high) = high {
                    index = isa.xor(index, isa.shift_left(halves(isa, spec, blocks, high, value), 8));
                }
                indices[step * count + entry] = cast(isa.store_int(index));
            }
        });
    });
}

/// The whole scale of a value.
#[inline(always)]
pub fn scale<I: Isa>(
    isa: I,
    spec: impl HasCodebookSpec,
    blocks: &Blocks<I>,
    value: usize,
) -> I::Float {
    let book = book_of(&spec);
    let unit = isa.mul(blocks.scales, isa.splat(1.0 / f32::from(book.divisor)));
    let sub = blocks.field(isa, &spec, book.sub_scale, value);
    isa.mul(unit, isa.to_float(isa.xor(isa.shift_left(sub, 1), isa.splat_int(1))))
}

/// The field of a value in a lane's low half, and that of the value half a step later in its high one.
#[inline(always)]
pub fn halves<I: Isa>(
    isa: I,
    spec: &CodebookSpec,
    blocks: &Blocks<I>,
    field: Field,
    value: usize,
) -> I::Int {
    let later = blocks.field(isa, spec, field, value + STEP / 2);
    isa.xor(blocks.field(isa, spec, field, value), isa.shift_left(later, 16))
}

/// Gives each byte of `signs` its eighth, if the field stores only seven.
#[inline(always)]
pub fn complete_signs<I: Isa>(isa: I, field: Field, signs: I::Int) -> I::Int {
    if field.width == 8 {
        return signs;
    }
    let mut parity = signs;
    unroll!(shift in [4, 2, 1] {
        parity = isa.xor(parity, isa.shift_left(parity, shift as u32));
    });
    isa.xor(signs, isa.and(parity, isa.splat_int(0x8080_8080)))
}
