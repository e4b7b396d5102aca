//! Turns codebook entries into tiles of four bits: a level's rank, and above it the sign or the shift.
//!
//! ```text
//! for each entry of the blocks: read its index
//! for each index: replace it by the entry's ranks, a nibble each
//! for each step: add the signs, move the nibbles to their lines, and work out the scales
//! ```

use core::marker::PhantomData;

use bytemuck::{cast, cast_slice_mut};

use super::blocks::{Blocks, spread};
use crate::cpu::isa::Isa;
use crate::cpu::unpack::unroll;
use crate::format::block::{MAX_BLOCK, Table};
use crate::format::codebook::spec::{Codebook, CodebookCodec, CodebookSpec, Codes};
use crate::format::{Described, Levels, Line, STEP, Spec};

/// No codebook has more.
const ENTRIES: usize = 2048;

/// The indices of a block.
pub type Indices = [Line; MAX_BLOCK / 4];

const fn book_of(spec: &CodebookSpec) -> Codebook {
    match spec.codes {
        Codes::Codebook(book) => book,
        _ => panic!("the format has no codebook"),
    }
}

/// The tiles of codec `C`.
pub struct Ranks<C>(PhantomData<fn() -> C>);

impl<C> Clone for Ranks<C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C> Copy for Ranks<C> {}

impl<C: CodebookCodec> Ranks<C> {
    const BOOK: Codebook = book_of(&C::SPEC);

    const TABLE: &'static Table = &{
        let (mut levels, mut rank) = ([0; 16], 0);
        while rank < 8 {
            let level = Self::BOOK.levels[rank];
            (levels[rank], levels[rank + 8]) =
                if Self::BOOK.lowered.is_some() { (level + 1, level - 1) } else { (level, -level) };
            rank += 1;
        }
        Table::new(levels)
    };

    /// Each entry with its first four ranks in the low nibbles of a word, and any others in the high ones.
    const WORDS: &'static [u32; ENTRIES] = &{
        let (entries, span) = (Self::BOOK.entries.as_chunks::<2>().0, Self::BOOK.index.0.span);
        let (mut words, width, mut at) = ([0; ENTRIES], 16 / span, 0);
        while at < entries.len() * span {
            let (entry, value) = (u16::from_le_bytes(entries[at / span]) as u32, at % span);
            let rank = (entry >> (width * value)) & ((1 << width) - 1) & 7;
            words[at / span] |= rank << (value % 4 * 8 + value / 4 * 4);
            at += 1;
        }
        words
    };
}

impl<C: CodebookCodec> Described for Ranks<C> {
    const SPEC: Spec = Spec {
        levels: Levels::Table(Self::TABLE),
        group: Self::BOOK.sub_scale.span,
        ..Spec::widened(4, false)
    };
}

/// Not inlined, so that it stays scalar: on most processors a gather instruction is slower.
#[inline(never)]
fn look_up(words: &[u32; ENTRIES], indices: &mut [[[u8; 4]; 16]]) {
    for line in indices {
        for index in line {
            *index = words[u32::from_ne_bytes(*index) as usize % ENTRIES].to_ne_bytes();
        }
    }
}

/// Writes four lines and a header of `T` for each step of the blocks.
#[inline(always)]
pub fn unpack<I: Isa, C: CodebookCodec, T: Described>(
    isa: I,
    blocks: &Blocks<I>,
    indices: &mut Indices,
    lines: &mut [Line],
    headers: &mut [Line],
) {
    let (spec, book) = (&C::SPEC, &Ranks::<C>::BOOK);
    let (low, high) = book.index;
    let indices = &mut indices[..spec.block / low.span];
    for (four, out) in indices.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        unroll!(entry in [0, 1, 2, 3] {
            let value = (4 * four + entry) * low.span;
            let mut index = blocks.field(isa, spec, low, value);
            if let Some(high) = high {
                index = isa.xor(index, isa.shift_left(blocks.field(isa, spec, high, value), 8));
            }
            out[entry] = isa.store_int(index);
        });
    }
    look_up(Ranks::<C>::WORDS, cast_slice_mut(indices));

    let unit = isa.mul(blocks.scales, isa.splat(1.0 / f32::from(book.divisor)));
    let steps = indices.chunks_exact(STEP / low.span).zip(lines.as_chunks_mut::<4>().0);
    for (step, (ranks, out)) in steps.enumerate() {
        let mut eights = [isa.splat_int(0); 4];
        unroll!(eight in [0, 1, 2, 3] {
            let mut codes = isa.load_int(&ranks[eight * 8 / low.span]);
            if low.span == 4 {
                codes = isa.xor(codes, isa.shift_left(isa.load_int(&ranks[2 * eight + 1]), 4));
            }
            eights[eight] = isa.xor(codes, top_bits(isa, spec, book, blocks, step * STEP + 8 * eight));
        });
        let (lows, highs) = (isa.splat_int(0x0f0f_0f0f), isa.splat_int(0xf0f0_f0f0));
        unroll!(eight in [0, 1] {
            let (early, late) = (eights[eight], eights[eight + 2]);
            let first = isa.xor(isa.and(early, lows), isa.and(isa.shift_left(late, 4), highs));
            let second = isa.xor(isa.and(isa.shift_right(early, 4), lows), isa.and(late, highs));
            (out[2 * eight], out[2 * eight + 1]) = (isa.store_int(first), isa.store_int(second));
        });
        for group in 0..T::SPEC.groups() {
            let sub = blocks.field(isa, spec, book.sub_scale, step * STEP + group * T::SPEC.group);
            let odd = isa.to_float(isa.xor(isa.shift_left(sub, 1), isa.splat_int(1)));
            headers[step * T::SPEC.groups() + group] = cast(isa.store(isa.mul(unit, odd)));
        }
    }
}

/// The top bit of each nibble, for the eight values from `first` on.
#[inline(always)]
fn top_bits<I: Isa>(
    isa: I,
    spec: &CodebookSpec,
    book: &Codebook,
    blocks: &Blocks<I>,
    first: usize,
) -> I::Int {
    let bits = match (book.signs, book.lowered) {
        (Some(field), _) => {
            let mut signs = blocks.field(isa, spec, field, first);
            if field.width == 7 {
                let mut parity = signs;
                unroll!(shift in [4, 2, 1] {
                    parity = isa.xor(parity, isa.shift_left(parity, shift as u32));
                });
                signs = isa.xor(signs, isa.and(parity, isa.splat_int(0x80)));
            }
            isa.shift_left(spread(isa, signs, 7), 3)
        }
        (None, Some(field)) => {
            isa.shift_right(isa.shift_left(blocks.field(isa, spec, field, first), 31), 31)
        }
        (None, None) => isa.splat_int(0),
    };
    isa.and(bits, isa.splat_int(0x8888_8888))
}
