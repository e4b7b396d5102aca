//! Burn's own `QuantScheme`s, whose blocks may run along any axes.
//!
//! Their meaning and the bytes of their `TensorData` are defined by `burn-std` and `cubecl-common`.

mod layout;
mod parts;
mod spec;
mod transfer;

pub use burn_std::quantization::{QuantScheme, QuantValue, ScaleDtype};
pub use layout::{Axis, CODES_PADDED_TO, Place, SchemeLayout, locate_code, swap_order};
pub use parts::Parts;
pub use spec::{GLOBAL_REACH, SchemeSpec, check, stored_scale};
pub use transfer::{Gather, Picks, Transfer, Walk};

use super::FamilyFormat;
use crate::Result;

impl FamilyFormat for QuantScheme {
    type Layout = SchemeLayout;

    fn layout(self, shape: &[usize]) -> Result<SchemeLayout> {
        SchemeLayout::new(&self, shape)
    }

    fn bits_per_weight(self) -> f64 {
        let scale_bits = 8.0 * SchemeSpec::of(&self).scale_bytes() as f64;
        let shared =
            self.block_size().map_or(0.0, |block| scale_bits / block.num_elements() as f64);
        self.size_bits_value() as f64 + shared
    }

    fn limit(self) -> Option<(f32, &'static str)> {
        Some(SchemeSpec::of(&self).limit())
    }

    fn row_block(self) -> Option<usize> {
        None
    }
}
