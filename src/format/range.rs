//! Which values a format can hold.

use super::{Family, Format, PlainCodec, scheme::Coding, with_plain_codec};
use crate::{Error, Result};

impl Format {
    /// The largest magnitude that can be encoded, and the number type that sets it.
    pub(crate) fn limit(self) -> (f32, &'static str) {
        match self.family() {
            Family::Tiled(format) => format.spec().limit(),
            Family::Coded(_) => (0.0, "no encoder"),
            // Sums of a scale and an offset must stay finite too.
            Family::Absmax(_) => (f32::MAX / 8.0, "f32 scales"),
            Family::Plain(format) => with_plain_codec!(format, C => (C::LIMIT, C::NUMBERS)),
            Family::Scheme(scheme) => Coding::of(&scheme).limit(),
        }
    }

    /// Refuses the first of `values` that the format cannot hold. They start at row-major index
    /// `first` of a tensor.
    pub(crate) fn check_values(self, values: &[f32], first: usize, shape: &[usize]) -> Result<()> {
        let (limit, scale_type) = self.limit();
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
