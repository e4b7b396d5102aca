//! Multiplies a single row, which does not pay back the making of tiles.
//!
//! Levels go from the blocks straight to the integer kernel's sums, so the result is the tiles' to the bit.

use core::array;
use core::marker::PhantomData;

use bytemuck::{Zeroable, cast_ref, cast_slice};

use super::blocks::{Blocks, Rows, spread, swap_bits};
use super::digits::next_codes;
use super::entries::{Indices, Ranks, complete_signs, read_indices, scale};
use crate::cpu::float::Vector;
use crate::cpu::int8::{Operand, Pair, SPAN, Step, Totals, add_step, add_to};
use crate::cpu::isa::{Dots, Isa, MAX_ENTRIES};
use crate::cpu::known::KnownCodebook;
use crate::cpu::unpack::{QUADS, look_up_levels, unroll};
use crate::format::codebook::spec::CodebookCodec;
use crate::format::{Described, LANES, STEP};

/// The input's last block may lack some steps.
#[inline(always)]
fn for_each_block<D: Dots, C: CodebookCodec>(
    dots: D,
    rows: &[&[u8]; LANES],
    input: &[Step],
    (out, tile): (&mut Pair, usize),
    mut add: impl FnMut(&mut Blocks<D::Isa>, &[Step], &mut Totals<D, 1, 1>),
) {
    dots.run_dots(
        #[inline(always)]
        || {
            let (isa, rows, steps) = (dots.isa(), Rows::new(*rows), C::SPEC.block / STEP);
            let mut blocks = Blocks::new(isa);
            for (span, input) in input.chunks(SPAN).enumerate() {
                let mut totals = [[isa.splat(0.0)]];
                for (index, input) in input.chunks(steps).enumerate() {
                    blocks.read(isa, &C::SPEC, &rows, span * (SPAN / steps) + index);
                    add(&mut blocks, input, &mut totals);
                }
                add_to(isa, array::from_mut(out), tile, span, totals);
            }
        },
    );
}

pub fn of_digits<D: Dots, C: CodebookCodec, T: Described>(
    dots: D,
    rows: &[&[u8]; LANES],
    input: &[Step],
    out: &mut Pair,
    tile: usize,
) {
    for_each_block::<D, C>(
        dots,
        rows,
        input,
        (out, tile),
        #[inline(always)]
        |blocks, input, totals| {
            unroll!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
                if step < C::SPEC.block / STEP {
                    let Some(input) = input.get(step) else { return };
                    let digits = StepOfDigits { blocks, step, codec: PhantomData::<C> };
                    add_step::<D, T, _, 1, 1>(dots, array::from_ref(input), [digits], totals);
                }
            });
        },
    );
}

struct StepOfDigits<'a, I: Isa, C> {
    blocks: &'a mut Blocks<I>,
    step: usize,
    codec: PhantomData<C>,
}

impl<I: Isa, C: CodebookCodec> Operand<I> for StepOfDigits<'_, I, C> {
    #[inline(always)]
    fn levels(&mut self, isa: I, quad: usize, bias: u8) -> I::Int {
        debug_assert!(bias == 1);
        next_codes(isa, KnownCodebook::<C>::SPEC, self.blocks, self.step * QUADS + quad)
    }

    #[inline(always)]
    fn scale(&self, _: I, _: usize) -> I::Float {
        self.blocks.scales
    }
}

pub fn of_entries<D: Dots, C: CodebookCodec, T: Described>(
    dots: D,
    rows: &[&[u8]; LANES],
    input: &[Step],
    out: &mut Pair,
    tile: usize,
) {
    let (isa, mut indices) = (dots.isa(), Indices::zeroed());
    let (mut tops, mut scales) = ([isa.splat_int(0); 8], [[isa.splat(0.0); 2]; 8]);
    for_each_block::<D, C>(
        dots,
        rows,
        input,
        (out, tile),
        #[inline(always)]
        |blocks, input, totals| {
            // Unrolled, the fields lie at constant places. The products are too long for that.
            read_indices(isa, KnownCodebook::<C>::SPEC, blocks, &mut indices);
            unroll!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
                tops[step] = top_bits::<_, C>(isa, blocks, step);
                unroll!(group in [0, 1] {
                    if group < T::SPEC.groups() {
                        scales[step][group] = scale(isa, KnownCodebook::<C>::SPEC, blocks, step * STEP + group * T::SPEC.group);
                    }
                });
            });
            let indices = indices.chunks_exact(Ranks::<C>::COUNT);
            for (((input, indices), tops), scales) in
                input.iter().zip(indices).zip(&tops).zip(&scales)
            {
                let entries =
                    StepOfEntries { indices, tops, scales, later: *tops, codec: PhantomData::<C> };
                add_step::<D, T, _, 1, 1>(dots, array::from_ref(input), [entries], totals);
            }
        },
    );
}

