//! What a client asks of a server, beside Burn's own ops.
//!
//! All are one custom op of Burn's, whose scalars are the request in CBOR.
// Only this repository's tests can name it.
#![allow(missing_docs)]

use burn::backend::DType;
use burn::backend::ir::ScalarIr;
use burn_quant_kernels::cpu::Measures;
use burn_quant_kernels::format::scheme::Transfer;
use burn_quant_kernels::format::{Product, SchemeLayout, SentLayout};

use crate::{Error, Result};

pub const OP: &str = "burn-quant";

/// Layouts in memory change between releases, so both ends must be of one.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

pub fn release_digest() -> u32 {
    crc32fast::hash(RELEASE.as_bytes())
}

/// The tensors that each takes are those of its op in `PackedOps`.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub enum Request {
    /// Gives the server's `release_digest`.
    Greet,
    /// Takes words, and gives a weight for products. It keeps its layout and all that those learn of it.
    Hold(SentLayout, Option<Measures>),
    /// Takes the input and such a weight.
    Matmul(Product),
    /// With the type of the values, or none for their scales.
    Decode(SentLayout, Option<DType>),
    Rows(SentLayout, Option<DType>),
    Global(SchemeLayout),
    Transfer(Box<Transfer>),
    Encode(SchemeLayout, bool),
    EncodeGiven(SchemeLayout),
    EncodeMoved(SchemeLayout),
}

impl Request {
    pub fn to_scalars(&self) -> Vec<ScalarIr> {
        let mut bytes = Vec::new();
        ciborium::into_writer(self, &mut bytes).expect("a vector takes any bytes");
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        bytes.as_chunks().0.iter().map(|&word| ScalarIr::UInt(u64::from_le_bytes(word))).collect()
    }

    pub fn from_scalars(scalars: &[ScalarIr]) -> Result<Self> {
        let word =
            |scalar: &ScalarIr| if let ScalarIr::UInt(word) = *scalar { word } else { u64::MAX };
        let bytes = Vec::from_iter(scalars.iter().map(word).flat_map(u64::to_le_bytes));
        ciborium::from_reader(&bytes[..])
            .map_err(|cause| Error::Remote(format!("a request cannot be read: {cause}")))
    }
}
