//! The integer kernel for a format that is only known at run time.
//!
//! It unpacks every span into a panel of signed levels. What is left of the format then is the
//! length of its groups, and whether it has minimums.

use core::array;
use core::ops::Range;

use super::Pair;
use super::Step;
use super::panel::Unpacked;
use super::stream::Job;
use super::sums::{SPAN, add_step, add_to};
use crate::cpu::bands::Band;
use crate::cpu::float::Vector;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::unpack::TileStep;
use crate::format::{Described, STEP, Spec};

/// What a panel of a format is.
pub const fn unpacked(spec: &Spec) -> Spec {
    Spec { group: spec.group, ..Spec::widened(8, spec.minimum) }
}

#[derive(Clone, Copy)]
struct Panel<const GROUP: usize, const MINIMUM: bool>;

impl<const GROUP: usize, const MINIMUM: bool> Described for Panel<GROUP, MINIMUM> {
    const SPEC: Spec = Spec { group: GROUP, ..Spec::widened(8, MINIMUM) };
}

/// For a set that adds no bias to its levels, and whose bands have two rows.
pub fn multiply_rows<D: Dots>(
    job: &Job<'_>,
    dots: D,
    rows: Range<usize>,
    scratch: &mut Vec<Vector>,
    out: &mut [Pair],
) {
    debug_assert!(D::WIDE_BIAS == 0 && D::Isa::VECTORS < 8);
    let add = match (job.spec.group, job.spec.minimum) {
        (STEP, false) => add_row::<D, Panel<STEP, false>>,
        (STEP, true) => add_row::<D, Panel<STEP, true>>,
        (_, false) => add_row::<D, Panel<{ STEP / 2 }, false>>,
        (_, true) => add_row::<D, Panel<{ STEP / 2 }, true>>,
    };
    let (len, panel) = (job.steps_per_row, Unpacked::panel(scratch));
    for (span, first) in (0..len).step_by(SPAN).enumerate() {
        let panel = &mut panel[..SPAN.min(len - first)];
        for (index, tile) in job.tiles.iter().enumerate() {
            for (unpacked, step) in panel.iter_mut().zip(first..) {
                unpacked.fill(dots.isa(), TileStep::of(job.spec, tile, step), 0);
            }
            for band in Band::over(rows.clone(), 2) {
                let steps = &job.steps[band.first * len + first * band.height..];
                for (row, out) in out[band.first - rows.start..][..band.rows].iter_mut().enumerate()
                {
                    add(dots, panel, (&steps[row..], band.height), (index, span), out);
                }
            }
        }
    }
}

/// Adds a span of one tile to the outputs of a row, whose steps lie `stride` apart.
fn add_row<D: Dots, C: Described>(
    dots: D,
    panel: &[Unpacked],
    (steps, stride): (&[Step], usize),
    (tile, span): (usize, usize),
    out: &mut Pair,
) {
    let mut totals = [[dots.isa().splat(0.0)]];
    for (unpacked, step) in panel.iter().zip(steps.iter().step_by(stride)) {
        add_step::<D, C, _, 1, 1>(dots, array::from_ref(step), [unpacked], &mut totals);
    }
    add_to(dots.isa(), array::from_mut(out), tile, span, totals);
}
