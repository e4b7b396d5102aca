//! Many float products, as attention makes them: one or two for each head of each sequence.
//!
//! ```text
//! for each block of the left rows of each matrix, on any thread:
//!     lay the right matrix out in columns, unless this thread has just done so
//!     scores = steps(block · right)
//!     out = scores, or else steps(scores · values)
//! ```
//!
//! Only a block of the scores is ever in memory, and the result has the bits of two separate products.

use bytemuck::{cast_slice, cast_slice_mut};

use super::strided::Matrix;
use super::{BAND, Block, Columns, Program, Run, Steps, Strided};
use crate::cpu::float::Vector;
use crate::cpu::isa::AnyIsa;
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::LANES;

/// The rows of a block, which share each load of the right matrix.
const ROWS: usize = 4 * BAND;

/// The operands have the same leading axes and no empty one, and `left` has contiguous rows.
pub struct Products<'a> {
    pub left: Strided<'a, f32>,
    pub right: Strided<'a, f32>,
    pub steps: Steps<'a>,
    /// A second right operand, and the steps after its product.
    pub then: Option<(Strided<'a, f32>, Steps<'a>)>,
    /// With this, row `i` of a matrix has only the scores up to `i` plus it. That needs a second product.
    pub causal: Option<isize>,
}

/// A right operand as a thread has it.
#[derive(Default)]
struct Right {
    columns: Columns,
    /// The address of the matrix that is laid out.
    source: usize,
    sums: Vec<Vector>,
}

impl Right {
    /// The first `cols` columns of the product with the rows at `starts`, each padded to whole vectors.
    fn multiply(
        &mut self,
        isa: AnyIsa,
        matrix: Matrix<'_, f32>,
        (values, starts): (&[f32], &[usize]),
        [depth, cols]: [usize; 2],
    ) -> &mut [f32] {
        if core::mem::replace(&mut self.source, matrix.values.as_ptr().addr()) != self.source {
            self.columns.fill(isa, matrix);
        }
        let runs = Run::join([Run { at: 0, len: depth }]);
        cast_slice_mut(self.columns.multiply(
            isa,
            (values, starts, &runs),
            0..cols.div_ceil(LANES),
            &mut self.sums,
        ))
    }
}

fn block_of(padded: &mut [f32], first: usize, cols: usize) -> Block<'_> {
    let rows = padded.chunks_exact_mut(cols.next_multiple_of(LANES)).map(|row| &mut row[..cols]);
    Block { rows: rows.collect(), corner: [first, 0] }
}

impl Products<'_> {
    pub fn run(&self, isa: AnyIsa, out: &mut [f32]) {
        let ([rows, depth], [_, keys]) = (self.left.matrix(0).dims, self.right.matrix(0).dims);
        let cols = out.len() / self.left.matrices() / rows;
        let program = Program::new(&self.steps, keys);
        let then = self.then.as_ref().map(|(values, steps)| (values, Program::new(steps, cols)));
        let threads = threads_for((out.len() / cols * keys).saturating_mul(depth + cols));
        // Short sequences are not worth cutting up.
        let height = if rows * keys <= 4 * 1024 { rows } else { ROWS };
        let scratch = <[Right; 2]>::default;
        for_each_patch(
            out,
            rows * cols,
            [1, height * cols],
            threads,
            scratch,
            |[right, second], mut patch| {
                let (index, first) = (patch.rows().start, patch.cols().start / cols);
                let (left, own) = (self.left.matrix(index), first..patch.cols().end / cols);
                let visible = |row: usize| {
                    self.causal
                        .map_or(keys, |offset| (row + 1).saturating_add_signed(offset).min(keys))
                };
                let seen = visible(own.end - 1).max(1);
                let starts = Vec::from_iter(own.clone().map(|row| row * left.strides[0]));
                let mut sums = right.multiply(
                    isa,
                    self.right.matrix(index),
                    (left.values, &starts),
                    [depth, seen],
                );
                let mut block = block_of(sums, index * rows + first, seen);
                if self.causal.is_some() {
                    // The steps see a row's own scores alone.
                    for (row, scores) in own.clone().zip(&mut block.rows) {
                        let (own, hidden) = core::mem::take(scores).split_at_mut(visible(row));
                        hidden.fill(0.0);
                        *scores = own;
                    }
                }
                program.apply(isa, &mut block);
                if let Some((values, program)) = &then {
                    let starts = Vec::from_iter(
                        (0..own.len()).map(|row| row * seen.next_multiple_of(LANES)),
                    );
                    sums = second.multiply(
                        isa,
                        values.matrix(index),
                        (cast_slice(sums), &starts),
                        [seen, cols],
                    );
                    program.apply(isa, &mut block_of(sums, index * rows + first, cols));
                }
                for (out, sums) in patch
                    .row_mut(index)
                    .chunks_exact_mut(cols)
                    .zip(sums.chunks_exact(cols.next_multiple_of(LANES)))
                {
                    out.copy_from_slice(&sums[..cols]);
                }
            },
        );
    }
}
