//! Turns codebook entries into tiles of four bits.
//!
//! ```text
//! for each entry of the blocks: read its index
//! for each index: replace it by the entry's ranks
//! for each step: add the signs, move the nibbles to their places, and work out the scales
//! ```
//!
//! A line holds four values, and the four that lie half a step later. Until the last move, the two
//! halves of a lane serve one four each, with their nibbles in the order 0, 2, 1, 3.

use bytemuck::{cast, cast_ref, cast_slice_mut};

use super::blocks::{Blocks, swap_bits};
use super::entries::{Indices, Ranks, book_of, complete_signs, halves, read_indices, scale};
use crate::cpu::isa::{Entries, Isa, MAX_ENTRIES};
use crate::cpu::known::HasCodebookSpec;
use crate::cpu::unpack::unroll;
use crate::format::codebook::spec::CodebookCodec;
use crate::format::{Line, STEP};

impl<C: CodebookCodec> Ranks<C> {
    /// A nibble holds a rank. An entry of eight has two in each, with those of its last four above.
    pub const NIBBLES: &'static Entries = &{
        let spread = Self::spread([0, 8, 4, 12, 2, 10, 6, 14]);
        let (mut entries, mut at) = ([0; MAX_ENTRIES], 0);
        while at < Self::LEN {
            entries[at] = spread[at] as u16;
            at += 1;
        }
        entries
    };
}

/// Writes four lines and a scale for each group, for each step of the blocks.
#[inline(always)]
pub fn unpack<I: Isa>(
    isa: I,
    (spec, nibbles): (impl HasCodebookSpec, &Entries),
    blocks: &Blocks<I>,
    indices: &mut Indices,
    lines: &mut [Line],
    headers: &mut [Line],
) {
    read_indices(isa, spec, blocks, indices);
    let book = book_of(&spec);
    let (span, group_len) = (book.index.0.span, book.sub_scale.span);
    let (count, groups) = (STEP / 2 / span, STEP / group_len);
    let indices = &mut indices[..8 * count];
    isa.look_up_entries(nibbles, book.entries.len() / 2, cast_slice_mut(indices));

    let (lines, headers) = (&mut lines.as_chunks_mut::<4>().0[..8], &mut headers[..8 * groups]);
    unroll!(I, step in [0, 1, 2, 3, 4, 5, 6, 7] {
        let (entries, out) = (&indices[step * count..], &mut lines[step]);
        unroll!(eight in [0, 1] {
            let tops = top_bits(isa, spec, blocks, step * STEP + 8 * eight);
            unroll!(four in [0, 1] {
                let ranks = match span {
                    4 => isa.load_int(cast_ref(&entries[2 * eight + four])),
                    _ => {
                        let both = isa.load_int(cast_ref(&entries[eight]));
                        isa.and(isa.shift_right(both, 2 * four as u32), isa.splat_int(0x3333_3333))
                    }
                };
                // Each byte gets a nibble of the low half, and above it the same nibble of the high half.
                let line = swap_bits(isa, isa.xor(ranks, tops[four]), 0xf0f0, 12);
                out[2 * eight + four] = isa.store_int(line);
            });
        });
        for group in 0..groups {
            let scale = scale(isa, spec, blocks, step * STEP + group * group_len);
            headers[step * groups + group] = cast(isa.store(scale));
        }
    });
}

/// The top bit of each nibble, for the two lines of the eight values from `first` on.
#[inline(always)]
fn top_bits<I: Isa>(
    isa: I,
    spec: impl HasCodebookSpec,
    blocks: &Blocks<I>,
    first: usize,
) -> [I::Int; 2] {
    /// Moves bits 0 and 2 of a byte to the tops of its nibbles.
    const TO_TOPS: [u8; 16] = [0, 0x08, 0, 0, 0x80, 0x88, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

    let (spec, book) = (&*spec, book_of(&spec));
    let bits = match (book.signs, book.lowered) {
        (Some(field), _) => {
            let signs = complete_signs(isa, field, halves(isa, spec, blocks, field, first));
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
