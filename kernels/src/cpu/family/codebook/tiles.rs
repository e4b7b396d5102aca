//! Makes tiles for the integer kernel, two at a time, from rows of blocks.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::blocks::{Blocks, Rows};
use super::digits::{self, Digits};
use super::entries::{Indices, Ranks, book_of};
use super::{nibbles, one_row};
use crate::cpu::float::Vector;
use crate::cpu::int8::{IntegerKernel, Pair, Step, Weights, kernel};
use crate::cpu::isa::{Dots, Entries, Isa};
use crate::cpu::known::{HasCodebookSpec, KnownCodebook, with_spec};
use crate::format::codebook::codecs;
use crate::format::codebook::spec::{CodebookCodec, CodebookSpec, Codes};
use crate::format::{CodebookFormat, CodebookLayout, Described, LANES, Line, STEP, Spec, Tile};

/// Writes the lines and headers of the tile of some rows.
type Build<I> = fn(I, &[&[u8]; LANES], &mut [Line], &mut [Line]);
/// Writes one row's outputs for some rows as those of the tile with this index.
type TimesRow<D> = fn(D, &[&[u8]; LANES], &[Step], &mut Pair, usize);

/// The 8-bit floats have none.
pub fn integer_kernel<'a, D: Dots>(
    dots: D,
    layout: &'a CodebookLayout,
    bytes: &'a [u8],
) -> Option<Box<dyn IntegerKernel + 'a>> {
    // These formats are rare and narrow, so their kernel is the shared one.
    let (own, dots) = (dots, dots.shared());
    // Each kernel is long to compile, so formats with the same levels and groups share one.
    macro_rules! kernels {
        ($($tiles:ty: $of:ident $($name:ident)+;)*) => {
            match layout.format {
                $($(CodebookFormat::$name => {
                    let build = $of::<_, codecs::$name>;
                    let times_row: Option<TimesRow<D::Shared>> = if const { <D::Shared as Dots>::Isa::GATHERS } {
                        Some(one_row::$of::<_, codecs::$name, $tiles>)
                    } else {
                        None
                    };
                    let tiles = Tiles { dots, layout, bytes, spec: <$tiles>::SPEC, build, times_row };
                    Some(kernel::<D, $tiles>(own, Box::new(tiles)))
                })+)*
                _ => None,
            }
        };
    }
    kernels! {
        Ranks<codecs::IQ1_S>: of_entries IQ1_S;
        Ranks<codecs::IQ1_M>: of_entries IQ1_M;
        Ranks<codecs::IQ2_XXS>: of_entries IQ2_XXS;
        Ranks<codecs::IQ2_S>: of_entries IQ2_XS IQ2_S;
        Ranks<codecs::IQ3_XXS>: of_entries IQ3_XXS;
        Ranks<codecs::IQ3_S>: of_entries IQ3_S;
        Digits: of_digits TQ1_0 TQ2_0 Q1_0 Q2_0;
    }
}

struct Tiles<'a, D: Dots> {
    dots: D,
    layout: &'a CodebookLayout,
    bytes: &'a [u8],
    build: Build<D::Isa>,
    times_row: Option<TimesRow<D>>,
    /// That of the tiles.
    spec: Spec,
}

impl<D: Dots> Tiles<'_, D> {
    /// The rows of the two tiles from `first` on, as far as the matrix has them.
    fn rows(&self, first: usize) -> impl Iterator<Item = [&[u8]; LANES]> {
        let (layout, row_bytes) = (self.layout, self.layout.row_bytes());
        (first * LANES..layout.rows).step_by(LANES).take(2).map(move |first| {
            core::array::from_fn(|lane| {
                let row = layout.first_row + (first + lane).min(layout.rows - 1);
                &self.bytes[row * row_bytes..][..row_bytes]
            })
        })
    }
}

