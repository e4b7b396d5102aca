//! The formats that are only read: codebooks, ternary digits, one or two bits, and 8-bit floats.
//!
//! GGUF's are defined by ggml's `ggml-common.h` and `ggml-quants.c` (<https://github.com/ggml-org/ggml>).
//! E4M3 and E5M2 are from "FP8 Formats for Deep Learning" (arXiv 2209.05433), and their `FNUZ`
//! variants from "8-bit Numerical Formats for Deep Neural Networks" (arXiv 2206.02915).

pub mod codecs;
mod float8;
mod layout;
pub mod spec;

pub use layout::CodebookLayout;

use self::spec::{CodebookCodec, CodebookSpec};
use super::{CodebookFormat, FamilyFormat, with_codebook_codec};
use crate::Result;

impl CodebookFormat {
    pub fn spec(self) -> CodebookSpec {
        with_codebook_codec!(self, C => C::SPEC)
    }
}

impl FamilyFormat for CodebookFormat {
    type Layout = CodebookLayout;

    fn layout(self, shape: &[usize]) -> Result<CodebookLayout> {
        Ok(CodebookLayout::new(self, shape))
    }

    fn bits_per_weight(self) -> f64 {
        8.0 * self.spec().bytes as f64 / self.spec().block as f64
    }

    fn limit(self) -> Option<(f32, &'static str)> {
        None
    }

    fn row_block(self) -> Option<usize> {
        Some(self.spec().block)
    }
}
