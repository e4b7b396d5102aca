//! Decodes any layout, whole or by rows.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::{Layout, SchemeLayout};
use burn_std::DType;
use cubecl::prelude::*;

use super::family::rotated::rotated;
use super::family::scheme::scheme_scale;
use super::family::{value_at, view_of};
use super::launch::{buffer, cube_dim, cubes_for, empty};
use super::view::{Decoder, KernelView, Regions, Strides};
use crate::buffer::Buffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wanted {
    pub decoder: Decoder,
    /// Whether the first axis goes through a list of indices.
    pub indexed: bool,
    /// Whether to write each value's scale in its place.
    pub scales: bool,
}

#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn decode_kernel<F: Float>(
    words: &[u32],
    indices: &[u32],
    out: &mut [F],
    regions: Regions,
    axes: Sequence<Strides>,
    count: usize,
    #[comptime] wanted: Wanted,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS >= count {
        terminate!();
    }
    let (decoder, rank) = (comptime!(wanted.decoder), axes.len().comptime());
    let mut rest = ABSOLUTE_POS;
    let mut major = 0usize;
    let mut minor = 0usize;
    #[unroll]
    for outward in 0..rank {
        let axis = axes.index(comptime!(rank - 1 - outward));
        let mut position = rest % axis.len;
        if comptime!(wanted.indexed && outward + 1 == rank) {
            // The host refuses a bad index wherever it can wait. Elsewhere none may read outside the buffer.
            position = min(usize::cast_from(indices[rest]), axis.len - 1);
        }
        rest /= axis.len;
        major += axis.major(position);
        minor += axis.minor(position, decoder);
    }
    let value = if comptime!(wanted.scales) {
        scheme_scale(words, &regions, regions.first_minor + minor, comptime!(decoder.scheme()))
    } else {
        value_at(words, &regions, major, minor, decoder)
    };
    out[ABSOLUTE_POS] = F::cast_from(value);
}

/// `dtype` is the type of the values, or `None` for their scales.
pub(super) fn decode_view(
    words: &CubeTensor,
    view: &KernelView,
    indices: Option<&CubeTensor>,
    dtype: Option<DType>,
) -> CubeTensor {
    let mut dims: Vec<_> = view.axes.iter().map(|axis| axis.len).collect();
    if let Some(indices) = indices {
        dims[0] = indices.meta.num_elements();
    }
    let out = empty(words, dims, dtype.unwrap_or(DType::F32));
    let count = out.meta.num_elements();
    if count > 0 {
        decode_kernel::launch(
            &words.client,
            cubes_for(&words.client, count),
            cube_dim(),
            buffer(words),
            buffer(indices.unwrap_or(words)),
            buffer(&out),
            view.regions.arg(),
            view.axes_arg(),
            count,
            Wanted { decoder: view.decoder, indexed: indices.is_some(), scales: dtype.is_none() },
            dtype_to_storage_type(out.dtype),
        );
    }
    out
}

/// The values in `dtype`, or without one their scales. With 32-bit `indices`, it takes only those
/// positions of the first axis.
pub fn decode(
    packed: &Buffer<CubeTensor>,
    indices: Option<&CubeTensor>,
    dtype: Option<DType>,
) -> CubeTensor {
    let (words, view) = (packed.words(), &view_of(packed.layout()));
    match (packed.layout(), dtype) {
        (Layout::Rotated(layout), Some(dtype)) => {
            let levels = decode_view(words, view, indices, Some(DType::F32));
            rotated(&levels, (words, layout), true, dtype)
        }
        _ => decode_view(words, view, indices, dtype),
    }
}

#[cube(launch)]
pub fn copy_word(words: &[u32], out: &mut [u32], index: usize) {
    out[0] = words[index];
}

pub fn global_scale(words: &CubeTensor, layout: &SchemeLayout) -> CubeTensor {
    let out = empty(words, [1], DType::F32);
    let (count, dim) = (CubeCount::new_single(), CubeDim::new_single());
    copy_word::launch(
        &words.client,
        count,
        dim,
        buffer(words),
        buffer(&out),
        layout.global_at() / 4,
    );
    out
}