impl<D: Dots> Weights for Tiles<'_, D> {
    fn extent(&self) -> [usize; 2] {
        self.layout.matrix()
    }

    fn pair<'a>(&'a self, first: usize, scratch: &'a mut Vec<Vector>) -> [Tile<'a>; 2] {
        let (layout, spec) = (self.layout, &self.layout.format.spec());
        let (steps, sharing) = (layout.cols.next_multiple_of(spec.block) / STEP, sharing(spec));
        let lines = steps * self.spec.bits;
        let len = lines + (steps >> sharing) * self.spec.groups();
        scratch.resize(2 * len, Vector::zeroed());
        for (rows, tile) in self.rows(first).zip(scratch.chunks_mut(len)) {
            let (lines, headers) = cast_slice_mut(tile).split_at_mut(lines);
            (self.build)(self.dots.isa(), &rows, lines, headers);
        }
        let scratch = &*scratch;
        [0, len].map(|at| {
            let (lines, headers) = scratch[at..][..len].split_at(lines);
            Tile { sharing, ..Tile::new(cast_slice(lines), cast_slice(headers)) }
        })
    }

    fn times_row(&self, first: usize, input: &[Step]) -> Option<Pair> {
        let (times_row, mut out) = (self.times_row?, Pair::zeroed());
        for (tile, rows) in self.rows(first).enumerate() {
            times_row(self.dots, &rows, input, &mut out, tile);
        }
        Some(out)
    }
}

/// As [`Tile::sharing`]. Only a codebook has sub-scales.
#[inline(always)]
fn sharing(spec: &CodebookSpec) -> u32 {
    if matches!(spec.codes, Codes::Codebook(_)) { 0 } else { (spec.block / STEP).ilog2() }
}

/// Calls `unpack` with each block of the rows, its lines and its headers. A step has `bits` lines,
/// and a header `groups` vectors.
#[inline(always)]
fn for_each_block<I: Isa>(
    isa: I,
    spec: impl HasCodebookSpec,
    rows: &[&[u8]; LANES],
    [(lines, bits), (headers, groups)]: [(&mut [Line], usize); 2],
    mut unpack: impl FnMut(&mut Blocks<I>, &mut [Line], &mut [Line]),
) {
    let rows = Rows::new(*rows);
    let (mut blocks, steps) = (Blocks::new(isa), spec.block / STEP);
    let lines = lines.chunks_exact_mut(steps * bits);
    let headers = headers.chunks_exact_mut((steps >> sharing(&spec)) * groups);
    for (index, (lines, headers)) in lines.zip(headers).enumerate() {
        blocks.read(isa, &spec, &rows, index);
        unpack(&mut blocks, lines, headers);
    }
}

fn of_entries<I: Isa, C: CodebookCodec>(
    isa: I,
    rows: &[&[u8]; LANES],
    lines: &mut [Line],
    headers: &mut [Line],
) {
    #[inline(never)]
    fn build<I: Isa>(
        isa: I,
        (spec, table): (impl HasCodebookSpec, &Entries),
        rows: &[&[u8]; LANES],
        (lines, headers): (&mut [Line], &mut [Line]),
    ) {
        let mut indices = Indices::zeroed();
        isa.run(
            #[inline(always)]
            || {
                let out = [(lines, 4), (headers, STEP / book_of(&spec).sub_scale.span)];
                for_each_block(
                    isa,
                    spec,
                    rows,
                    out,
                    #[inline(always)]
                    |blocks, lines, headers| {
                        nibbles::unpack(isa, (spec, table), blocks, &mut indices, lines, headers)
                    },
                );
            },
        );
    }
    with_spec!(I, KnownCodebook::<C>::SPEC, spec => {
        build(isa, (spec, Ranks::<C>::NIBBLES), rows, (lines, headers))
    });
}

fn of_digits<I: Isa, C: CodebookCodec>(
    isa: I,
    rows: &[&[u8]; LANES],
    lines: &mut [Line],
    headers: &mut [Line],
) {
    #[inline(never)]
    fn build<I: Isa>(
        isa: I,
        spec: impl HasCodebookSpec,
        rows: &[&[u8]; LANES],
        (lines, headers): (&mut [Line], &mut [Line]),
    ) {
        isa.run(
            #[inline(always)]
            || {
                let out = [(lines, Digits::SPEC.bits), (headers, 1)];
                for_each_block(
                    isa,
                    spec,
                    rows,
                    out,
                    #[inline(always)]
                    |blocks, lines, headers| digits::unpack(isa, spec, blocks, lines, headers),
                );
            },
        );
    }
    with_spec!(I, KnownCodebook::<C>::SPEC, spec => build(isa, spec, rows, (lines, headers)));
}
