//! Reads one value of a tensor in one of Burn's schemes.

use burn_quant_kernels::format::scheme::{Axis, SchemeSpec};
use burn_quant_kernels::format::{LANES, SchemeLayout};
use cubecl::prelude::*;

use crate::cube::numbers::{Minifloat, bytes_at, float_at, signed_field, widen};
use crate::cube::view::{CubeFamily, Decoder, KernelView, Regions, Strides};

impl CubeFamily for SchemeLayout {
    fn view(&self) -> KernelView {
        let strides = |&Axis { len, block, code_stride, scale_stride }: &Axis| Strides {
            len,
            major_stride: code_stride,
            block,
            minor_stride: scale_stride,
        };
        let regions = Regions {
            scales_at: self.scales_at() / 4,
            global_at: self.global_at() / 4,
            first_major: self.origin.code,
            first_minor: self.origin.scale,
            ..Regions::default()
        };
        let axes = self.axes.iter().map(strides).collect();
        KernelView { decoder: Decoder::Scheme(self.spec()), axes, regions }
    }
}

/// The whole scale of a value.
#[cube]
pub fn scheme_scale(
    words: &[u32],
    regions: &Regions,
    scale: usize,
    #[comptime] spec: SchemeSpec,
) -> f32 {
    let stored = float_at(words, regions.scales_at, scale, comptime!(spec.scale));
    if comptime!(spec.two_level) {
        f32::reinterpret(words[regions.global_at]) * stored
    } else {
        stored
    }
}

/// The word that holds a code, with that code lowest. The next codes of its run follow a
/// byte apart.
#[cube]
pub fn scheme_codes(words: &[u32], code: usize, #[comptime] bits: usize) -> u32 {
    let bit = code / LANES * bits;
    bytes_at(words, bit / 8 * 4, code % LANES) >> u32::cast_from(bit % 8)
}

#[cube]
pub fn scheme_level(code: u32, #[comptime] spec: SchemeSpec) -> f32 {
    if comptime!(spec.value.is_float()) {
        widen(code, comptime!(Minifloat::of_value(spec.value)))
    } else {
        signed_field(code, 0u32, comptime!(spec.bits() as u32))
    }
}

#[cube]
pub fn scheme_value(
    words: &[u32],
    regions: &Regions,
    code: usize,
    scale: usize,
    #[comptime] spec: SchemeSpec,
) -> f32 {
    scheme_scale(words, regions, scale, spec)
        * scheme_level(scheme_codes(words, code, comptime!(spec.bits())), spec)
}
