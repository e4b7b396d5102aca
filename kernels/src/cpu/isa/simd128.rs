//! WebAssembly's SIMD, which is part of its version 2.0. A vector is four registers.

use core::arch::wasm32::*;

use bytemuck::cast;

use super::{Dots, Isa, each};
use crate::format::{LANES, Lanes, Line};

#[derive(Clone, Copy, Debug)]
pub struct Simd128;

type Vector = [v128; 4];

/// As `intrinsics`, though here they are safe: an engine without them refuses the whole module.
macro_rules! inlined {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $output $body
    )*};
}

impl Isa for Simd128 {
    const VECTORS: usize = 4;
    type Int = Vector;
    type Float = Vector;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "simd128")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        enabled(body)
    }

    inlined! {
        fn load_int(line: &Line) -> Vector { cast(*line) }
        fn store_int(a: Vector) -> Line { cast(a) }
        fn load(values: &Lanes) -> Vector { cast(*values) }
        fn store(a: Vector) -> Lanes { cast(a) }
        fn splat_int(value: u32) -> Vector { [u32x4_splat(value); 4] }
        fn splat(value: f32) -> Vector { [f32x4_splat(value); 4] }
        fn load_i8(bytes: &[u8; LANES]) -> Vector {
            let bytes = cast(*bytes);
            let (low, high) = (i16x8_extend_low_i8x16(bytes), i16x8_extend_high_i8x16(bytes));
            [
                i32x4_extend_low_i16x8(low),
                i32x4_extend_high_i16x8(low),
                i32x4_extend_low_i16x8(high),
                i32x4_extend_high_i16x8(high),
            ]
        }
        fn load_f16(bytes: &[u8; 2 * LANES]) -> Vector {
            let fours: [u64; 4] = cast(*bytes);
            each!(i => {
                // Its fields move to where an f32 has them, and a product mends the exponent's bias.
                let wide = i32x4_shl(i32x4_extend_low_i16x8(u64x2_splat(fours[i])), 13);
                let moved = v128_and(wide, u32x4_splat(0x8fff_e000));
                let (top, all) = (u32x4_splat(0x1f << 23), u32x4_splat(0xff << 23));
                let endless = v128_and(i32x4_eq(v128_and(wide, top), top), all);
                v128_or(f32x4_mul(moved, u32x4_splat((127 + 112) << 23)), endless)
            })
        }
        fn add_int(a: Vector, b: Vector) -> Vector { each!(i => i32x4_add(a[i], b[i])) }
        fn and(a: Vector, b: Vector) -> Vector { each!(i => v128_and(a[i], b[i])) }
        fn xor(a: Vector, b: Vector) -> Vector { each!(i => v128_xor(a[i], b[i])) }
        fn shift_left(a: Vector, bits: u32) -> Vector { each!(i => i32x4_shl(a[i], bits)) }
        fn shift_right(a: Vector, bits: u32) -> Vector { each!(i => i32x4_shr(a[i], bits)) }
        fn look_up(table: &[u8; 16], indices: Vector) -> Vector {
            each!(i => i8x16_swizzle(cast(*table), indices[i]))
        }
        fn look_up_float(table: &Lanes, indices: Vector) -> Vector {
            cast(cast::<_, [u32; LANES]>(indices).map(|index| table[index as usize % LANES]))
        }
        fn to_float(a: Vector) -> Vector { each!(i => f32x4_convert_i32x4(a[i])) }
        fn min(a: Vector, b: Vector) -> Vector { each!(i => f32x4_pmin(b[i], a[i])) }
        fn max(a: Vector, b: Vector) -> Vector { each!(i => f32x4_pmax(b[i], a[i])) }
        fn add(a: Vector, b: Vector) -> Vector { each!(i => f32x4_add(a[i], b[i])) }
        fn div(a: Vector, b: Vector) -> Vector { each!(i => f32x4_div(a[i], b[i])) }
        fn mul(a: Vector, b: Vector) -> Vector { each!(i => f32x4_mul(a[i], b[i])) }
        fn if_less(a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector {
            each!(i => v128_bitselect(then[i], otherwise[i], f32x4_lt(a[i], b[i])))
        }
        fn mul_add(a: Vector, b: Vector, c: Vector) -> Vector {
            each!(i => f32x4_add(f32x4_mul(a[i], b[i]), c[i]))
        }
    }
}

/// The even bytes and the odd ones, as signed 16-bit numbers.
#[inline(always)]
fn widen(bytes: v128) -> [v128; 2] {
    [i16x8_shr(i16x8_shl(bytes, 8), 8), i16x8_shr(bytes, 8)]
}

impl Dots for Simd128 {
    const NAME: &'static str = "simd128";
    const WIDE_BIAS: u8 = 0;
    type Isa = Self;
    type Shared = Self;
    type Sum = Vector;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    fn shared(self) -> Self {
        self
    }

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }

    inlined! {
        fn start_sum(initial: Vector) -> Vector { initial }
        fn finish_sum(sum: Vector) -> Vector { sum }
        fn dot_wide(sum: Vector, levels: Vector, inputs: Vector) -> Vector {
            each!(i => {
                let ([a, b], [x, y]) = (widen(levels[i]), widen(inputs[i]));
                i32x4_add(sum[i], i32x4_add(i32x4_dot_i16x8(a, x), i32x4_dot_i16x8(b, y)))
            })
        }
    }
}
