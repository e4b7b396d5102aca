//! Float products with any layout, which decode as they load.
//!
//! ```text
//! few_rows: a cube takes sixteen outputs and a band of rows
//!     each unit: for every 64th quad of the inputs
//!         decode four inputs by four outputs, and add their products with each row
//!     add up the units' totals
//!
//! many_rows: a cube takes 64 rows by 64 outputs
//!     for each sixteen inputs:
//!         stage the activations and the decoded weights in shared memory
//!         each unit: add the products for its four rows by four outputs
//! ```

use burn_quant_kernels::format::LANES;
use cubecl::prelude::*;

use super::band::{BandOptions, Extent, Four, SLICES, reduce, zeroed};
use super::grid::Grid;
use crate::cube::family::scheme::{scheme_codes, scheme_level, scheme_scale};
use crate::cube::family::value_at;
use crate::cube::launch::UNITS;
use crate::cube::view::{Decoder, KernelView, Regions, Strides};

/// The rows and the outputs of a cube in [`many_rows`].
pub const SIDE: usize = 64;

/// The inputs that such a cube stages at once.
const DEPTH: usize = 16;

/// The axis along which four neighbours in a scheme share a word and a scale, if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quads {
    None,
    Outputs,
    Inputs,
}

#[derive(CubeType, CubeLaunch)]
pub struct Matrix {
    pub regions: Regions,
    pub outputs: Strides,
    pub inputs: Strides,
}

/// The view's axes are the outputs and the inputs.
pub fn matrix_arg(view: &KernelView) -> MatrixLaunch {
    MatrixLaunch::new(view.regions.arg(), view.axes[0].arg(), view.axes[1].arg())
}

#[cube]
impl Matrix {
    fn major(&self, output: usize, input: usize) -> usize {
        self.outputs.major(output) + self.inputs.major(input)
    }

    pub fn minor(&self, output: usize, input: usize, #[comptime] decoder: Decoder) -> usize {
        self.outputs.minor(output, decoder) + self.inputs.minor(input, decoder)
    }

    fn within(
        &self,
        words: &[u32],
        output: usize,
        input: usize,
        #[comptime] decoder: Decoder,
    ) -> f32 {
        let (major, minor) = (self.major(output, input), self.minor(output, input, decoder));
        value_at(words, &self.regions, major, minor, decoder)
    }

    /// It is zero beyond the inputs. Outputs beyond the last are never written.
    fn value(
        &self,
        words: &[u32],
        output: usize,
        input: usize,
        #[comptime] decoder: Decoder,
    ) -> f32 {
        // A branch would keep the loads from overlapping.
        let (last_output, last_input) = (self.outputs.len - 1, self.inputs.len - 1);
        let value = self.within(words, min(output, last_output), min(input, last_input), decoder);
        select(input <= last_input, value, 0f32)
    }

    /// A value and the next three, along the outputs unless `quads` says otherwise.
    fn four(
        &self,
        words: &[u32],
        output: usize,
        input: usize,
        #[comptime] decoder: Decoder,
        #[comptime] quads: Quads,
    ) -> Four<f32> {
        let mut values = Four::new(0f32);
        if comptime!(quads == Quads::None) {
            // Not unrolled: the decoder is long, and kernels are compiled while the user waits.
            for lane in 0..4usize {
                let value = self.value(words, output + lane, input, decoder);
                // Under LLVM, an index that is no constant would put the vector in local memory.
                #[unroll]
                for place in 0..4usize {
                    values.insert(place, select(lane == place, value, values.extract(place)));
                }
            }
        } else {
            let run = comptime!(if quads == Quads::Outputs { 4usize } else { 1usize });
            let output = min(output, self.outputs.len - run);
            let input = min(input, self.inputs.len - 1);
            let spec = comptime!(decoder.scheme());
            let codes = scheme_codes(
                words,
                self.regions.first_major + self.major(output, input),
                comptime!(spec.bits()),
            );
            let scale = scheme_scale(
                words,
                &self.regions,
                self.regions.first_minor + self.minor(output, input, decoder),
                spec,
            );
            #[unroll]
            for lane in 0..4usize {
                values
                    .insert(lane, scale * scheme_level(codes >> comptime!(8 * lane as u32), spec));
            }
        }
        values
    }
}

