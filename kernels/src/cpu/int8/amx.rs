//! The integer kernel on AMX, for sixteen rows at a time. It gives the bits that `sums.rs` gives.
//!
//! ```text
//! for each span of 32 steps, and each tile of the pair:
//!     unpack it into a panel
//!     for each stack of rows, and each step of the span:
//!         start the unit on this step
//!         meanwhile, totals[row] += the last step's sums * weight scales * the row's scale
//! ```
//!
//! The scales change with every step, so its sums must go through memory. That takes longer than the
//! product, and leaves the unit twice as fast as VNNI. With two groups a step it would gain nothing.

use core::arch::x86_64::__m512;

use bytemuck::{Zeroable, cast_ref};

use super::Pair;
use super::panel::Unpacked;
use super::plan::{bias, sums_are_floats};
use super::stacks::Stack;
use super::stream::Job;
use super::sums::{SPAN, add_to};
use crate::cpu::float::Vector;
use crate::cpu::isa::amx::{Amx, Sums};
use crate::cpu::isa::avx512::Avx512;
use crate::cpu::isa::avx512_vnni::Avx512Vnni;
use crate::cpu::isa::{Isa, STACK};
use crate::cpu::unpack::{Prefetcher, StepOf};
use crate::format::{Described, Spec};

pub type ByAmx = fn(&Job<'_>, Amx, &[Stack], &mut Vec<Vector>, &mut [[Pair; STACK]]);

/// The unit takes signed levels. Only a minimum has the bias of `sums.rs` in its rounding.
const fn kept_bias(spec: &Spec) -> u8 {
    if spec.minimum { bias::<Avx512Vnni>(spec) } else { 0 }
}

impl Job<'_> {
    /// Multiplies a stack of rows for each of `outs`, from the first of `stacks` on.
    pub fn by_amx<C: Described>(
        &self,
        amx: Amx,
        stacks: &[Stack],
        scratch: &mut Vec<Vector>,
        outs: &mut [[Pair; STACK]],
    ) {
        let (isa, len, panel) = (amx.0, self.steps_per_row, Unpacked::panel(scratch));
        let bias = const { kept_bias(&C::SPEC) };
        let (count, mut buffers) = (outs.len(), [Sums::zeroed(); 2]);
        isa.run(
            #[inline(always)]
            || {
                // SAFETY: nothing below makes another.
                let mut unit = unsafe { amx.unit() };
                let [mut earlier, mut later] = buffers.each_mut();
                for (span, first) in (0..len).step_by(SPAN).enumerate() {
                    let panel = &mut panel[..SPAN.min(len - first)];
                    for (index, tile) in self.tiles.iter().enumerate() {
                        for (unpacked, step) in panel.iter_mut().zip(first..) {
                            unpacked.fill(isa, StepOf::<C>::new(tile, step), bias);
                        }
                        let mut prefetcher =
                            Prefetcher::<C>::new(tile, self.ahead, count).skip(first * count);
                        for (stacks, out) in stacks.chunks_exact(len).zip(&mut *outs) {
                            let stacks = &stacks[first..][..panel.len()];
                            let (mut totals, end) = ([[isa.splat(0.0)]; STACK], panel.len());
                            for at in 0..end + 1 {
                                if at < end {
                                    let levels = cast_ref(&panel[at].levels);
                                    unit.start(&stacks[at].bytes, levels, bias > 0);
                                    prefetcher.request(isa);
                                }
                                if at > 0 {
                                    let step = (&stacks[at - 1], &panel[at - 1]);
                                    add_scaled::<C>(isa, earlier, step, &mut totals);
                                }
                                if at < end {
                                    unit.finish(later);
                                    core::mem::swap(&mut earlier, &mut later);
                                }
                            }
                            add_to(isa, out, index, span, totals);
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn add_scaled<C: Described>(
    isa: Avx512,
    sums: &Sums,
    (stack, step): (&Stack, &Unpacked),
    totals: &mut [[__m512; 1]; STACK],
) {
    let (scale, mut minimum) = (isa.load(&step.scales[0].0), isa.load(&step.minimums[0].0));
    if let bias @ 1.. = const { kept_bias(&C::SPEC) } {
        minimum = isa.mul_add(scale, isa.splat(bias.into()), minimum);
    }
    for (row, [total]) in totals.iter_mut().enumerate() {
        let sum = isa.to_float(isa.load_int(&sums.0[row]));
        let row_scale = isa.splat(stack.scales[row]);
        *total = match const { sums_are_floats::<Avx512Vnni>(&C::SPEC) } {
            true => isa.mul_add(isa.mul(sum, scale), row_scale, *total),
            false => isa.mul_add(sum, isa.mul(scale, row_scale), *total),
        };
        if C::SPEC.minimum {
            *total = isa.mul_add(minimum, isa.splat(f32::from_bits(stack.terms[row])), *total);
        }
    }
}