struct StepOfEntries<'a, I: Isa, C> {
    indices: &'a [Vector],
    tops: &'a I::Int,
    scales: &'a [I::Float; 2],
    /// The second quad of the last entries of eight.
    later: I::Int,
    codec: PhantomData<C>,
}

impl<C: CodebookCodec> Ranks<C> {
    /// A byte holds a rank.
    const BYTES: &'static [u64; MAX_ENTRIES] = &{
        let (mut entries, mut at) = (Self::spread([0, 8, 16, 24, 32, 40, 48, 56]), 0);
        // Two entries of four share a word.
        while Self::SPAN == 4 && at < Self::LEN / 2 {
            entries[at] = entries[2 * at] | entries[2 * at + 1] << 32;
            at += 1;
        }
        entries
    };
}

impl<I: Isa, C: CodebookCodec> Operand<I> for StepOfEntries<'_, I, C> {
    #[inline(always)]
    fn levels(&mut self, isa: I, quad: usize, bias: u8) -> I::Int {
        let (value, span, count) = (4 * quad, Ranks::<C>::SPAN, Ranks::<C>::COUNT);
        let (indices, half) = (cast_ref(&self.indices[value / span % count]), value / span / count);
        let bytes = &Ranks::<C>::BYTES[..Ranks::<C>::LEN * span / 8];
        let ranks = match span {
            4 => isa.gather(cast_slice(bytes), indices, half),
            _ if quad % 2 == 1 => self.later,
            _ => {
                let [first, later] = isa.gather_pairs(bytes, indices, half);
                self.later = later;
                first
            }
        };
        let tops = match top_place::<C>(quad) {
            place @ ..3 => isa.shift_left(*self.tops, 3 - place),
            place => isa.shift_right(*self.tops, place - 3),
        };
        let codes = isa.xor(ranks, isa.and(tops, isa.splat_int(0x0808_0808)));
        look_up_levels(isa, Ranks::<C>::TABLE, codes, bias)
    }

    #[inline(always)]
    fn scale(&self, _: I, group: usize) -> I::Float {
        self.scales[group]
    }
}

/// Where in each byte of [`top_bits`] a quad has its bit.
#[inline(always)]
fn top_place<C: CodebookCodec>(quad: usize) -> u32 {
    match Ranks::<C>::BOOK.lowered {
        Some(field) => (4 * quad / field.span) as u32,
        None => (quad % 2 * 4 + quad / 2) as u32,
    }
}

/// The top bits of a step's codes. The first byte has those of each quad's first value, and so on.
#[inline(always)]
fn top_bits<I: Isa, C: CodebookCodec>(isa: I, blocks: &Blocks<I>, step: usize) -> I::Int {
    let book = &Ranks::<C>::BOOK;
    let Some(field) = book.lowered.or(book.signs) else { return isa.splat_int(0) };
    let (mut bits, width) = (isa.splat_int(0), field.width.next_power_of_two());
    unroll!(index in [0, 1, 2, 3] {
        if index * field.span < STEP {
            let some = blocks.field(isa, &C::SPEC, field, step * STEP + index * field.span);
            bits = isa.xor(bits, isa.shift_left(some, (index * width) as u32));
        }
    });
    if book.lowered.is_some() {
        return spread(isa, bits, 8);
    }
    // A sign's byte and its place in its quad change roles.
    let signs = complete_signs(isa, field, bits);
    swap_bits(isa, swap_bits(isa, signs, 0x00aa_00aa, 7), 0x0000_cccc, 14)
}
