//! How codebook formats lie in memory: as in a file, with the codebook behind them for GPUs to read.

use super::float8;
use super::spec::{CodebookCodec, Codes};
use crate::format::{CodebookFormat, FamilyLayout, MatrixLayout, STEP, with_codebook_codec};

pub type CodebookLayout = MatrixLayout<CodebookFormat>;

impl FamilyLayout for CodebookLayout {
    fn memory_bytes(&self) -> usize {
        self.codebook_at() + self.format.spec().codebook().len()
    }

    fn file_bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }
}

impl CodebookLayout {
    pub fn row_bytes(&self) -> usize {
        let spec = self.format.spec();
        self.cols.div_ceil(spec.block) * spec.bytes
    }

    pub fn codebook_at(&self) -> usize {
        (self.stored_rows * self.row_bytes()).next_multiple_of(4)
    }

    /// Decodes part of a row, from a column that starts a step.
    pub fn decode(&self, bytes: &[u8], row: usize, first: usize, out: &mut [f32]) {
        let row = &bytes[(self.first_row + row) * self.row_bytes()..];
        with_codebook_codec!(self.format, C => decode_steps::<C>(row, first, out));
    }
}

fn decode_steps<C: CodebookCodec>(row: &[u8], first: usize, out: &mut [f32]) {
    if let Codes::Float(table) = C::SPEC.codes {
        let pairs = out.iter_mut().zip(&row[first..]);
        return pairs.for_each(|(out, &byte)| *out = float8::value(table, byte));
    }
    let mut step = [0.0; STEP];
    for (col, out) in (first..).step_by(STEP).zip(out.chunks_mut(STEP)) {
        C::SPEC.decode(
            &row[col / C::SPEC.block * C::SPEC.bytes..][..C::SPEC.bytes],
            col % C::SPEC.block / STEP * STEP,
            &mut step,
        );
        match out.first_chunk_mut() {
            Some(whole) => *whole = step,
            None => out.copy_from_slice(&step[..out.len()]),
        }
    }
}
