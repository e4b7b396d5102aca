//! Rounds activations to E4M3 under a scale for each row, as the CPU does.

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use burn_std::DType;
use cubecl::prelude::*;

use crate::cube::encode::narrow::{divide, narrow};
use crate::cube::launch::{UNITS, buffer, cube_dim, cubes_for, empty};
use crate::cube::numbers::{INFINITY, MAGNITUDE, Minifloat, NAN, widen};

/// The nearest code, under a row's `scale`.
#[cube]
pub fn nearest_fp8(value: f32, scale: f32) -> u32 {
    let bits = u32::reinterpret(value);
    let level = divide(bits & MAGNITUDE, u32::reinterpret(scale));
    narrow(level, Minifloat::E4M3, false) | bits >> 31 << 7
}

/// A cube takes a row, and writes its rounded values or else its scale. That of a row that is not finite is NaN.
#[cube(launch)]
pub fn round_rows<F: Float, O: Float>(
    input: &[F],
    out: &mut [O],
    rows: usize,
    len: usize,
    #[comptime] only_scales: bool,
    #[define(F)] _dtype: ElemType,
    #[define(O)] _written: ElemType,
) {
    let (unit, first) = (usize::cast_from(UNIT_POS), min(CUBE_POS, rows - 1) * len);
    // Compared as integers, a NaN is the largest magnitude.
    let (mut peaks, mut own) = (Shared::<[u32]>::new_slice(UNITS), 0u32);
    for at in range_stepped(unit, len, UNITS) {
        own = max(own, u32::reinterpret(f32::cast_from(input[first + at])) & MAGNITUDE);
    }
    peaks[unit] = own;
    #[unroll]
    for level in 1..comptime!(UNITS.ilog2() as usize + 1) {
        sync_cube();
        if unit < comptime!(UNITS >> level) {
            peaks[unit] = max(peaks[unit], peaks[unit + comptime!(UNITS >> level)]);
        }
    }
    sync_cube();
    let finite = divide(peaks[0], comptime!(448f32.to_bits()).runtime());
    let finite = max(finite, comptime!(f32::MIN_POSITIVE.to_bits()));
    let scale = f32::reinterpret(select(peaks[0] < INFINITY, finite, NAN.runtime()));
    if CUBE_POS < rows {
        if only_scales {
            if unit == 0 {
                out[CUBE_POS] = O::cast_from(scale);
            }
        } else {
            for at in range_stepped(unit, len, UNITS) {
                let code = nearest_fp8(f32::cast_from(input[first + at]), scale);
                out[first + at] = O::cast_from(widen(code, Minifloat::E4M3) * scale);
            }
        }
    }
}

fn launch(input: &CubeTensor, only_scales: bool) -> CubeTensor {
    let (client, shape) = (&input.client, input.shape());
    let len = shape[shape.num_dims() - 1];
    let rows = shape.num_elements() / len;
    let out = match only_scales {
        true => empty(input, [rows], DType::F32),
        false => empty(input, shape, input.dtype),
    };
    let [given, written] = [input.dtype, out.dtype].map(dtype_to_storage_type);
    let (cubes, input) = (cubes_for(client, rows * UNITS), buffer(input));
    round_rows::launch(
        client,
        cubes,
        cube_dim(),
        input,
        buffer(&out),
        rows,
        len,
        only_scales,
        given,
        written,
    );
    out
}

/// The values that the codes stand for. No dimension is zero.
pub fn rounded(input: &CubeTensor) -> CubeTensor {
    launch(input, false)
}

/// The scale of each row, in f32.
pub fn scales(input: &CubeTensor) -> CubeTensor {
    launch(input, true)
}
