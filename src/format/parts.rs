//! A grid's contents as Burn's `TensorData` holds them. Burn's own code packs those bytes.

use burn_std::quantization::QuantizedBytes;
use burn_std::{Bytes, TensorData};

use super::Grid;
use crate::{Error, Result};

/// A view's codes and scales apart, each in row-major order.
pub struct Parts {
    /// One to a byte, as Burn hands them out.
    pub codes: Vec<i8>,
    pub scales: Vec<f32>,
    pub global: f32,
}

impl Parts {
    /// `bytes` has the length that the grid's scheme and shape call for.
    pub fn read(grid: &Grid, bytes: &[u8]) -> Result<Self> {
        let bytes = Bytes::from_bytes_vec(bytes.to_vec());
        let (codes, scales) =
            QuantizedBytes { bytes, scheme: grid.scheme, shape: grid.dims().into() }.into_vec_i8();
        // A store with a byte for each narrow code has room for codes that do not exist.
        let coding = grid.coding();
        if let Some(code) = codes.iter().find(|&&code| coding.widen(coding.narrow(code)) != code) {
            return Err(Error::InvalidData(format!(
                "the data holds {code}, which is no {:?} code",
                coding.value
            )));
        }
        Ok(Self { codes, scales: scales.block, global: scales.global.unwrap_or(1.0) })
    }

    pub fn check_finite(&self, grid: &Grid) -> Result<()> {
        let levels = grid.coding().levels();
        let finite = self.codes.iter().all(|&code| levels[usize::from(code as u8)].is_finite())
            && self.scales.iter().all(|scale| (self.global * scale).is_finite());
        finite.then_some(()).ok_or_else(|| {
            Error::InvalidData(
                "the data holds a NaN or an infinity among its codes or scales".to_owned(),
            )
        })
    }

    pub fn into_data(self, grid: &Grid) -> TensorData {
        let global = grid.coding().two_level.then_some(self.global);
        TensorData::quantized(self.codes, grid.dims(), grid.scheme, &self.scales, global)
    }
}
