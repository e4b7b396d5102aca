//! Which values a format can hold.

use super::{FamilyFormat, Format, with_family};
use crate::{Error, Result};

impl Format {
    /// Whether floats can be encoded in it. The others can only be read.
    pub fn can_encode(self) -> bool {
        self.limit().is_ok()
    }

    #[doc(hidden)]
    pub fn check_encodable(self) -> Result<()> {
        self.limit().map(drop)
    }

    /// The largest magnitude that can be encoded, and the number type that sets it.
    #[doc(hidden)]
    pub fn limit(self) -> Result<(f32, &'static str)> {
        let limit = with_family!(Family: self.family(), format => format.limit());
        limit.ok_or(Error::NoEncoder { format: self })
    }

    /// Refuses the first of `values` that the format cannot hold. They start at row-major index
    /// `first` of a tensor.
    #[doc(hidden)]
    pub fn check_values(self, values: &[f32], first: usize, shape: &[usize]) -> Result<()> {
        let (limit, scale_type) = self.limit()?;
        let fits = |value: &f32| value.abs() <= limit;
        // Folding without an early exit vectorizes.
        if values.iter().fold(true, |all, value| all & fits(value)) {
            return Ok(());
        }
        let fitting = values.iter().take_while(|value| fits(value)).count();
        let (value, mut index) = (values[fitting], first + fitting);
        let mut position = vec![0; shape.len()];
        for (at, len) in position.iter_mut().zip(shape).rev() {
            (*at, index) = (index % len, index / len);
        }
        Err(match value.is_finite() {
            true => Error::TooLarge { position, value, limit, format: self, scale_type },
            false => Error::NotFinite { position, value },
        })
    }
}

#[doc(hidden)]
impl Format {
    /// Whether its blocks' scales span too little to hold a layer's weights on their own.
    pub fn wants_tensor_scale(self) -> bool {
        self == Self::NVFP4
    }

    /// Whether a tensor with this `peak` would lose precision without such a scale.
    pub fn needs_tensor_scale(self, peak: f32) -> bool {
        self.wants_tensor_scale() && peak.is_normal() && peak < 1.0 / 16.0
    }

    /// The scale under which a tensor's `peak` nearly reaches the limit. It is a power of two, so it
    /// rounds nothing itself. A peak that is zero or not finite has none.
    pub fn tensor_scale(self, peak: f32) -> f32 {
        match self.limit() {
            Ok((limit, _)) if peak.is_normal() => {
                let ratio = (peak / limit).max(f32::MIN_POSITIVE);
                f32::from_bits((ratio.to_bits() >> 23).wrapping_add(1) << 23)
            }
            _ => 1.0,
        }
    }
}
