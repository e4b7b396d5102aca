//! Turns codebook entries into tiles of four bits: a level's rank, and above it the sign or the shift.
//!
//! ```text
//! for each entry of the blocks: read its index
//! for each index: replace it by the entry's ranks
//! for each step: add the signs, move the nibbles to their places, and work out the scales
//! ```
//!
//! A line holds four values, and the four that lie half a step later. Until the last move, the two
//! halves of a lane serve one four each, with their nibbles in the order 0, 2, 1, 3.

use core::marker::PhantomData;

use bytemuck::{cast, cast_slice_mut};

use super::blocks::Blocks;
use crate::cpu::isa::{Entries, Isa, MAX_ENTRIES};
use crate::cpu::unpack::unroll;
use crate::format::block::{MAX_BLOCK, Table};
use crate::format::codebook::spec::{Codebook, CodebookCodec, CodebookSpec, Codes, Field};
use crate::format::{Described, Levels, Line, STEP, Spec};

/// The indices of a block.
pub type Indices = [Line; MAX_BLOCK / 8];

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

    /// A nibble holds a rank. An entry of eight has two in each, with those of its last four above.
    const ENTRIES: &'static Entries = &{
        let (stored, span) = (Self::BOOK.entries.as_chunks::<2>().0, Self::BOOK.index.0.span);
        let (mut entries, width, mut at) = ([0; MAX_ENTRIES], 16 / span, 0);
        while at < stored.len() * span {
            let (entry, value) = (u16::from_le_bytes(stored[at / span]), at % span);
            let rank = (entry >> (width * value)) & ((1 << width) - 1) & 7;
            entries[at / span] |= rank << (4 * [0, 2, 1, 3][value % 4] + value / 4 * 2);
            at += 1;
        }
        entries
    };
}

impl<C: CodebookCodec> Described for Ranks<C> {
    const SPEC: Spec = Spec {
        levels: Levels::Table(Self::TABLE),
        group: Self::BOOK.sub_scale.span,
        ..Spec::widened(4, false)
    };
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
    let count = STEP / 2 / low.span;
    let indices = &mut indices[..count * spec.block / STEP];
    unroll!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
        unroll!(entry in [0, 1, 2, 3] {
            if entry < count {
                let value = step * STEP + entry * low.span;
                let mut index = halves(isa, spec, blocks, low, value);
                if let Some(high) = high {
                    index = isa.xor(index, isa.shift_left(halves(isa, spec, blocks, high, value), 8));
                }
                indices[step * count + entry] = isa.store_int(index);
            }
        });
    });
    isa.look_up_entries(Ranks::<C>::ENTRIES, book.entries.len() / 2, cast_slice_mut(indices));

    let unit = isa.mul(blocks.scales, isa.splat(1.0 / f32::from(book.divisor)));
    let (lines, headers) =
        (&mut lines.as_chunks_mut::<4>().0[..8], &mut headers[..8 * T::SPEC.groups()]);
    unroll!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
        let (entries, out) = (&indices[step * count..], &mut lines[step]);
        unroll!(eight in [0, 1] {
            let tops = top_bits(isa, spec, book, blocks, step * STEP + 8 * eight);
            unroll!(four in [0, 1] {
                let ranks = match low.span {
                    4 => isa.load_int(&entries[2 * eight + four]),
                    _ => {
                        let both = isa.load_int(&entries[eight]);
                        isa.and(isa.shift_right(both, 2 * four as u32), isa.splat_int(0x3333_3333))
                    }
                };
                out[2 * eight + four] = isa.store_int(interleave(isa, isa.xor(ranks, tops[four])));
            });
        });
        for group in 0..T::SPEC.groups() {
            let sub = blocks.field(isa, spec, book.sub_scale, step * STEP + group * T::SPEC.group);
            let odd = isa.to_float(isa.xor(isa.shift_left(sub, 1), isa.splat_int(1)));
            headers[step * T::SPEC.groups() + group] = cast(isa.store(isa.mul(unit, odd)));
        }
    });
}

/// The field of a value in a lane's low half, and that of the value half a step later in its high one.
#[inline(always)]
fn halves<I: Isa>(
    isa: I,
    spec: &CodebookSpec,
    blocks: &Blocks<I>,
    field: Field,
    value: usize,
) -> I::Int {
    let later = blocks.field(isa, spec, field, value + STEP / 2);
    isa.xor(blocks.field(isa, spec, field, value), isa.shift_left(later, 16))
}

/// Gives each byte a nibble of the low half, and above it the same nibble of the high half.
#[inline(always)]
fn interleave<I: Isa>(isa: I, halves: I::Int) -> I::Int {
    let changes = isa.and(isa.xor(halves, isa.shift_right(halves, 12)), isa.splat_int(0xf0f0));
    isa.xor(halves, isa.xor(changes, isa.shift_left(changes, 12)))
}

/// The top bit of each nibble, for the two lines of the eight values from `first` on.
#[inline(always)]
fn top_bits<I: Isa>(
    isa: I,
    spec: &CodebookSpec,
    book: &Codebook,
    blocks: &Blocks<I>,
    first: usize,
) -> [I::Int; 2] {
    /// Moves bits 0 and 2 of a byte to the tops of its nibbles.
    const TO_TOPS: [u8; 16] = [0, 0x08, 0, 0, 0x80, 0x88, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

    let bits = match (book.signs, book.lowered) {
        (Some(field), _) => {
            let mut signs = halves(isa, spec, blocks, field, first);
            if field.width == 7 {
                let mut parity = signs;
                unroll!(shift in [4, 2, 1] {
                    parity = isa.xor(parity, isa.shift_left(parity, shift as u32));
                });
                signs = isa.xor(signs, isa.and(parity, isa.splat_int(0x0080_0080)));
            }
            let bytes = isa.xor(signs, isa.shift_left(signs, 7));
            [bytes, isa.shift_right(bytes, 4)]
        }
        (None, Some(field)) => {
            let lowered = halves(isa, spec, blocks, field, first);
            let bytes = isa.xor(lowered, isa.shift_left(lowered, 8));
            [isa.xor(bytes, isa.shift_left(bytes, 2)); 2]
        }
        (None, None) => [isa.splat_int(0); 2],
    };
    let mask = isa.splat_int(0x0505_0505);
    [isa.look_up(&TO_TOPS, isa.and(bits[0], mask)), isa.look_up(&TO_TOPS, isa.and(bits[1], mask))]
}
