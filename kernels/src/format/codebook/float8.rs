//! The 8-bit floats of the Open Compute Project, and their `FNUZ` kin, as tables of bf16.

use half::bf16;

type Table = [u8; 512];

pub const E4M3: Table = table(3, 7, Special::Top);
pub const E5M2: Table = table(2, 15, Special::Ieee);
pub const E4M3FNUZ: Table = table(3, 8, Special::NegativeZero);
pub const E5M2FNUZ: Table = table(2, 16, Special::NegativeZero);
pub const E8M0: Table = table(0, 127, Special::Unsigned);

/// Which bytes are not finite.
#[derive(Clone, Copy)]
enum Special {
    /// The largest magnitude.
    Top,
    /// All with the largest exponent.
    Ieee,
    NegativeZero,
    /// The largest byte. There is no sign, and no zero.
    Unsigned,
}

const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

const fn table(mantissa_bits: i32, bias: i32, special: Special) -> Table {
    let (mut table, mut byte, one) = ([0; 512], 0, 1 << mantissa_bits);
    while byte < 256 {
        let (exponent, mantissa) = ((byte & 0x7f) / one, byte % one);
        let size = match exponent {
            0 => mantissa as f64 * power_of_two(1 - bias - mantissa_bits),
            _ => (one + mantissa) as f64 * power_of_two(exponent - bias - mantissa_bits),
        };
        let value = match (special, byte) {
            (Special::Top, 0x7f | 0xff)
            | (Special::Ieee, 0x7c..0x80 | 0xfc..)
            | (Special::NegativeZero, 0x80)
            | (Special::Unsigned, 0xff) => f64::NAN,
            (Special::Unsigned, _) => power_of_two(byte - bias),
            (_, 0x80..) => -size,
            _ => size,
        };
        let at = 2 * byte as usize;
        [table[at], table[at + 1]] = bf16::from_f64_const(value).to_le_bytes();
        byte += 1;
    }
    table
}

#[inline(always)]
pub fn value(table: &[u8], byte: u8) -> f32 {
    bf16::from_le_bytes(table.as_chunks().0[usize::from(byte)]).to_f32()
}
