//! A convolution's weight, laid out for a CPU kernel.

use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::convolution::{Convolution, DepthwiseFilters, FloatFilters};
use burn_quant_kernels::cpu::rotated::{self, RotatedMatrix};
use burn_quant_kernels::format::rotated::{CHANNEL_UNIT, Rotated};
use burn_quant_kernels::format::{FamilyLayout, Line, Memo, RotatedLayout};

/// Whether integers save more time than rounding a pixel takes. The costs are those of AVX2.
fn pays_to_round([outputs, channels, taps]: [usize; 3]) -> bool {
    let (in_floats, in_integers) = (16 * channels, 7 * channels + 32);
    taps * outputs * in_floats.saturating_sub(in_integers) > 400 * (channels + 20)
}

/// How a weight is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Use {
    pub groups: usize,
    pub is_transposed: bool,
    pub allows_integers: bool,
}

pub enum Filters {
    Depthwise(DepthwiseFilters),
    Floats(FloatFilters),
    Rotated(RotatedLayout, Vec<Line>, Memo),
}

pub struct Prepared {
    pub used: Use,
    pub filters: Filters,
}

impl core::fmt::Debug for Prepared {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        self.used.fmt(f)
    }
}

/// Each matrix of `dims` among the values, turned.
fn turned(values: &[f32], [rows, cols]: [usize; 2]) -> Vec<f32> {
    let mut out = Vec::with_capacity(values.len());
    for matrix in values.chunks_exact(rows * cols) {
        (0..cols).for_each(|col| out.extend(matrix[col..].iter().step_by(cols)));
    }
    out
}

impl Use {
    pub fn is_depthwise(&self, shape: &[usize]) -> bool {
        shape[..2] == [self.groups, 1]
    }

    /// Whether the kernel for rotated weights takes filters of this shape, and is the faster.
    pub fn can_rotate(&self, [outputs, channels, taps]: [usize; 3]) -> bool {
        let has_whole_groups =
            self.groups == 1 || (outputs / self.groups).is_multiple_of(RotatedMatrix::GROUP_UNIT);
        self.allows_integers
            && pays_to_round([outputs / self.groups, channels, taps])
            && has_whole_groups
            && (taps == 1 || channels.is_multiple_of(CHANNEL_UNIT))
    }
}

impl Filters {
    /// From a weight of Burn's. A transposed one gives filters of one tap, with an output for each tap of each of its
    /// own. With one group, the outputs of a tap are side by side.
    pub fn new(values: &[f32], shape: &[usize], used: Use) -> Self {
        let (first, second, taps) = (shape[0], shape[1], shape[2..].iter().product());
        if used.is_depthwise(shape) {
            return Self::Depthwise(DepthwiseFilters::new(values, [first, taps]));
        }
        if !used.is_transposed {
            return Self::of_outputs(values, [first, second, taps], used);
        }
        let (channels, width) = (first / used.groups, second * taps);
        let values = match used.groups {
            1 => turned(&turned(values, [second, taps]), [channels, width]),
            _ => turned(values, [channels, width]),
        };
        Self::of_outputs(&values, [used.groups * width, channels, 1], used)
    }

    fn of_outputs(values: &[f32], dims @ [outputs, channels, taps]: [usize; 3], used: Use) -> Self {
        let floats = || Self::Floats(FloatFilters::new(values, dims, used.groups));
        let is_finite = || values.iter().all(|value| value.abs() < 1e30);
        if !(used.can_rotate(dims) && is_finite()) {
            return floats();
        }
        let layout = RotatedLayout::new(Rotated::Bytes, &[outputs, channels * taps]);
        let mut lines =
            vec![bytemuck::Zeroable::zeroed(); layout.memory_bytes().div_ceil(size_of::<Line>())];
        let rows = |rows: core::ops::Range<usize>| {
            Ok(values[rows.start * layout.cols..rows.end * layout.cols].to_vec())
        };
        let buffer = &mut bytemuck::cast_slice_mut(&mut lines)[..layout.memory_bytes()];
        rotated::encode(AnyIsa::selected(), &layout, taps, &rows, buffer)
            .expect("its rows are in memory");
        Self::Rotated(layout, lines, Memo::default())
    }

    /// They are not depthwise.
    pub fn convolve(&self, convolution: &Convolution<'_>, out: &mut [f32]) {
        match self {
            Self::Depthwise(_) => unreachable!("they mix no channels"),
            Self::Floats(filters) => filters.convolve(AnyIsa::selected(), convolution, out),
            Self::Rotated(layout, lines, memo) => {
                let bytes = &bytemuck::cast_slice(lines)[..layout.memory_bytes()];
                RotatedMatrix::new(layout, bytes, Some(memo)).convolve(
                    AnyIsa::selected(),
                    convolution,
                    out,
                );
            }
        }
    }
}
