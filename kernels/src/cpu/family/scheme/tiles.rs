//! Turns a scheme's codes into eight-bit tiles for the integer kernel, two at a time.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::matrix::SchemeMatrix;
use crate::cpu::float::Vector;
use crate::cpu::int8::Weights;
use crate::cpu::isa::Isa;
use crate::cpu::unpack::QUADS;
use crate::format::scheme::Axis;
use crate::format::scheme::QuantValue;
use crate::format::{DOUBLED_E2M1, LANES, Line, STEP, Tile};

pub struct SchemeTiles<'a, I> {
    isa: I,
    matrix: SchemeMatrix<'a>,
    outputs: Axis,
    inputs: Axis,
    sums_lines: bool,
    /// The level of each narrow code plus 128, and what a level is worth.
    table: Option<([u8; 16], f32)>,
}

impl<'a, I: Isa> SchemeTiles<'a, I> {
    /// Needs integer levels, and one scale for each step of the sum.
    pub fn new(isa: I, matrix: SchemeMatrix<'a>, sums_lines: bool) -> Option<Self> {
        let (outputs, inputs) =
            if sums_lines { (matrix.lanes, matrix.lines) } else { (matrix.lines, matrix.lanes) };
        let spec = matrix.reader.spec;
        let table = match spec.value {
            QuantValue::E4M3 | QuantValue::E5M2 => return None,
            QuantValue::Q8F | QuantValue::Q8S => None,
            QuantValue::E2M1 => Some((DOUBLED_E2M1, 0.5)),
            _ => Some((core::array::from_fn(|code| spec.widen(code as u8)), 1.0)),
        };
        let table = table.map(|(levels, unit)| (levels.map(|level| level as u8 ^ 0x80), unit));
        let fits =
            matrix.is_aligned() && (inputs.block.is_multiple_of(STEP) || inputs.blocks() == 1);
        fits.then_some(Self { isa, matrix, outputs, inputs, sums_lines, table })
    }

    #[inline(always)]
    fn build(&self, first: usize, lines: &mut [Line], scales: &mut [[f32; LANES]]) {
        let (isa, bits) = (self.isa, self.matrix.reader.spec.bits());
        let mask = isa.splat_int(0x0101_0101 * (0xff >> (8 - bits)));
        for (quad, line) in lines.iter_mut().enumerate() {
            // Past the last input the activations are zero, so any code will do.
            let position = (4 * quad).min((self.inputs.len - 1) / 4 * 4);
            let codes = if self.sums_lines {
                self.interleave(first, position, bits)
            } else {
                self.gather(first, position, bits)
            };
            *line = isa.store_int(match &self.table {
                Some((table, _)) => isa.look_up(table, isa.and(codes, mask)),
                None => isa.xor(codes, isa.splat_int(0x8080_8080)),
            });
        }

        let unit = self.table.map_or(1.0, |(_, unit)| unit);
        let (valid, steps_per_block) =
            (LANES.min(self.outputs.len - first), self.inputs.block.div_ceil(STEP));
        for (block, steps) in scales.chunks_mut(steps_per_block).enumerate() {
            let start = self.matrix.origin.along(&self.inputs, block * self.inputs.block);
            let mut lanes = [0.0; LANES];
            self.matrix.reader.line_scales(start, &self.outputs, first, &mut lanes[..valid]);
            steps.fill(lanes.map(|scale| unit * scale));
        }
    }

    /// Four lines of sixteen outputs, as four bytes for each output.
    #[inline(always)]
    fn interleave(&self, first: usize, position: usize, bits: usize) -> I::Int {
        const LINES_AHEAD: usize = 32;
        let (isa, mut quad) = (self.isa, self.isa.splat_int(0));
        for byte in 0..4 {
            let line = (position + byte).min(self.inputs.len - 1);
            let (bytes, shift) = self
                .matrix
                .run(self.matrix.origin.code + line * self.inputs.code_stride + first, bits);
            isa.prefetch(
                bytes.as_ptr().wrapping_add(LINES_AHEAD * self.inputs.code_stride * bits / 8),
            );
            let codes =
                isa.and(isa.shift_right(isa.load_i8(bytes), shift as u32), isa.splat_int(0xff));
            quad = isa.xor(quad, isa.shift_left(codes, 8 * byte as u32));
        }
        quad
    }

    /// Four neighbours from each of sixteen lines.
    #[inline(always)]
    fn gather(&self, first: usize, position: usize, bits: usize) -> I::Int {
        let mut words = [0u32; LANES];
        for (word, line) in words.iter_mut().zip(first..self.outputs.len) {
            let (bytes, shift) = self
                .matrix
                .run(self.matrix.origin.code + line * self.outputs.code_stride + position, bits);
            *word = u32::from_le_bytes(bytes.as_chunks().0[position % LANES / 4]) >> shift;
        }
        self.isa.load_int(&bytemuck::cast(words))
    }
}

impl<I: Isa> Weights for SchemeTiles<'_, I> {
    fn extent(&self) -> [usize; 2] {
        [self.outputs.len, self.inputs.len]
    }

    fn pair<'a>(&'a self, first: usize, scratch: &'a mut Vec<Vector>) -> [Tile<'a>; 2] {
        let steps = self.inputs.len.div_ceil(STEP);
        let (lines, tile_len) = (QUADS * steps, (QUADS + 1) * steps);
        scratch.resize(2 * tile_len, Vector::zeroed());
        for (first, tile) in
            (first * LANES..self.outputs.len).step_by(LANES).zip(scratch.chunks_mut(tile_len))
        {
            let (codes, scales) = tile.split_at_mut(lines);
            self.isa.run(
                #[inline(always)]
                || self.build(first, cast_slice_mut(codes), cast_slice_mut(scales)),
            );
        }
        let scratch = &*scratch;
        [0, tile_len].map(|at| {
            let (codes, scales) = scratch[at..][..tile_len].split_at(lines);
            Tile::new(cast_slice(codes), cast_slice(scales))
        })
    }
}
