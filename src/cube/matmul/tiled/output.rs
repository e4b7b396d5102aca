//! Writes the results of matrix units, four outputs at a time.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Slice, TensorMetadata};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::mma::PLANE;
use crate::cube::launch::empty;
use crate::cube::matmul::band::{Extent, Four};

/// Lets `launch` fill a tensor whose rows are whole vectors, which is `out` itself if it has such rows.
pub fn in_whole_vectors(
    out: CubeTensor,
    [rows, outputs]: [usize; 2],
    launch: impl FnOnce(&CubeTensor),
) -> CubeTensor {
    if outputs.is_multiple_of(4) {
        launch(&out);
        return out;
    }
    let wider = empty(&out, [rows, outputs.next_multiple_of(4)], out.dtype);
    launch(&wider);
    let narrow = CubeBackend::float_slice(wider, &[Slice::full(), (0..outputs).into()]);
    CubeBackend::float_reshape(narrow, out.shape())
}

#[cube]
pub fn write<F: Float>(
    out: &mut [Four<F>],
    extent: &Extent,
    row: usize,
    output: usize,
    values: Four<f32>,
) {
    if row < extent.rows && output < extent.outputs {
        out[row * extent.outputs.div_ceil(4usize) + output / 4] = Four::<F>::cast_from(values);
    }
}

/// Writes a lane's two rows. If the cube's planes split the inputs, `shared` has two vectors for each unit.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn write_rows<F: Float>(
    out: &mut [Four<F>],
    extent: &Extent,
    shared: &mut Shared<[Four<f32>]>,
    first_row: usize,
    output: usize,
    even: Four<f32>,
    odd: Four<f32>,
    #[comptime] splits: usize,
) {
    if comptime!(splits == 1) {
        write::<F>(out, extent, first_row, output, even);
        write::<F>(out, extent, first_row + 1, output, odd);
    } else {
        let (unit, units) = (usize::cast_from(UNIT_POS), comptime!(splits * PLANE));
        sync_cube();
        shared[unit] = even;
        shared[units + unit] = odd;
        sync_cube();
        if unit < comptime!(2 * PLANE) {
            let mut total = Four::new(0f32);
            #[unroll]
            for split in 0..splits {
                total += shared[unit / PLANE * units + split * PLANE + unit % PLANE];
            }
            write::<F>(out, extent, first_row + unit / PLANE, output, total);
        }
    }
}
