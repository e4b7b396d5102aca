//! Takes rows between a rotated matrix's inputs and the space that its levels are in.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::RotatedLayout;
use burn_quant_kernels::format::rotated::{BLOCK, with_levels};
use burn_std::DType;
use cubecl::prelude::*;

use crate::cube::launch::{buffer, cube_dim, cubes_for, empty};
use crate::cube::view::{CubeFamily, KernelView};

impl CubeFamily for RotatedLayout {
    /// That of the levels.
    fn view(&self) -> KernelView {
        with_levels!(self.levels(), levels => levels.view())
    }
}

#[cube]
fn factor(words: &[u32], rotation_at: usize, channel: usize) -> f32 {
    let pair = words[rotation_at + 1 + channel / 2];
    f32::reinterpret(select(channel % 2 == 1, pair & 0xffff_0000, pair << 16))
}

/// A unit makes one value from its block.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn rotate_rows<F: Float, G: Float>(
    words: &[u32],
    rows: &[F],
    out: &mut [G],
    rotation_at: usize,
    cols: usize,
    count: usize,
    #[comptime] restores: bool,
    #[define(F)] _input: ElemType,
    #[define(G)] _output: ElemType,
) {
    if ABSOLUTE_POS >= count {
        terminate!();
    }
    let taps = usize::cast_from(words[rotation_at]);
    let (channels, col) = (cols / taps, ABSOLUTE_POS % cols);
    let tap = if comptime!(restores) { col % taps } else { col / channels };
    let channel = if comptime!(restores) { col / taps } else { col % channels };
    // Beyond the whole blocks, a channel's is the highest bit in which it differs from their count.
    let mut len = BLOCK.runtime();
    while len > channels ^ channel {
        len /= 2;
    }
    let first = channel / len * len;
    let mut sum = 0f32;
    for other in first..first + len {
        let value = if comptime!(restores) {
            f32::cast_from(rows[ABSOLUTE_POS - col + tap * channels + other])
        } else {
            f32::cast_from(rows[ABSOLUTE_POS - col + other * taps + tap])
                * factor(words, rotation_at, other)
        };
        let shared = u32::cast_from((other - first) & channel);
        sum += select(shared.count_ones() % 2 == 1, -value, value);
    }
    if comptime!(restores) {
        sum *= factor(words, rotation_at, channel);
    }
    out[ABSOLUTE_POS] = G::cast_from(sum);
}

/// What the levels are multiplied by in place of these rows, or with `restores` the transpose of that map.
pub fn rotated(
    rows: &CubeTensor,
    (words, layout): (&CubeTensor, &RotatedLayout),
    restores: bool,
    dtype: DType,
) -> CubeTensor {
    let (out, count) = (empty(words, rows.meta.shape().clone(), dtype), rows.meta.num_elements());
    if count > 0 {
        rotate_rows::launch(
            &words.client,
            cubes_for(&words.client, count),
            cube_dim(),
            buffer(words),
            buffer(rows),
            buffer(&out),
            layout.rotation_at() / 4,
            layout.cols,
            count,
            restores,
            dtype_to_storage_type(rows.dtype),
            dtype_to_storage_type(dtype),
        );
    }
    out
}
