//! Small float types, in integer arithmetic.
//!
//! Devices differ in which of these types they have, in how they round a quotient, and in whether
//! they keep subnormals. Integers give the CPU's bits on all of them.

use burn_quant_kernels::format::scheme::{QuantValue, ScaleDtype};
use cubecl::prelude::*;

pub const SIGN: u32 = 0x8000_0000;
pub const MAGNITUDE: u32 = 0x7fff_ffff;
pub const INFINITY: u32 = 0x7f80_0000;
pub const NAN: u32 = 0x7fc0_0000;

/// A binary float type with a sign bit above its exponent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Minifloat {
    pub exponent: u32,
    pub mantissa: u32,
    /// The largest finite magnitude, as bits.
    pub largest: u32,
}

impl Minifloat {
    pub const F16: Self = Self { exponent: 5, mantissa: 10, largest: 0x7bff };
    pub const E4M3: Self = Self { exponent: 4, mantissa: 3, largest: 0x7e };

    pub fn of_value(value: QuantValue) -> Self {
        match value {
            QuantValue::E5M2 => Self { exponent: 5, mantissa: 2, largest: 0x7b },
            QuantValue::E2M1 => Self { exponent: 2, mantissa: 1, largest: 0x7 },
            _ => Self::E4M3,
        }
    }

    pub fn width(self) -> u32 {
        self.exponent + self.mantissa
    }

    pub fn bias(self) -> u32 {
        (1 << (self.exponent - 1)) - 1
    }

    /// The first magnitude beyond the largest: an infinity where there is room for a NaN after it.
    fn beyond(self) -> u32 {
        if self.largest + 2 < 1 << self.width() { INFINITY } else { NAN }
    }
}

#[cube]
pub fn widen(bits: u32, #[comptime] float: Minifloat) -> f32 {
    let magnitude = bits & comptime!((1u32 << float.width()) - 1);
    let normal =
        (magnitude << comptime!(23 - float.mantissa)) + comptime!((127 - float.bias()) << 23);
    let unit = comptime!(2f32.powi(1 - (float.bias() + float.mantissa) as i32));
    let subnormal = u32::reinterpret(f32::cast_from(magnitude) * unit);
    let finite = select(magnitude < comptime!(1u32 << float.mantissa), subnormal, normal);
    let special = select(
        magnitude == comptime!(float.largest + 1),
        comptime!(float.beyond()).runtime(),
        NAN.runtime(),
    );
    let wide = select(magnitude > comptime!(float.largest), special, finite);
    f32::reinterpret(wide | ((bits << comptime!(31 - float.width())) & SIGN))
}

/// The scale in the low bits of `bits`.
#[cube]
pub fn widen_scale(bits: u32, #[comptime] dtype: ScaleDtype) -> f32 {
    match dtype {
        ScaleDtype::F32 => f32::reinterpret(bits),
        ScaleDtype::BF16 => f32::reinterpret(bits << 16),
        ScaleDtype::F16 => widen(bits, Minifloat::F16),
        ScaleDtype::UE4M3 => widen(bits, Minifloat::E4M3),
        ScaleDtype::UE8M0 => {
            let byte = bits & 0xff;
            f32::reinterpret((byte << 23) | (u32::cast_from(byte == 0 || byte == 0xff) << 22))
        }
    }
}

/// The `width` bits from `shift` up, in two's complement.
#[cube]
pub fn signed_field(word: u32, shift: u32, #[comptime] width: u32) -> f32 {
    let half = comptime!(1u32 << (width - 1));
    unsigned_level(((word >> shift) & comptime!(2 * half - 1)) ^ half, half)
}

/// `code - offset` without a conversion instruction, which GPUs run at a fraction of full rate.
#[cube]
pub fn unsigned_level(code: u32, #[comptime] offset: u32) -> f32 {
    f32::reinterpret(code | 0x4b00_0000) - comptime!((8_388_608 + offset) as f32)
}

/// The word that holds a byte, with that byte lowest.
#[cube]
pub fn bytes_at(words: &[u32], first_word: usize, byte: usize) -> u32 {
    words[first_word + byte / 4] >> (u32::cast_from(byte % 4) * 8)
}

#[cube]
pub fn float_at(
    words: &[u32],
    first_word: usize,
    index: usize,
    #[comptime] dtype: ScaleDtype,
) -> f32 {
    let size = comptime!(burn_std::quantization::scale_size(dtype));
    widen_scale(bytes_at(words, first_word, index * size), dtype)
}
