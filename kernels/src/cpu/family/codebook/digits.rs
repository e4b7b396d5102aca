//! Turns ternary digits, and codes of one or two bits, into tiles of two bits.

use super::blocks::{Blocks, spread};
use crate::cpu::isa::Isa;
use crate::cpu::known::HasCodebookSpec;
use crate::cpu::unpack::{QUADS, unroll};
use crate::format::codebook::spec::{Codes, Field};
use crate::format::{Described, Levels, Line, STEP, Spec};

#[derive(Clone, Copy)]
pub struct Digits;

impl Described for Digits {
    const SPEC: Spec = Spec { levels: Levels::Linear { offset: 1 }, ..Spec::widened(2, false) };
}

/// Writes two lines for each step of the blocks, and one header.
#[inline(always)]
pub fn unpack<I: Isa>(
    isa: I,
    spec: impl HasCodebookSpec,
    blocks: &mut Blocks<I>,
    lines: &mut [Line],
    headers: &mut [Line],
) {
    let (lines, steps) = (lines.as_chunks_mut::<2>().0, spec.block / STEP);
    unroll!(I, step in [0, 1, 2, 3, 4, 5, 6, 7] {
        if step < steps {
            let mut two = [isa.splat_int(0); 2];
            unroll!(I, quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                let codes = next_codes(isa, spec, blocks, step * QUADS + quad);
                two[quad % 2] = isa.xor(two[quad % 2], isa.shift_left(codes, quad as u32 / 2 * 2));
            });
            lines[step] = [isa.store_int(two[0]), isa.store_int(two[1])];
        }
    });
    headers[0] = bytemuck::cast(isa.store(blocks.scales));
}

/// Four levels plus one, a byte each. The quads of a block must be taken in order.
#[inline(always)]
pub fn next_codes<I: Isa>(
    isa: I,
    spec: impl HasCodebookSpec,
    blocks: &mut Blocks<I>,
    quad: usize,
) -> I::Int {
    match spec.codes {
        Codes::TwoBits => {
            let words = blocks.words[quad / 32 * QUADS + quad % QUADS];
            let moved = isa.shift_right(words, (quad / QUADS % 4 * 2) as u32);
            isa.and(moved, isa.splat_int(0x0303_0303))
        }
        Codes::Even { code, step } => {
            let four = Field::every(4, code.at, 4 * code.width, 4 * code.width);
            let codes =
                spread(isa, blocks.field(isa, &spec, four, 4 * quad), 8 - code.width as u32);
            let mask = isa.splat_int(((1 << code.width) - 1) * 0x0101_0101);
            isa.shift_left(isa.and(codes, mask), step.ilog2())
        }
        Codes::Trits => {
            let word = match quad {
                ..40 => quad % 8,
                40..60 => 8 + quad % 4,
                _ => 12,
            };
            let [rest, trits] = isa.triple_bytes(blocks.words[word]);
            blocks.words[word] = rest;
            trits
        }
        Codes::Codebook(_) | Codes::Float(_) => unreachable!("they have no digits"),
    }
}
