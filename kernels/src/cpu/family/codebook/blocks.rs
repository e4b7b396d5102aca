//! A block from each of sixteen rows, turned so that a lane is a row.

use crate::cpu::isa::Isa;
use crate::cpu::unpack::unroll;
use crate::format::codebook::spec::{CodebookSpec, Field};
use crate::format::{LANES, Line};

/// No block has more.
const WORDS: usize = 32;

/// Rows that the compiler knows to have one length, so that a single check serves all.
pub struct Rows<'a>([&'a [u8]; LANES]);

impl<'a> Rows<'a> {
    #[inline(always)]
    pub fn new(mut rows: [&'a [u8]; LANES]) -> Self {
        unroll!(lane in [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            rows[lane] = &rows[lane][..rows[0].len()];
        });
        Self(rows)
    }

    /// Four words of each, from byte `first` on.
    #[inline(always)]
    fn columns<I: Isa>(&self, isa: I, first: usize) -> [I::Int; 4] {
        let mut parts = [&[0; 16]; LANES];
        unroll!(lane in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            parts[lane] = self.0[lane][first..].first_chunk().expect("a row holds its blocks");
        });
        isa.load_columns(parts)
    }
}

pub struct Blocks<I: Isa> {
    /// All but a scale at either end. So no field lies in two words.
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

    /// Reads the block with this index from each row, and prefetches as much of the next sixteen rows.
    #[inline(always)]
    pub fn read(&mut self, isa: I, spec: &CodebookSpec, rows: &Rows<'_>, index: usize) {
        let (start, words) = (index * spec.bytes, (spec.bytes - origin(spec)) / 4);
        let next = rows.0[0].as_ptr().wrapping_add(LANES * (rows.0[0].len() + start));
        for offset in (0..LANES * spec.bytes).step_by(size_of::<Line>()) {
            isa.prefetch(next.wrapping_add(offset));
        }
        for four in 0..words.div_ceil(4) {
            let first = (4 * four).min(words - 4);
            let columns = rows.columns(isa, start + origin(spec) + 4 * first);
            unroll!(word in [0, 1, 2, 3] {
                self.words[first + word] = columns[word];
            });
        }
        let mut scales = isa.splat_int(0);
        if spec.scale.at == 0 {
            scales = rows.columns(isa, start)[0];
        } else if spec.scale.at == 8 * (spec.bytes - 2) {
            scales = isa.shift_right(rows.columns(isa, start + spec.bytes - 16)[3], 16);
        } else {
            unroll!(nibble in [0, 1, 2, 3] {
                let bits = self.field(isa, spec, spec.scale, nibble);
                scales = isa.xor(scales, isa.shift_left(bits, 4 * nibble as u32));
            });
        }
        self.scales = widen(isa, scales);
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

/// The finite f16 in each lane's low half, by the method of [`e4m3_over_256`](crate::cpu::unpack::e4m3_over_256).
#[inline(always)]
fn widen<I: Isa>(isa: I, halves: I::Int) -> I::Float {
    let bits = isa.shift_left(isa.and(halves, isa.splat_int(0x7fff)), 13);
    let normal = isa.reinterpret(isa.add_int(bits, isa.splat_int(112 << 23)));
    let size = isa.min(normal, isa.mul_add(normal, isa.splat(2.0), isa.splat(-1.0 / 16384.0)));
    let sign = isa.and(isa.shift_left(halves, 16), isa.splat_int(1 << 31));
    isa.reinterpret(isa.xor(isa.bits(size), sign))
}

/// Exchanges the bits under `mask` with those that lie `distance` further up.
#[inline(always)]
pub fn swap_bits<I: Isa>(isa: I, bits: I::Int, mask: u32, distance: u32) -> I::Int {
    let changes = isa.and(isa.xor(bits, isa.shift_right(bits, distance)), isa.splat_int(mask));
    isa.xor(bits, isa.xor(changes, isa.shift_left(changes, distance)))
}

/// Copies a byte three times, each `shift` bits further up. Where copies overlap, the bits are spoilt.
#[inline(always)]
pub fn spread<I: Isa>(isa: I, byte: I::Int, shift: u32) -> I::Int {
    let two = isa.xor(byte, isa.shift_left(byte, shift));
    isa.xor(two, isa.shift_left(two, 2 * shift))
}
