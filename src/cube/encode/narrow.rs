//! Exact division and rounding, on the bits of f32 magnitudes.

use burn_quant_kernels::format::scheme::{ScaleDtype, SchemeSpec};
use cubecl::prelude::*;

use crate::cube::numbers::{INFINITY, MAGNITUDE, Minifloat, NAN, SIGN, widen};

const IMPLICIT: u32 = 0x0080_0000;
const FRACTION: u32 = 0x007f_ffff;

/// `value / 2^shift` for a value below 2^31 and a shift of at least 1: up, or to nearest even.
#[cube]
fn round_shift(value: u32, shift: u32, #[comptime] up: bool) -> u32 {
    let shift = min(shift, 31u32);
    let below = (1u32 << shift) - 1;
    if up {
        (value + below) >> shift
    } else {
        (value + (below >> 1) + ((value >> shift) & 1)) >> shift
    }
}

#[cube]
fn significand(magnitude: u32) -> u32 {
    (magnitude & FRACTION) | select(magnitude >= IMPLICIT, IMPLICIT.runtime(), 0u32)
}

#[cube]
fn exponent(magnitude: u32) -> u32 {
    max(magnitude >> 23, 1u32)
}

/// The correctly rounded quotient of two finite magnitudes, the second not zero.
#[cube]
pub fn divide(dividend: u32, divisor: u32) -> u32 {
    let top_shift = u32::leading_zeros(max(significand(dividend), 1u32)) - 8;
    let bottom_shift = u32::leading_zeros(max(significand(divisor), 1u32)) - 8;
    let top = significand(dividend) << top_shift;
    let bottom = max(significand(divisor), 1u32) << bottom_shift;
    let smaller = u32::cast_from(top < bottom);
    // The result's exponent, plus 512 to keep it unsigned.
    let raised = 639 + exponent(dividend) + bottom_shift - exponent(divisor) - top_shift - smaller;

    let mut quotient = 1u32;
    let mut rest = (top << smaller) - bottom;
    #[unroll]
    for _ in 0..3usize {
        quotient = (quotient << 8) | ((rest << 8) / bottom);
        rest = (rest << 8) % bottom;
    }
    let kept = clamp(raised, 513u32, 767u32);
    let rounded = round_shift(
        (quotient << 1) | u32::cast_from(rest != 0),
        2 + kept - min(raised, kept),
        false,
    );
    select(dividend == 0, 0u32, min(((kept - 513) << 23) + rounded, INFINITY))
}

/// The bits of a finite magnitude in a smaller type, at most its largest.
#[cube]
pub fn narrow(magnitude: u32, #[comptime] float: Minifloat, #[comptime] up: bool) -> u32 {
    let lowest_normal = comptime!(128 - float.bias());
    let dropped = comptime!(23 - float.mantissa);
    let normal = round_shift(
        max(magnitude, comptime!(lowest_normal << 23)) - comptime!((lowest_normal - 1) << 23),
        dropped,
        up,
    );
    let subnormal = round_shift(
        significand(magnitude),
        dropped + lowest_normal - min(exponent(magnitude), lowest_normal),
        up,
    );
    min(select(exponent(magnitude) < lowest_normal, subnormal, normal), comptime!(float.largest))
}

/// The stored bits of a scale: rounded up, never zero, and NaN unless it is finite.
#[cube]
pub fn narrow_scale(bits: u32, #[comptime] dtype: ScaleDtype) -> u32 {
    let magnitude = bits & MAGNITUDE;
    let scale = select(bits == 0 || bits >= SIGN, IMPLICIT.runtime(), magnitude);
    let stored = match dtype {
        ScaleDtype::F32 => scale,
        ScaleDtype::BF16 => min((scale + 0xffff) >> 16, 0x7f7fu32),
        ScaleDtype::F16 => narrow(scale, Minifloat::F16, true),
        ScaleDtype::UE4M3 => narrow(scale, Minifloat::E4M3, true),
        ScaleDtype::UE8M0 => {
            select(scale <= 0x0040_0000, 0u32, min((scale + FRACTION) >> 23, 0xfeu32))
        }
    };
    select(magnitude >= INFINITY, comptime!(nan_of(dtype)).runtime(), stored)
}

fn nan_of(dtype: ScaleDtype) -> u32 {
    match dtype {
        ScaleDtype::F32 => NAN,
        ScaleDtype::BF16 => NAN >> 16,
        ScaleDtype::F16 => 0x7e00,
        ScaleDtype::UE4M3 => 0x7f,
        ScaleDtype::UE8M0 => 0xff,
    }
}

/// One if `level` times the magnitude `scale` is beyond f32, found without making an infinity.
#[cube]
fn overflows(level: f32, scale: u32) -> u32 {
    let lowered = f32::reinterpret(max(scale, comptime!(128u32 << 23)) - comptime!(127u32 << 23));
    u32::cast_from(level * lowered >= 2.0)
}

/// The nearest finite code to a value. Under a scale of zero or NaN it is zero.
#[cube]
pub fn nearest_code(value: u32, scale: u32, #[comptime] spec: SchemeSpec) -> u32 {
    let negative = (value ^ scale) >= SIGN;
    let reach = select(
        negative,
        comptime!((-spec.value.range().0).to_bits()).runtime(),
        comptime!(spec.value.range().1.to_bits()).runtime(),
    );
    let level = min(divide(value & MAGNITUDE, scale & MAGNITUDE), reach);
    let code = if comptime!(spec.value.is_float()) {
        let float = comptime!(Minifloat::of_value(spec.value));
        let nearest = narrow(level, float, false);
        let finite = nearest - overflows(widen(nearest, float), scale & MAGNITUDE);
        finite | (u32::cast_from(negative) << comptime!(float.width()))
    } else {
        let nearest = round_shift(significand(level), 150 - exponent(level), false);
        let whole = nearest - overflows(f32::cast_from(nearest), scale & MAGNITUDE);
        select(negative, 256 - whole, whole) & comptime!((1u32 << spec.bits()) - 1)
    };
    select((scale & MAGNITUDE) == 0 || (scale & MAGNITUDE) >= INFINITY, 0u32, code)
}
