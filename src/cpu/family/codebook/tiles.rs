//! Makes tiles for the integer kernel, two at a time, from rows of blocks.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::blocks::{Blocks, Rows};
use super::digits::{self, Digits};
use super::entries::{Indices, Ranks};
use super::{nibbles, one_row};
use crate::cpu::float::Vector;
use crate::cpu::int8::{Multiplier, Pair, Step, Weights, kernel};
use crate::cpu::isa::{Dots, Isa};
use crate::format::codebook::codecs;
use crate::format::codebook::spec::{CodebookCodec, CodebookSpec, Codes};
use crate::format::{CodebookFormat, CodebookLayout, Compute, Described, LANES, Line, STEP, Tile};

/// Writes the lines and headers of the tile of some rows.
type Build<I> = fn(I, &[&[u8]; LANES], &mut [Line], &mut [Line]);
/// Writes one row's outputs for some rows as those of the tile with this index.
type TimesRow<D> = fn(D, &[&[u8]; LANES], &[Step], &mut Pair, usize);

/// The 8-bit floats have none.
pub fn multiplier<'a, D: Dots>(
    dots: D,
    layout: &'a CodebookLayout,
    bytes: &'a [u8],
    compute: Compute,
) -> Option<Box<dyn Multiplier + 'a>> {
    // Each kernel is long to compile, so formats with the same levels and groups share one.
    macro_rules! kernels {
        ($($tiles:ty: $of:ident $($name:ident)+;)*) => {
            match layout.format {
                $($(CodebookFormat::$name => {
                    let build = $of::<_, codecs::$name, $tiles>;
                    let times_row: Option<TimesRow<D>> = if const { D::Isa::GATHERS } {
                        Some(one_row::$of::<_, codecs::$name, $tiles>)
                    } else {
                        None
                    };
                    let format = core::marker::PhantomData::<$tiles>;
                    Some(kernel(dots, Tiles { dots, layout, bytes, build, times_row, format }, compute))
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

struct Tiles<'a, D: Dots, T> {
    dots: D,
    layout: &'a CodebookLayout,
    bytes: &'a [u8],
    build: Build<D::Isa>,
    times_row: Option<TimesRow<D>>,
    format: core::marker::PhantomData<T>,
}

impl<D: Dots, T> Tiles<'_, D, T> {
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

impl<D: Dots, T: Described> Weights for Tiles<'_, D, T> {
    type Format = T;

    fn extent(&self) -> [usize; 2] {
        self.layout.matrix()
    }

    fn pair<'a>(&'a self, first: usize, scratch: &'a mut Vec<Vector>) -> [Tile<'a>; 2] {
        let (layout, spec) = (self.layout, &self.layout.format.spec());
        let (steps, sharing) = (layout.cols.next_multiple_of(spec.block) / STEP, sharing(spec));
        let lines = steps * T::SPEC.bits;
        let len = lines + (steps >> sharing) * T::SPEC.groups();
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

#[inline(always)]
fn for_each_block<I: Isa, C: CodebookCodec, T: Described>(
    isa: I,
    rows: &[&[u8]; LANES],
    (lines, headers): (&mut [Line], &mut [Line]),
    mut unpack: impl FnMut(&mut Blocks<I>, &mut [Line], &mut [Line]),
) {
    isa.run(
        #[inline(always)]
        || {
            let rows = Rows::new(*rows);
            let (mut blocks, steps) = (Blocks::new(isa), C::SPEC.block / STEP);
            let lines = lines.chunks_exact_mut(steps * T::SPEC.bits);
            let headers = headers.chunks_exact_mut((steps >> sharing(&C::SPEC)) * T::SPEC.groups());
            for (index, (lines, headers)) in lines.zip(headers).enumerate() {
                blocks.read(isa, &C::SPEC, &rows, index);
                unpack(&mut blocks, lines, headers);
            }
        },
    );
}

fn of_entries<I: Isa, C: CodebookCodec, T: Described>(
    isa: I,
    rows: &[&[u8]; LANES],
    lines: &mut [Line],
    headers: &mut [Line],
) {
    let mut indices = Indices::zeroed();
    for_each_block::<I, C, T>(
        isa,
        rows,
        (lines, headers),
        #[inline(always)]
        |blocks, lines, headers| {
            nibbles::unpack::<I, C, T>(isa, blocks, &mut indices, lines, headers)
        },
    );
}

fn of_digits<I: Isa, C: CodebookCodec, T: Described>(
    isa: I,
    rows: &[&[u8]; LANES],
    lines: &mut [Line],
    headers: &mut [Line],
) {
    for_each_block::<I, C, T>(
        isa,
        rows,
        (lines, headers),
        #[inline(always)]
        |blocks, lines, headers| digits::unpack(isa, &C::SPEC, blocks, lines, headers),
    );
}
