//! A block from each of sixteen rows, turned so that a lane is a row.

use crate::cpu::isa::Isa;
use crate::format::LANES;
use crate::format::codebook::spec::{CodebookSpec, Field};

/// No block has more.
const WORDS: usize = 32;

pub struct Blocks<I: Isa> {
    /// All but a leading scale. So no field lies in two words.
    pub words: [I::Int; WORDS],
    pub scales: I::Float,
}

/// The byte of a block at which its words start.
#[inline(always)]
const fn origin(spec: &CodebookSpec) -> usize {
    if spec.scale.at == 0 { 2 } else { 0 }
}

impl<I: Isa> Blocks<I> {
    #[inline(always)]
    pub fn new(isa: I) -> Self {
        Self { words: [isa.splat_int(0); WORDS], scales: isa.splat(0.0) }
    }

    /// Reads the block with this index from each row.
    #[inline(always)]
    pub fn read(&mut self, isa: I, spec: &CodebookSpec, rows: &[&[u8]; LANES], index: usize) {
        let (mut blocks, mut scales) = (*rows, [half::f16::ZERO; LANES]);
        for (block, scale) in blocks.iter_mut().zip(&mut scales) {
            *block = &block[index * spec.bytes..][..spec.bytes];
            *scale = spec.scale(block);
        }
        let words = (spec.bytes - origin(spec)) / 4;
        for four in 0..words.div_ceil(4) {
            let (first, mut parts) = ((4 * four).min(words - 4), [&[0; 16]; LANES]);
            for (part, block) in parts.iter_mut().zip(blocks) {
                *part = &block[origin(spec) + 4 * first..].as_chunks().0[0];
            }
            self.words[first..][..4].copy_from_slice(&isa.load_columns(parts));
        }
        self.scales = isa.load_f16(bytemuck::cast_ref(&scales));
    }

    /// The field that belongs to a value of the block.
    #[inline(always)]
    pub fn field(&self, isa: I, spec: &CodebookSpec, field: Field, value: usize) -> I::Int {
        let bit = field.place(value / field.span) - 8 * origin(spec);
        debug_assert!(bit % 32 + field.width <= 32);
        let moved = isa.shift_right(self.words[bit / 32 % WORDS], bit as u32 % 32);
        isa.and(moved, isa.splat_int((1 << field.width) - 1))
    }
}

/// Copies a byte three times, each `shift` bits further up. Where copies overlap, the bits are spoilt.
#[inline(always)]
pub fn spread<I: Isa>(isa: I, byte: I::Int, shift: u32) -> I::Int {
    let two = isa.xor(byte, isa.shift_left(byte, shift));
    isa.xor(two, isa.shift_left(two, 2 * shift))
}
