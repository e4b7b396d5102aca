//! Unpacks the weights in registers, once for each band. With few rows, memory sets the pace.

use super::Pair;
use super::activations::Step;
use super::sums::{SPAN, add_to, multiply};
use crate::cpu::bands::Band;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::unpack::{Prefetcher, StepOf};
use crate::format::{Described, STEP, Tile};

/// A pair of tiles, and the activations that they meet.
pub struct Job<'a> {
    pub tiles: [Tile<'a>; 2],
    pub steps: &'a [Step],
    pub steps_per_row: usize,
    /// As [`Weights::ahead`](super::Weights::ahead).
    pub ahead: (usize, usize),
}

/// A band's part in prefetching the next pair, which keeps the memory evenly busy.
#[derive(Clone, Copy)]
pub struct Turn {
    pub band: usize,
    pub bands: usize,
}

impl Job<'_> {
    pub fn stream<D: Dots, C: Described>(&self, dots: D, band: Band, turn: Turn, out: &mut [Pair]) {
        // The guards are constants, so that only the shapes of this set and format are compiled.
        match band.height {
            1 if const { D::Isa::VECTORS >= 8 } => self.pair::<D, C, 1, 2>(dots, band, turn, out),
            2 if const { D::Isa::VECTORS >= 32 } => self.pair::<D, C, 2, 2>(dots, band, turn, out),
            4 if const { D::Isa::VECTORS >= 32 } => self.pair::<D, C, 4, 2>(dots, band, turn, out),
            // Two tiles halve the loads of activations. Their totals leave the registers, which
            // only pays if they are touched once a step.
            8 if const { D::Isa::VECTORS >= 32 && C::SPEC.group == STEP } => {
                self.pair::<D, C, 8, 2>(dots, band, turn, out)
            }
            8 if const { D::Isa::VECTORS >= 32 && C::SPEC.group < STEP } => {
                self.pair::<D, C, 8, 1>(dots, band, turn, out)
            }
            1 if const { D::Isa::VECTORS < 8 } => self.pair::<D, C, 1, 1>(dots, band, turn, out),
            2 if const { D::Isa::VECTORS < 32 } => self.pair::<D, C, 2, 1>(dots, band, turn, out),
            4 if const { D::Isa::VECTORS < 32 && D::Isa::VECTORS >= 8 } => {
                self.pair::<D, C, 4, 1>(dots, band, turn, out)
            }
            height => unreachable!("no band has {height} rows"),
        }
    }

    fn pair<D: Dots, C: Described, const ROWS: usize, const WIDTH: usize>(
        &self,
        dots: D,
        band: Band,
        turn: Turn,
        out: &mut [Pair],
    ) {
        let input = band.of::<_, ROWS>(self.steps, self.steps_per_row);
        let out = out.first_chunk_mut::<ROWS>().expect("there is room for whole bands");
        let (isa, ahead, done) = (dots.isa(), self.ahead, turn.band * self.steps_per_row);
        for (index, &tiles) in self.tiles.as_chunks::<WIDTH>().0.iter().enumerate() {
            dots.run_dots(
                #[inline(always)]
                || {
                    let first = Prefetcher::<C>::new(&tiles[0], ahead, turn.bands).skip(done);
                    let mut prefetchers = [first; WIDTH];
                    for t in 1..WIDTH {
                        prefetchers[t] = Prefetcher::new(&tiles[t], ahead, turn.bands).skip(done);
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
                        add_to(isa, out, index * WIDTH, span, totals);
                    }
                },
            );
        }
    }
}
