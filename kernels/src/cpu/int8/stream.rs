//! Unpacks the weights in registers, once for each band. With few rows, memory sets the pace.
//!
//! ```text
//! for each band, and each span of 32 steps:
//!     for each step: prefetch a little of the next pair of tiles, unpack, multiply
//!     add the span's totals to the band's outputs
//! ```

use bytemuck::Zeroable;

use super::Pair;
use super::Step;
use super::plan::sum_registers;
use super::sums::{SPAN, add_to, multiply};
use crate::cpu::bands::Band;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::unpack::{Prefetcher, StepOf};
use crate::format::{Described, STEP, Spec, Tile};

/// A pair of tiles, and the activations that they meet.
pub struct Job<'a> {
    pub tiles: [Tile<'a>; 2],
    pub spec: &'a Spec,
    pub steps: &'a [Step],
    pub steps_per_row: usize,
    /// As [`Weights::ahead`](super::Weights::ahead).
    pub ahead: (usize, usize),
}

/// Bands of one height that follow each other.
#[derive(Clone, Copy)]
pub struct Run {
    pub first: Band,
    pub count: usize,
    /// The bands before these, and all that meet the pair. Each prefetches its share of the next
    /// pair, which keeps the memory evenly busy.
    pub before: usize,
    pub all: usize,
}

/// Takes the index of a band's first row, and its outputs.
pub type FinishBand<'a> = &'a mut dyn FnMut(usize, &mut [Pair]);

/// For eight rows, two tiles halve the loads of activations. Their totals leave the registers, which
/// only pays if they are touched once a step.
const fn takes_two_tiles<D: Dots>(spec: &Spec) -> bool {
    spec.group == STEP && sum_registers::<D>(spec) == 1
}

impl Job<'_> {
    pub fn stream<D: Dots, C: Described>(&self, dots: D, run: Run, finish: FinishBand<'_>) {
        // The guards are constants, so that only the shapes of this set and format are compiled.
        match run.first.height {
            1 if const { D::Isa::VECTORS >= 8 } => self.pair::<D, C, 1, 2>(dots, run, finish),
            2 if const { D::Isa::VECTORS >= 32 } => self.pair::<D, C, 2, 2>(dots, run, finish),
            4 if const { D::Isa::VECTORS >= 32 } => self.pair::<D, C, 4, 2>(dots, run, finish),
            8 if const { D::Isa::VECTORS >= 32 && takes_two_tiles::<D>(&C::SPEC) }
                && !dots.has_loads_to_spare() =>
            {
                self.pair::<D, C, 8, 2>(dots, run, finish)
            }
            8 if const { D::Isa::VECTORS >= 32 } => self.pair::<D, C, 8, 1>(dots, run, finish),
            1 if const { D::Isa::VECTORS < 8 } => self.pair::<D, C, 1, 1>(dots, run, finish),
            2 if const { D::Isa::VECTORS < 32 } => self.pair::<D, C, 2, 1>(dots, run, finish),
            4 if const { D::Isa::VECTORS < 32 && D::Isa::VECTORS >= 8 } => {
                self.pair::<D, C, 4, 1>(dots, run, finish)
            }
            height => unreachable!("no band has {height} rows"),
        }
    }

    fn pair<D: Dots, C: Described, const ROWS: usize, const WIDTH: usize>(
        &self,
        dots: D,
        run: Run,
        finish: FinishBand<'_>,
    ) {
        let (isa, len) = (dots.isa(), self.steps_per_row);
        let inputs = self.steps[run.first.first * len..][..run.count * ROWS * len].as_chunks().0;
        let starts = [
            Prefetcher::<C>::new(&self.tiles[0], self.ahead, run.all),
            Prefetcher::<C>::new(&self.tiles[1], self.ahead, run.all),
        ];
        let mut out = [Pair::zeroed(); ROWS];
        dots.run_dots(
            #[inline(always)]
            || {
                for (band, input) in inputs.chunks_exact(len).enumerate() {
                    for (index, &tiles) in self.tiles.as_chunks::<WIDTH>().0.iter().enumerate() {
                        let mut prefetchers = [starts[0]; WIDTH];
                        for t in 0..WIDTH {
                            prefetchers[t] =
                                starts[index * WIDTH + t].skip((run.before + band) * len);
                        }
                        for (span, input) in input.chunks(SPAN).enumerate() {
                            let totals = multiply::<D, C, _, ROWS, WIDTH>(
                                dots,
                                input,
                                #[inline(always)]
                                |step| {
                                    let step = span * SPAN + step;
                                    let mut steps = [StepOf::<C>::new(&tiles[0], step); WIDTH];
                                    for t in 0..WIDTH {
                                        steps[t] = StepOf::new(&tiles[t], step);
                                        prefetchers[t].request(isa);
                                    }
                                    steps
                                },
                            );
                            add_to(isa, &mut out, index * WIDTH, span, totals);
                        }
                    }
                    finish(run.first.first + band * ROWS, &mut out[..run.first.rows]);
                }
            },
        );
    }
}
