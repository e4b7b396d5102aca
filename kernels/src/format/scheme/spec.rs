//! What the codes and scales of Burn's `QuantScheme` mean.

use burn_std::quantization::{QuantMode, QuantStore, global_scale_dtype, quantizable, scale_size};
use burn_std::{e2m1, e4m3, e5m2, ue8m0};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{QuantScheme, QuantValue, ScaleDtype};
use crate::format::block::search::low_byte;
use crate::{Error, Result};

/// Refuses a scheme that no tensor can have or, given a rank, no tensor of that rank.
pub fn check(scheme: &QuantScheme, rank: Option<usize>) -> Result<()> {
    let block = scheme.block_size().map_or(Vec::new(), |block| block.to_vec());
    let problem = match (rank, scheme.store) {
        _ if scheme.mode != QuantMode::Symmetric => {
            "it names a lookup table that it does not carry".to_owned()
        }
        _ if !quantizable(scheme) => {
            "two levels need F16 or UE4M3 block scales under an F32 scale".to_owned()
        }
        _ if block.contains(&0) => "its block is empty".to_owned(),
        (Some(rank), _) if block.len() > rank => {
            format!("its block has {} axes, and the tensor {rank}", block.len())
        }
        (Some(rank), QuantStore::PackedU32(axis) | QuantStore::PackedNative(axis))
            if axis >= rank.max(1) =>
        {
            format!(
                "its packed axis, {axis} from the innermost, is beyond the tensor's rank of {rank}"
            )
        }
        _ => return Ok(()),
    };
    Err(Error::InvalidScheme { scheme: *scheme, problem })
}

/// The parts of a scheme that give numbers their meaning: a value is `global * scale * level(code)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SchemeSpec {
    pub value: QuantValue,
    pub scale: ScaleDtype,
    pub two_level: bool,
}

impl SchemeSpec {
    pub fn of(scheme: &QuantScheme) -> Self {
        Self {
            value: scheme.value,
            scale: scheme.scale_dtype(),
            two_level: global_scale_dtype(scheme).is_some(),
        }
    }

    #[inline]
    pub fn bits(&self) -> usize {
        match self.value {
            QuantValue::Q2F | QuantValue::Q2S => 2,
            QuantValue::Q4F | QuantValue::Q4S | QuantValue::E2M1 => 4,
            _ => 8,
        }
    }

    /// A code as Burn hands it out: integers sign-extended, floats as their bits.
    #[inline]
    pub fn widen(&self, code: u8) -> i8 {
        let spare = if self.value == QuantValue::E2M1 { 0 } else { 8 - self.bits() };
        (code << spare) as i8 >> spare
    }

    #[inline]
    pub fn narrow(&self, code: i8) -> u8 {
        code as u8 & (0xff >> (8 - self.bits()))
    }

