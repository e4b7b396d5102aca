//! Plain loops over arrays, for every processor. The compiler vectorizes what it can.

use core::array::from_fn;

use half::f16;

use super::{Dots, Isa};
use crate::format::{LANES, Lanes, Line};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

type Int = [i32; LANES];

impl Isa for Portable {
    const VECTORS: usize = 4;
    const ONE_COPY: bool = true;

    type Int = Int;
    type Float = Lanes;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline]
    fn splat_int(self, value: u32) -> Int {
        [value as i32; LANES]
    }

    #[inline]
    fn load_int(self, line: &Line) -> Int {
        bytemuck::cast(*line)
    }

    #[inline]
    fn load_i8(self, bytes: &[u8; LANES]) -> Int {
        bytes.map(|byte| i32::from(byte as i8))
    }

    #[inline]
    fn add_int(self, a: Int, b: Int) -> Int {
        from_fn(|i| a[i].wrapping_add(b[i]))
    }

    #[inline]
    fn and(self, a: Int, b: Int) -> Int {
        from_fn(|i| a[i] & b[i])
    }

    #[inline]
    fn xor(self, a: Int, b: Int) -> Int {
        from_fn(|i| a[i] ^ b[i])
    }

    #[inline]
    fn shift_left(self, a: Int, bits: u32) -> Int {
        a.map(|lane| lane << bits)
    }

    #[inline]
    fn shift_right(self, a: Int, bits: u32) -> Int {
        a.map(|lane| lane >> bits)
    }

    #[inline(never)]
    fn look_up(self, table: &[u8; 16], indices: Int) -> Int {
        let indices: Line = bytemuck::cast(indices);
        bytemuck::cast(indices.map(|index| table[usize::from(index) % 16]))
    }

    #[inline]
    fn store_int(self, a: Int) -> Line {
        bytemuck::cast(a)
    }

    #[inline(never)]
    fn look_up_float(self, table: &Lanes, indices: Int) -> Lanes {
        indices.map(|index| table[index as usize % 16])
    }
    #[inline]
    fn min(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }
    #[inline]
    fn max(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }
    #[inline]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] + b[i])
    }
    #[inline]
    fn div(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] / b[i])
    }
    #[inline]
    fn if_less(self, a: Lanes, b: Lanes, then: Lanes, otherwise: Lanes) -> Lanes {
        from_fn(|i| if a[i] < b[i] { then[i] } else { otherwise[i] })
    }
    #[inline]
    fn to_float(self, a: Int) -> Lanes {
        a.map(|lane| lane as f32)
    }

    #[inline]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline]
    fn load(self, values: &Lanes) -> Lanes {
        *values
    }

    #[inline(never)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Lanes {
        bytemuck::cast::<_, [f16; LANES]>(*bytes).map(f16::to_f32)
    }

    #[inline]
    fn store(self, a: Lanes) -> Lanes {
        a
    }

    #[inline]
    fn mul(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] * b[i])
    }

    #[inline]
    fn mul_add(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        from_fn(|i| a[i] * b[i] + c[i])
    }
}

impl Dots for Portable {
    const NAME: &'static str = "portable";
    const WIDE_BIAS: u8 = 0;
    type Isa = Self;
    type Shared = Self;
    type Sum = Int;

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
    #[inline]
    fn start_sum(self, initial: Int) -> Int {
        initial
    }

    #[inline]
    fn dot_wide(self, sum: Int, levels: Int, inputs: Int) -> Int {
        // Two products fit 16 bits, since no input is -128, and every vector unit multiplies those.
        let (levels, inputs): ([i16; 32], [i16; 32]) =
            (bytemuck::cast(levels), bytemuck::cast(inputs));
        let pairs: [i16; 32] = from_fn(|i| {
            let low = (levels[i] << 8 >> 8).wrapping_mul(inputs[i] << 8 >> 8);
            low.wrapping_add((levels[i] >> 8).wrapping_mul(inputs[i] >> 8))
        });
        let pairs: Int = bytemuck::cast(pairs);
        from_fn(|i| sum[i].wrapping_add(pairs[i] >> 16).wrapping_add(pairs[i] << 16 >> 16))
    }

    #[inline]
    fn finish_sum(self, sum: Int) -> Int {
        sum
    }
}
