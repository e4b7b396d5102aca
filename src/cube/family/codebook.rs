//! Reads one value of a matrix in a format that is only read.

use burn_quant_kernels::format::CodebookLayout;
use burn_quant_kernels::format::codebook::spec::{Codebook, CodebookSpec, Codes, Field};
use cubecl::prelude::*;

use crate::cube::numbers::{Minifloat, bytes_at, signed_field, unsigned_level, widen};
use crate::cube::view::{CubeFamily, Decoder, KernelView, Regions};

impl CubeFamily for CodebookLayout {
    fn view(&self) -> KernelView {
        let spec = self.format.spec();
        let (tables_at, row_blocks) = (self.codebook_at() / 4, self.cols.div_ceil(spec.block));
        let regions = Regions { tables_at, row_blocks, ..Regions::default() };
        KernelView::of_matrix(self, Decoder::Codebook(spec), regions)
    }
}

#[cube]
fn byte_at(words: &[u32], byte: usize) -> u32 {
    bytes_at(words, 0usize, byte) & 0xff
}

/// The field of `value` in the block that starts at byte `block`.
#[cube]
fn read(words: &[u32], block: usize, value: usize, #[comptime] field: Field) -> u32 {
    let index = value / comptime!(field.span);
    let bit = comptime!(field.at)
        + index % 4 * comptime!(field.strides.0)
        + index / 4 * comptime!(field.strides.1);
    let mut bits = byte_at(words, block + bit / 8);
    if comptime!(field.crosses_bytes()) {
        bits |= byte_at(words, block + (bit + comptime!(field.width - 1)) / 8) << 8;
    }
    (bits >> u32::cast_from(bit % 8)) & comptime!((1u32 << field.width) - 1)
}

fn level_word(book: Codebook, half: usize) -> u32 {
    bytemuck::cast::<_, [u32; 2]>(book.levels)[half]
}

#[cube]
fn entry_value(
    words: &[u32],
    entries: usize,
    block: usize,
    value: usize,
    scale: f32,
    #[comptime] book: Codebook,
) -> f32 {
    let mut index = read(words, block, value, comptime!(book.index.0));
    if comptime!(book.index.1.is_some()) {
        index |= read(words, block, value, comptime!(book.index.1.unwrap())) << 8;
    }
    let width = comptime!(16 / book.index.0.span);
    let entry = bytes_at(words, entries, 2 * usize::cast_from(index));
    let rank = (entry >> u32::cast_from(value % comptime!(book.index.0.span) * width))
        & comptime!((1u32 << width) - 1);
    let levels = select(
        rank < 4,
        comptime!(level_word(book, 0)).runtime(),
        comptime!(level_word(book, 1)).runtime(),
    );
    let mut level = signed_field(levels, rank % 4 * 8, 8u32);
    if comptime!(book.lowered.is_some()) {
        level +=
            select(read(words, block, value, comptime!(book.lowered.unwrap())) == 0, 1f32, -1f32);
    }
    if comptime!(book.signs.is_some()) {
        let mut signs = read(words, block, value, comptime!(book.signs.unwrap()));
        if comptime!(book.signs.unwrap().width == 7) {
            signs |= u32::count_ones(signs) << 7;
        }
        level = select((signs >> u32::cast_from(value % 8)) & 1 == 0, level, -level);
    }
    let sub_scale =
        unsigned_level(2 * read(words, block, value, comptime!(book.sub_scale)) + 1, 0u32);
    scale * sub_scale * comptime!(1.0 / f32::from(book.divisor)) * level
}

#[cube]
fn trit(words: &[u32], block: usize, value: usize) -> u32 {
    let byte =
        select(value < 160, value % 32, select(value < 240, 32 + value % 16, 48 + value % 4));
    let digit =
        select(value < 160, value / 32, select(value < 240, value / 16 % 10, value / 4 % 60));
    // The powers of three up to 27, a byte each.
    let power = select(digit == 4, 81u32, (0x1b09_0301u32 >> u32::cast_from(digit % 4 * 8)) & 0xff);
    (((byte_at(words, block + byte) * power) & 0xff) * 3) >> 8
}

fn book_of(spec: CodebookSpec) -> Option<Codebook> {
    match spec.codes {
        Codes::Codebook(book) => Some(book),
        _ => None,
    }
}

fn even_of(spec: CodebookSpec) -> Option<(Field, u32)> {
    match spec.codes {
        Codes::Even { code, step } => Some((code, step.into())),
        _ => None,
    }
}

#[cube]
pub fn codebook_value(
    words: &[u32],
    regions: &Regions,
    row: usize,
    col: usize,
    #[comptime] spec: CodebookSpec,
) -> f32 {
    let block = (row * regions.row_blocks + col / comptime!(spec.block)) * comptime!(spec.bytes);
    if comptime!(matches!(spec.codes, Codes::Float(_))) {
        let entry = 2 * usize::cast_from(byte_at(words, block));
        f32::reinterpret(bytes_at(words, regions.tables_at, entry) << 16)
    } else {
        scaled_value(words, regions, block, col % comptime!(spec.block), spec)
    }
}

#[cube]
fn scaled_value(
    words: &[u32],
    regions: &Regions,
    block: usize,
    value: usize,
    #[comptime] spec: CodebookSpec,
) -> f32 {
    let mut bits = 0u32;
    if comptime!(spec.scale.strides.0 == 4) {
        bits = bytes_at(words, 0usize, block + comptime!(spec.scale.at / 8));
    } else {
        for nibble in 0..4usize {
            bits |= read(words, block, nibble, comptime!(spec.scale)) << u32::cast_from(4 * nibble);
        }
    }
    let scale = widen(bits, Minifloat::F16);
    if comptime!(book_of(spec).is_some()) {
        entry_value(
            words,
            regions.tables_at,
            block,
            value,
            scale,
            comptime!(book_of(spec).unwrap()),
        )
    } else if comptime!(even_of(spec).is_some()) {
        let code = read(words, block, value, comptime!(even_of(spec).unwrap().0));
        unsigned_level(code * comptime!(even_of(spec).unwrap().1), 1u32) * scale
    } else if comptime!(spec.codes == Codes::Trits) {
        unsigned_level(trit(words, block, value), 1u32) * scale
    } else {
        let byte = byte_at(words, block + value / 128 * 32 + value % 32);
        unsigned_level((byte >> u32::cast_from(value / 32 % 4 * 2)) & 3, 1u32) * scale
    }
}
