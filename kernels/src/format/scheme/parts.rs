//! The contents of Burn's `TensorData`, as Burn's own code unpacks them.

use burn_std::Bytes;
use burn_std::quantization::QuantizedBytes;

use super::SchemeLayout;
use crate::{Error, Result};

/// A view's codes and scales apart, each in row-major order.
pub struct Parts {
    /// One to a byte, as Burn hands them out.
    pub codes: Vec<i8>,
    pub scales: Vec<f32>,
    pub global: f32,
}

impl Parts {
    /// `bytes` has the length that the layout's scheme and shape call for.
    pub fn read(layout: &SchemeLayout, bytes: &[u8]) -> Result<Self> {
        let bytes = Bytes::from_bytes_vec(bytes.to_vec());
        let (codes, scales) =
            QuantizedBytes { bytes, scheme: layout.scheme, shape: layout.dims().into() }
                .into_vec_i8();
        // A store with a byte for each narrow code has room for codes that do not exist.
        let spec = layout.spec();
        if let Some(code) = codes.iter().find(|&&code| spec.widen(spec.narrow(code)) != code) {
            return Err(Error::InvalidData(format!(
                "the data holds {code}, which is no {:?} code",
                spec.value
            )));
        }
        Ok(Self { codes, scales: scales.block, global: scales.global.unwrap_or(1.0) })
    }

    pub fn check_finite(&self, layout: &SchemeLayout) -> Result<()> {
        let levels = layout.spec().levels();
        let finite = self.codes.iter().all(|&code| levels[usize::from(code as u8)].is_finite())
            && self.scales.iter().all(|scale| (self.global * scale).is_finite());
        finite.then_some(()).ok_or_else(|| {
            Error::InvalidData(
                "the data holds a NaN or an infinity among its codes or scales".to_owned(),
            )
        })
    }
}
