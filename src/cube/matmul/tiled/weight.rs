//! Loads a step of four neighbouring outputs, from any family that has a [`Tiling`].

use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::grouped::{Offset, ScaleType};
use burn_quant_kernels::format::{Grouped, LANES, Levels, STEP, Scale, Spec};
use cubecl::prelude::*;

use super::abilities::Abilities;
use super::tiling::Tiling;
use crate::cube::family::absmax::number;
use crate::cube::family::grouped::{header_at, scale_dtype};
use crate::cube::family::scheme::{scheme_codes, scheme_scale};
use crate::cube::launch::buffer;
use crate::cube::matmul::any_layout::{Matrix, matrix_arg};
use crate::cube::matmul::band::Four;
use crate::cube::matmul::quarter::{block_floats, block_header, halves, sub_floats};
use crate::cube::numbers::{float_at, unsigned_level};
use crate::cube::view::{Decoder, KernelView};

/// An index to which small constants are added. As those cannot then wrap, a compiler moves them into the loads.
#[cube]
pub fn base(index: usize) -> usize {
    min(index, 0x7fff_ffff)
}

/// The three buffers are one. Kernels take it by reference, or a failed launch would mark them as spoilt.
#[derive(CubeType, CubeLaunch)]
pub struct Weight<S: Float> {
    pub lines: Box<[Four<u32>]>,
    pub words: Box<[u32]>,
    pub halves: Box<[Four<S>]>,
    pub matrix: Matrix,
    #[cube(comptime)]
    pub tiling: Tiling,
    #[cube(comptime)]
    pub abilities: Abilities,
}

/// The view's axes are the outputs and the inputs.
pub fn weight_arg<S: Float>(
    words: &CubeTensor,
    view: &KernelView,
    tiling: Tiling,
    abilities: Abilities,
) -> WeightLaunch<S> {
    let [lines, words, halves] = [words; 3].map(buffer);
    WeightLaunch::new(lines, words, halves, matrix_arg(view), tiling, abilities)
}

#[cube]
impl<S: Float> Weight<S> {
    /// `output` if its tile exists, and otherwise one whose tile does.
    pub fn within(&self, output: usize) -> usize {
        min(output, self.matrix.outputs.len.div_ceil(LANES) * LANES - 4)
    }

    fn tile(&self, output: usize) -> usize {
        (self.matrix.regions.first_major + output) / LANES
    }

    /// One of the [`Tiling::vectors`] that hold quads `quad` and `quad + 4` of step `first + later`.
    ///
    /// In each byte of a plane below eight bits, the first has the lowest bits and the second those from bit four.
    pub fn codes(
        &self,
        output: usize,
        first: usize,
        #[comptime] later: usize,
        quad: usize,
        #[comptime] vector: usize,
    ) -> Four<u32> {
        let (tiling, spec, step) =
            (comptime!(self.tiling), comptime!(self.tiling.spec), first + later);
        if comptime!(matches!(tiling.decoder, Decoder::Scheme(_))) {
            let own = self.scheme_quad(output, step, quad, vector);
            let has_two = comptime!(tiling.vectors() == 1);
            self.as_in_a_tile(
                own,
                if has_two { self.scheme_quad(output, step, quad, 1usize) } else { own },
            )
        } else if comptime!(tiling.turned) {
            let column = (self.tile(output) * self.matrix.regions.steps + step) * STEP
                + 4 * quad
                + comptime!(16 * vector);
            let mut words = Four::<u32>::empty();
            #[unroll]
            for input in 0..4usize {
                words.insert(input, self.words[(column + input) * 4 + output / 4 % 4]);
            }
            turn(words)
        } else {
            let bits = comptime!(if vector == 0 || spec.bits == 8 {
                spec.planes().0
            } else {
                spec.planes().1
            });
            let below = comptime!(vector * if spec.bits == 8 { 4 } else { spec.planes().0 });
            let line = (self.tile(output) * self.matrix.regions.steps + first)
                * comptime!(spec.bits)
                + quad % bits;
            self.lines[base(4 * line + output / 4 % 4) + comptime!(4 * (later * spec.bits + below))]
                >> Four::new(u32::cast_from(quad / bits * bits))
        }
    }

