//! Gives tiles to the integer kernel. Their codes stay in place, and their headers are widened to f32.

use bytemuck::{Zeroable, cast_slice};

use super::floats::load_header;
use crate::cpu::float::Vector;
use crate::cpu::int8::{IntegerKernel, Weights, kernel};
use crate::cpu::isa::{Dots, Isa};
use crate::format::grouped::{Codes, Offset};
use crate::format::{Described, GroupedLayout, LANES, Layout, STEP, Tile, Widened};

/// Needs integer codes, and one scale for each step.
pub fn integer_kernel<'a, D: Dots>(
    dots: D,
    layout: &'a GroupedLayout,
    bytes: &'a [u8],
) -> Option<Box<dyn IntegerKernel + 'a>> {
    macro_rules! as_tiles {
        ($bits:literal, $minimum:literal) => {{
            type C = Widened<$bits, $minimum>;
            let tiles = Tiles::<_, $minimum> {
                isa: dots.isa(),
                layout,
                bytes,
                lowest: C::SPEC.level(0) as f32,
            };
            kernel::<D, C>(dots, Box::new(tiles))
        }};
    }
    if layout.groups() > 1 && !layout.group().is_multiple_of(STEP) {
        return None;
    }
    // A minimum costs a tenth, but each kernel is long to compile, so only the usual widths have both.
    Some(match layout.format.codes {
        Codes::E4M3 => return None,
        Codes::Integers(4, Offset::Middle) => as_tiles!(4, false),
        Codes::Integers(8, Offset::Middle) => as_tiles!(8, false),
        Codes::Integers(2, _) => as_tiles!(2, true),
        Codes::Integers(3, _) => as_tiles!(3, true),
        Codes::Integers(4, _) => as_tiles!(4, true),
        Codes::Integers(5, _) => as_tiles!(5, true),
        Codes::Integers(6, _) => as_tiles!(6, true),
        Codes::Integers(..) => as_tiles!(8, true),
    })
}

struct Tiles<'a, I, const MINIMUM: bool> {
    isa: I,
    layout: &'a GroupedLayout,
    bytes: &'a [u8],
    /// The level of the code zero.
    lowest: f32,
}

impl<I: Isa, const MINIMUM: bool> Tiles<'_, I, MINIMUM> {
    /// The vectors in a step's header.
    const FIELDS: usize = 1 + MINIMUM as usize;

    /// As [`Tile::sharing`]. A group that is no power of two of steps takes several copies of its header.
    fn sharing(&self) -> u32 {
        let steps = self.layout.group().div_ceil(STEP);
        if self.layout.groups() > 1 { steps } else { steps.next_power_of_two() }.trailing_zeros()
    }

    /// The vectors that the headers of so many inputs take.
    fn vectors(&self, inputs: usize) -> usize {
        inputs.div_ceil(STEP << self.sharing()) * Self::FIELDS
    }

    #[inline(always)]
    fn widen(&self, headers: &[u8], out: &mut [Vector]) {
        let (isa, layout) = (self.isa, self.layout);
        let groups = out.chunks_mut(self.vectors(layout.group()));
        for (header, out) in headers.chunks_exact(layout.header_bytes()).zip(groups) {
            let [scale, zero, bias] = load_header(isa, layout.format, header);
            let level = isa.add(zero, isa.splat(self.lowest));
            let minimum = isa.mul_add(scale, level, isa.mul(bias, isa.splat(-1.0)));
            for out in out.chunks_exact_mut(Self::FIELDS) {
                out[0].0 = isa.store(scale);
                if MINIMUM {
                    out[1].0 = isa.store(minimum);
                }
            }
        }
        isa.prefetch_all(headers, 2 * headers.len());
    }
}

impl<I: Isa, const MINIMUM: bool> Weights for Tiles<'_, I, MINIMUM> {
    fn extent(&self) -> [usize; 2] {
        self.layout.matrix()
    }

    fn pair<'a>(&'a self, first: usize, scratch: &'a mut Vec<Vector>) -> [Tile<'a>; 2] {
        let (layout, len) = (self.layout, self.vectors(self.layout.cols));
        let tiles = [first, first + 1]
            .map(|index| layout.tile(self.bytes, index.min((layout.rows - 1) / LANES)));
        scratch.resize(2 * len, Vector::zeroed());
        self.isa.run(
            #[inline(always)]
            || {
                for (tile, out) in tiles.iter().zip(scratch.chunks_mut(len)) {
                    self.widen(tile.headers, out);
                }
            },
        );
        let scratch = &*scratch;
        [0, 1].map(|which| Tile {
            headers: cast_slice(&scratch[which * len..][..len]),
            sharing: self.sharing(),
            ..tiles[which]
        })
    }

    fn ahead(&self) -> (usize, usize) {
        (2 * self.layout.tile_bytes().0, 0)
    }

    fn order(&self) -> Option<&[u32]> {
        Layout::from(*self.layout).order(self.bytes)
    }
}