    /// The level of every code.
    pub fn levels(&self) -> &'static [f32; 256] {
        use std::sync::OnceLock;
        static TABLES: [OnceLock<[f32; 256]>; 16] = [const { OnceLock::new() }; 16];
        TABLES[self.value as usize].get_or_init(|| {
            core::array::from_fn(|code| match self.value {
                QuantValue::E4M3 => e4m3::from_bits(code as u8).to_f32(),
                QuantValue::E5M2 => e5m2::from_bits(code as u8).to_f32(),
                QuantValue::E2M1 => e2m1::from_bits(code as u8 % 16).to_f32(),
                _ => self.widen(code as u8).into(),
            })
        })
    }

    /// The nearest finite code to each value, ties to even. Under a scale of zero or NaN it is zero.
    pub fn encode(&self, values: &[f32], scale: f32, codes: &mut [u8]) {
        if scale == 0.0 || scale.is_nan() {
            return codes.fill(0);
        }
        let (low, high) = self.value.range();
        let pairs =
            codes.iter_mut().zip(values.iter().map(|value| (value / scale).clamp(low, high)));
        match self.value {
            QuantValue::E4M3 => {
                pairs.for_each(|(code, level)| *code = e4m3::from_f32(level).to_bits())
            }
            QuantValue::E5M2 => {
                pairs.for_each(|(code, level)| *code = e5m2::from_f32(level).to_bits())
            }
            QuantValue::E2M1 => {
                pairs.for_each(|(code, level)| *code = e2m1::from_f32(level).to_bits())
            }
            _ => pairs.for_each(|(code, level)| *code = self.narrow(low_byte(level) as i8)),
        }
        if (low * scale).is_infinite() {
            for code in codes {
                if (self.levels()[usize::from(*code)] * scale).is_infinite() {
                    *code = self.toward_zero(*code);
                }
            }
        }
    }

    /// The code of the next smaller magnitude.
    fn toward_zero(&self, code: u8) -> u8 {
        match self.value.is_float() {
            true => code - 1,
            false => self.narrow(self.widen(code) - self.widen(code).signum()),
        }
    }

    #[inline]
    pub fn scale_bytes(&self) -> usize {
        scale_size(self.scale)
    }

    /// Reads `out.len()` scales from the start of `bytes`, which is aligned for them.
    #[inline(always)]
    pub fn read_scales(&self, bytes: &[u8], out: &mut [f32]) {
        let len = out.len();
        match self.scale {
            ScaleDtype::F32 => out.copy_from_slice(bytemuck::cast_slice(&bytes[..4 * len])),
            ScaleDtype::F16 => {
                bytemuck::cast_slice::<_, f16>(&bytes[..2 * len]).convert_to_f32_slice(out)
            }
            ScaleDtype::BF16 => {
                bytemuck::cast_slice::<_, bf16>(&bytes[..2 * len]).convert_to_f32_slice(out)
            }
            ScaleDtype::UE4M3 => {
                let levels = Self { value: QuantValue::E4M3, ..*self }.levels();
                out.iter_mut()
                    .zip(bytes)
                    .for_each(|(scale, &byte)| *scale = levels[usize::from(byte)]);
            }
            ScaleDtype::UE8M0 => {
                out.iter_mut()
                    .zip(bytes)
                    .for_each(|(scale, &byte)| *scale = ue8m0::from_bits(byte).to_f32());
            }
        }
    }

    /// Writes a scale that the type holds exactly.
    pub fn write_scale(&self, scale: f32, bytes: &mut [u8]) {
        match self.scale {
            ScaleDtype::F32 => bytes.copy_from_slice(&scale.to_le_bytes()),
            ScaleDtype::F16 => bytes.copy_from_slice(&f16::from_f32(scale).to_le_bytes()),
            ScaleDtype::BF16 => bytes.copy_from_slice(&bf16::from_f32(scale).to_le_bytes()),
            ScaleDtype::UE4M3 => bytes[0] = e4m3::from_f32(scale).to_bits(),
            ScaleDtype::UE8M0 => bytes[0] = ue8m0::from_f32(scale).to_bits(),
        }
    }

    /// The largest magnitude that the scales reach, and their type as an error names it.
    pub fn limit(&self) -> (f32, &'static str) {
        let (low, high) = self.value.range();
        let largest = if self.two_level { f32::MAX } else { self.scale.max_representable() };
        let name = match self.scale {
            ScaleDtype::F32 => "f32 scales",
            ScaleDtype::F16 => "f16 scales",
            ScaleDtype::BF16 => "bf16 scales",
            ScaleDtype::UE4M3 => "ue4m3 scales",
            ScaleDtype::UE8M0 => "ue8m0 scales",
        };
        // A scale rounds up, and a level times it must stay finite.
        ((largest * ((high - low) / 2.0)).min(f32::MAX / 4.0), name)
    }
}

/// The most that a global scale is made to reach, so that it times a block's scale stays finite.
pub const GLOBAL_REACH: f32 = f32::MAX.next_down().next_down();

/// A scale as it is stored: rounded up to its type, and never zero. NaN marks a block that held a
/// value that is not finite.
pub fn stored_scale(scale: f32, dtype: ScaleDtype) -> f32 {
    match scale {
        _ if !scale.is_finite() => f32::NAN,
        ..=0.0 => dtype.round_up(f32::MIN_POSITIVE),
        _ => dtype.round_up(scale),
    }
}