    /// The vectors of [`Weight::codes`] for each quad in turn. A scheme's then come in whole lines too.
    pub fn codes_of_step(&self, output: usize, step: usize) -> Array<Four<u32>> {
        let (tiling, vectors) = (comptime!(self.tiling), comptime!(self.tiling.vectors()));
        let mut codes = Array::<Four<u32>>::new(comptime!(4 * vectors));
        if comptime!(matches!(tiling.decoder, Decoder::Scheme(_)) && !tiling.turned) {
            let (outputs, inputs) = (&self.matrix.outputs, &self.matrix.inputs);
            // For each half of the step, the line of each output.
            let mut lines = Array::<Four<u32>>::new(8usize);
            #[unroll]
            for at in 0..8usize {
                let code = self.matrix.regions.first_major
                    + outputs.major(min(output + comptime!(at % 4), outputs.len - 1))
                    + min(step * STEP + comptime!(at / 4 * LANES), inputs.len - 1);
                let bit = code / LANES * comptime!(tiling.decoder.scheme().bits());
                lines[at] = self.lines[bit / 8] >> Four::new(u32::cast_from(bit % 8));
            }
            #[unroll]
            for at in 0..comptime!(4 * vectors) {
                let (quad, own) = (comptime!(at / vectors), comptime!(at % vectors * 4));
                let (mut first, mut second) = (Four::<u32>::empty(), Four::<u32>::empty());
                #[unroll]
                for lane in 0..4usize {
                    first.insert(lane, lines[comptime!(own + lane)].extract(quad));
                    second.insert(lane, lines[comptime!(4 + lane)].extract(quad));
                }
                codes[at] = self.as_in_a_tile(first, second);
            }
        } else {
            #[unroll]
            for at in 0..comptime!(4 * vectors) {
                codes[at] = self.codes(output, step, 0usize, at / vectors, comptime!(at % vectors));
            }
        }
        codes
    }

    /// A scheme's codes as a tile would have them, with an offset in place of a sign.
    ///
    /// Codes of eight bits are all in `first`. For fewer, `second` has the quad four later.
    fn as_in_a_tile(&self, first: Four<u32>, second: Four<u32>) -> Four<u32> {
        let (bits, spec) =
            (comptime!(self.tiling.decoder.scheme().bits()), comptime!(self.tiling.spec));
        let mut codes = first;
        if comptime!(bits < 8) {
            let mask = Four::new(comptime!(((1u32 << bits) - 1) * 0x0101_0101));
            let second = second & mask;
            codes =
                (codes & mask | second << Four::new(4u32)) << Four::new(comptime!(4 - bits as u32));
        }
        codes
            ^ Four::new(comptime!(match spec.levels {
                Levels::Table(_) => 0,
                Levels::Linear { .. } if bits == 8 => 0x8080_8080u32,
                Levels::Linear { .. } => 0x8888_8888u32,
            }))
    }

    /// Beyond the matrix any code will do: its activation is zero, or its output unwritten.
    fn scheme_quad(
        &self,
        output: usize,
        step: usize,
        quad: usize,
        #[comptime] half: usize,
    ) -> Four<u32> {
        let (outputs, inputs) = (&self.matrix.outputs, &self.matrix.inputs);
        let (input, mut words) =
            (step * STEP + comptime!(16 * half) + 4 * quad, Four::<u32>::empty());
        #[unroll]
        for word in 0..4usize {
            let code = if comptime!(self.tiling.turned) {
                inputs.major(min(input + word, inputs.len - 1)) + output
            } else {
                outputs.major(min(output + word, outputs.len - 1))
                    + min(input, (inputs.len - 1) / 4 * 4)
            };
            words.insert(
                word,
                scheme_codes(
                    &self.words,
                    self.matrix.regions.first_major + code,
                    comptime!(self.tiling.decoder.scheme().bits()),
                ),
            );
        }
        if comptime!(self.tiling.turned) { turn(words) } else { words }
    }

    /// One of a step's [`Tiling::numbers`]: the scale of each group, and then the minimum of each.
    pub fn number(&self, output: usize, step: usize, #[comptime] number: usize) -> Four<f32> {
        let (decoder, groups) = (comptime!(self.tiling.decoder), comptime!(self.tiling.groups()));
        let (group, minimum) = (comptime!(number % groups), comptime!(number >= groups));
        match decoder {
            Decoder::Block(spec) => self.block_number(output, step, group, minimum, spec),
            Decoder::Grouped(format) => self.group_number(output, step, minimum, format),
            _ => self.scattered_scales(output, step * STEP, decoder),
        }
    }

