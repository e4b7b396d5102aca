//! Unpacks a span of a tile once, into the level 1 cache, for many short bands.
//!
//! ```text
//! for each span of 32 steps, and each tile of the pair:
//!     unpack it into a panel: a byte for each level, a float for each scale
//!     for each band: multiply by the panel, and add to the band's outputs
//! ```

use core::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_ref, cast_slice_mut};

use super::Pair;

use super::plan::Plan;
use super::stream::Job;
use super::sums::{Operand, SPAN, add_to, multiply};
use crate::cpu::float::Vector;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::known::HasSpec;
use crate::cpu::unpack::{Prefetcher, QUADS, StepOf, TileStep, unroll};
use crate::format::{Described, STEP};

/// A step of a tile, with a byte for each level and a float for each scale.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Unpacked {
    pub levels: [Vector; QUADS],
    pub scales: [Vector; 2],
    pub minimums: [Vector; 2],
}

impl Unpacked {
    /// Room for a span.
    pub fn panel(scratch: &mut Vec<Vector>) -> &mut [Self] {
        scratch.resize(SPAN * size_of::<Self>() / size_of::<Vector>(), Vector::zeroed());
        cast_slice_mut(scratch)
    }

    #[inline(always)]
    pub fn fill<I: Isa>(&mut self, isa: I, step: TileStep<'_, impl HasSpec>, bias: u8) {
        unroll!(I, quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            self.levels[quad] = cast(isa.store_int(step.levels(isa, quad, bias)));
        });
        for group in 0..STEP / step.spec.group {
            self.scales[group].0 = isa.store(step.scale(isa, group));
            if step.spec.minimum {
                self.minimums[group].0 = isa.store(step.minimum(isa, group));
            }
        }
    }
}

impl<I: Isa> Operand<I> for &Unpacked {
    #[inline(always)]
    fn levels(&mut self, isa: I, quad: usize, _: u8) -> I::Int {
        isa.load_int(cast_ref(&self.levels[quad]))
    }

    #[inline(always)]
    fn scale(&self, isa: I, group: usize) -> I::Float {
        isa.load(&self.scales[group].0)
    }

    #[inline(always)]
    fn minimum(&self, isa: I, group: usize) -> I::Float {
        isa.load(&self.minimums[group].0)
    }
}

impl Job<'_> {
    /// Multiplies `rows`, which are whole bands of `ROWS`.
    pub fn by_panel<D: Dots, C: Described, const ROWS: usize>(
        &self,
        dots: D,
        rows: Range<usize>,
        scratch: &mut Vec<Vector>,
        out: &mut [Pair],
    ) {
        let (isa, len, panel) = (dots.isa(), self.steps_per_row, Unpacked::panel(scratch));
        let inputs = self.steps[rows.start * len..rows.end * len].as_chunks::<ROWS>().0;
        let outs = out[..rows.len()].as_chunks_mut::<ROWS>().0;
        let bands = outs.len();
        for (span, first) in (0..len).step_by(SPAN).enumerate() {
            let steps = first..len.min(first + SPAN);
            let panel = &mut panel[..steps.len()];
            for (index, tile) in self.tiles.iter().enumerate() {
                dots.run_dots(
                    #[inline(always)]
                    || {
                        for (unpacked, step) in panel.iter_mut().zip(steps.clone()) {
                            unpacked.fill(isa, StepOf::<C>::new(tile, step), Plan::<D, C>::BIAS);
                        }
                        let mut prefetcher =
                            Prefetcher::<C>::new(tile, self.ahead, bands).skip(first * bands);
                        for (input, out) in inputs.chunks_exact(len).zip(&mut *outs) {
                            let totals = multiply::<D, C, _, ROWS, 1>(
                                dots,
                                &input[first..][..panel.len()],
                                #[inline(always)]
                                |step| {
                                    prefetcher.request(isa);
                                    [&panel[step]]
                                },
                            );
                            add_to(isa, out, index, span, totals);
                        }
                    },
                );
            }
        }
    }
}