/// A cube takes sixteen outputs, and each four of its units take other inputs.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn few_rows<F: Float>(
    words: &[u32],
    input: &[Four<F>],
    out: &mut [F],
    matrix: Matrix,
    extent: Extent,
    grid: Grid,
    #[comptime] decoder: Decoder,
    #[comptime] quads: Quads,
    #[comptime] options: BandOptions,
    #[define(F)] _dtype: ElemType,
) {
    let rows = comptime!(options.rows);
    let unit = usize::cast_from(UNIT_POS);
    let output = grid.across() * LANES + unit % 4 * 4;
    let mut totals = zeroed::<f32>(rows);
    let mut first = unit / 4 * 4;
    while first < matrix.inputs.len {
        let mut weights = Array::<Four<f32>>::new(4usize);
        #[unroll]
        for line in 0..4usize {
            weights[line] = if comptime!(quads == Quads::Inputs) {
                matrix.four(words, output + line, first, decoder, quads)
            } else {
                matrix.four(words, output, first + line, decoder, quads)
            };
        }
        #[unroll]
        for row in 0..rows {
            let start = min(grid.down() * rows + row, extent.rows - 1) * extent.pitch;
            let values = Four::<f32>::cast_from(input[(start + first) / 4]);
            let mut part = Four::new(0f32);
            #[unroll]
            for line in 0..4usize {
                if comptime!(quads == Quads::Inputs) {
                    let terms = weights[line] * values;
                    part.insert(
                        line,
                        terms.extract(0usize)
                            + terms.extract(1usize)
                            + terms.extract(2usize)
                            + terms.extract(3usize),
                    );
                } else {
                    part += weights[line] * Four::new(values.extract(line));
                }
            }
            totals[row] += part;
        }
        first += comptime!(4 * SLICES);
    }
    reduce::<F>(&totals, out, &extent, &grid, options);
}

/// A cube takes a square of the output, and a unit four rows by four outputs of it.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn many_rows<F: Float>(
    words: &[u32],
    input: &[F],
    out: &mut [F],
    matrix: Matrix,
    extent: Extent,
    grid: Grid,
    #[comptime] decoder: Decoder,
    #[define(F)] _dtype: ElemType,
) {
    let unit = usize::cast_from(UNIT_POS);
    let (first_row, first_output) = (grid.down() * SIDE, grid.across() * SIDE);
    let fours = comptime!(SIDE / 4);
    let mut weights = Shared::<[Four<f32>]>::new_slice(UNITS);
    let mut values = Shared::<[Four<f32>]>::new_slice(UNITS);
    let mut totals = zeroed::<f32>(4usize);
    for stage in 0..matrix.inputs.len.div_ceil(DEPTH) {
        weights[unit] = matrix.four(
            words,
            first_output + unit % fours * 4,
            stage * DEPTH + unit / fours,
            decoder,
            Quads::None,
        );
        let position = stage * DEPTH + unit % DEPTH;
        let mut four = Four::new(0f32);
        #[unroll]
        for lane in 0..4usize {
            let row = first_row + unit / DEPTH * 4 + lane;
            if row < extent.rows && position < matrix.inputs.len {
                four.insert(lane, f32::cast_from(input[row * extent.pitch + position]));
            }
        }
        values[unit] = four;
        sync_cube();

        if first_row + unit / fours * 4 < extent.rows {
            // A stage is summed apart, which keeps rounding errors from piling up.
            let mut parts = zeroed::<f32>(4usize);
            #[unroll]
            for depth in 0..DEPTH {
                let weight = weights[depth * fours + unit % fours];
                let four = values[unit / fours * DEPTH + depth];
                #[unroll]
                for row in 0..4usize {
                    parts[row] += weight * Four::new(four.extract(row));
                }
            }
            #[unroll]
            for row in 0..4usize {
                totals[row] += parts[row];
            }
        }
        sync_cube();
    }

    #[unroll]
    for down in 0..4usize {
        #[unroll]
        for lane in 0..4usize {
            let (row, output) =
                (first_row + unit / fours * 4 + down, first_output + unit % fours * 4 + lane);
            if row < extent.rows && output < extent.outputs {
                out[row * extent.outputs + output] = F::cast_from(totals[down].extract(lane));
            }
        }
    }
}