    /// Those of a quarter of the tile, from a field that starts so many words after an even `header`.
    fn four_halves(&self, header: usize, #[comptime] field: usize, quarter: usize) -> Four<f32> {
        if comptime!(self.abilities.halves) {
            Four::<f32>::cast_from(self.halves[base(header / 2 + quarter) + comptime!(field / 2)])
        } else {
            halves(&self.words, header + field + 2 * quarter)
        }
    }

    fn block_number(
        &self,
        output: usize,
        step: usize,
        #[comptime] group: usize,
        #[comptime] minimum: bool,
        #[comptime] spec: Spec,
    ) -> Four<f32> {
        let (header, quarter) =
            (block_header(&self.matrix.regions, self.tile(output), step, spec), output / 4 % 4);
        let floats = if comptime!(spec.scale == Scale::F16) {
            let field = comptime!(usize::from(minimum) * spec.minimums_at() / 4);
            self.four_halves(header, field, quarter)
        } else {
            block_floats(&self.words, header, quarter, spec, minimum)
        };
        floats * sub_floats(&self.words, header, step, quarter, group, spec, minimum)
    }

    fn group_floats(&self, first: usize, output: usize, #[comptime] format: Grouped) -> Four<f32> {
        let mut floats = Four::<f32>::empty();
        if comptime!(format.scale() == ScaleType::F16) {
            floats = self.four_halves(first, 0usize, output / 4 % 4);
        } else {
            #[unroll]
            for lane in 0..4usize {
                let index = output / 4 % 4 * 4 + lane;
                floats.insert(
                    lane,
                    float_at(&self.words, first, index, comptime!(scale_dtype(format))),
                );
            }
        }
        floats
    }

    fn group_number(
        &self,
        output: usize,
        step: usize,
        #[comptime] minimum: bool,
        #[comptime] format: Grouped,
    ) -> Four<f32> {
        let header = header_at(&self.matrix.regions, self.tile(output), step * STEP, format);
        let offsets = header + comptime!(LANES * format.scale().bytes() / 4);
        let mut number = self.group_floats(header, output, format);
        if minimum {
            let offset = comptime!(-self.tiling.spec.level(0) as u32);
            if comptime!(format.offset() == Offset::Bias) {
                number = number * Four::new(comptime!(-(offset as f32)))
                    - self.group_floats(offsets, output, format);
            } else {
                let (bytes, mut zeros) =
                    (self.words[offsets + output / 4 % 4], Four::<f32>::empty());
                #[unroll]
                for lane in 0..4usize {
                    let zero = (bytes >> comptime!(8 * lane as u32)) & 0xff;
                    zeros.insert(lane, unsigned_level(zero, offset));
                }
                number *= zeros;
            }
        }
        number
    }

    /// The scales of the families that do not keep them by tile.
    fn scattered_scales(
        &self,
        first: usize,
        input: usize,
        #[comptime] decoder: Decoder,
    ) -> Four<f32> {
        let (regions, mut scales) = (&self.matrix.regions, Four::<f32>::empty());
        #[unroll]
        for lane in 0..4usize {
            let output = min(first + lane, self.matrix.outputs.len - 1);
            let scale = match decoder {
                Decoder::Absmax(format) => {
                    let value = (regions.first_major + output) * regions.cols + input;
                    number(&self.words, regions, regions.scales_at, value / regions.block, format)
                }
                _ => {
                    let scale = regions.first_minor + self.matrix.minor(output, input, decoder);
                    scheme_scale(&self.words, regions, scale, comptime!(decoder.scheme()))
                }
            };
            scales.insert(lane, scale);
        }
        scales
    }
}

/// Transposes four by four bytes.
#[cube]
fn turn(words: Four<u32>) -> Four<u32> {
    let mut turned = Four::new(0u32);
    #[unroll]
    for byte in 0..4usize {
        let mut moved = Four::new(words.extract(byte));
        #[unroll]
        for lane in 0..4usize {
            moved.insert(lane, moved.extract(lane) >> comptime!(8 * lane as u32));
        }
        turned |= (moved & Four::new(0xffu32)) << Four::new(comptime!(8 * byte as u32));
    }
    turned
}
