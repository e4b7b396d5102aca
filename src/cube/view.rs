//! A layout as kernels take it.
//!
//! A value has two indices, and each axis adds to them. In a scheme they are those of its code and
//! its scale. A plain value needs only the major one. In the other families they are its row and its column.

use burn_quant_kernels::format::codebook::spec::CodebookSpec;
use burn_quant_kernels::format::scheme::{ScaleDtype, SchemeSpec};
use burn_quant_kernels::format::{Absmax, Grouped, MatrixLayout, STEP, Spec, Trellis};
use cubecl::prelude::*;

/// The part of a layout that a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant)] // Kernels take it by value, at compile time.
pub enum Decoder {
    Block(Spec),
    Codebook(CodebookSpec),
    /// Its block is left out, and given at run time.
    Absmax(Absmax),
    /// So is its group.
    Grouped(Grouped),
    Trellis(Trellis),
    Scheme(SchemeSpec),
    Plain(ScaleDtype),
}

impl Decoder {
    pub fn scheme(self) -> SchemeSpec {
        match self {
            Self::Scheme(spec) => spec,
            _ => unreachable!("only a scheme's kernels ask"),
        }
    }
}

/// Where the parts of a buffer lie. A family leaves those that it lacks at zero.
#[derive(Clone, Copy, Default, CubeType, CubeLaunch)]
pub struct Regions {
    /// The word that the tiles' headers start at.
    pub headers_at: usize,
    /// The same for scales that lie apart, and for their zero points.
    pub scales_at: usize,
    pub zeros_at: usize,
    /// The same for a codebook, a table of levels or an order.
    pub tables_at: usize,
    /// The word that holds a scheme's global scale.
    pub global_at: usize,
    /// The values, steps and blocks in a row.
    pub cols: usize,
    pub steps: usize,
    pub row_blocks: usize,
    /// Where blocks have any length: the values in one, and their number if they may cross rows.
    /// For trellis codes the latter is the number of tiles.
    pub block: usize,
    pub blocks: usize,
    /// The indices of the view's first value.
    pub first_major: usize,
    pub first_minor: usize,
}

impl Regions {
    pub fn arg(&self) -> RegionsLaunch {
        RegionsLaunch::new(
            self.headers_at,
            self.scales_at,
            self.zeros_at,
            self.tables_at,
            self.global_at,
            self.cols,
            self.steps,
            self.row_blocks,
            self.block,
            self.blocks,
            self.first_major,
            self.first_minor,
        )
    }
}

/// What the positions of one axis add to the two indices.
#[derive(Clone, Copy, CubeType, CubeLaunch)]
pub struct Strides {
    pub len: usize,
    pub major_stride: usize,
    /// The positions that share a minor index, which in a scheme are a block.
    pub block: usize,
    pub minor_stride: usize,
}

#[cube]
impl Strides {
    pub fn major(&self, position: usize) -> usize {
        position * self.major_stride
    }

    pub fn minor(&self, position: usize, #[comptime] decoder: Decoder) -> usize {
        if comptime!(matches!(decoder, Decoder::Scheme(_))) {
            position / self.block * self.minor_stride
        } else {
            position * self.minor_stride
        }
    }
}

impl Strides {
    pub fn arg(&self) -> StridesLaunch {
        StridesLaunch::new(self.len, self.major_stride, self.block, self.minor_stride)
    }
}

#[derive(Clone)]
pub struct KernelView {
    pub decoder: Decoder,
    pub axes: Vec<Strides>,
    pub regions: Regions,
}

/// A family's layout implements this, beside the function that decodes one of its values.
pub trait CubeFamily {
    fn view(&self) -> KernelView;
}

impl KernelView {
    /// A view whose indices are the row and the column.
    pub fn of_matrix<F>(layout: &MatrixLayout<F>, decoder: Decoder, regions: Regions) -> Self {
        let MatrixLayout { rows, cols, first_row, .. } = *layout;
        let axes = vec![
            Strides { len: rows, major_stride: 1, block: 1, minor_stride: 0 },
            Strides { len: cols, major_stride: 0, block: 1, minor_stride: 1 },
        ];
        let steps = cols.div_ceil(STEP);
        Self { decoder, axes, regions: Regions { cols, steps, first_major: first_row, ..regions } }
    }

    /// Part of an axis, which starts a block or lies within one.
    pub fn window(&self, axis: usize, first: usize, len: usize) -> Self {
        let (mut view, strides) = (self.clone(), self.axes[axis]);
        view.regions.first_major += first * strides.major_stride;
        view.regions.first_minor += first / strides.block * strides.minor_stride;
        view.axes[axis].len = len;
        view
    }

    /// A matrix with its axes swapped.
    pub fn transposed(&self) -> Self {
        Self { axes: vec![self.axes[1], self.axes[0]], ..self.clone() }
    }

    pub fn axes_arg(&self) -> SequenceArg<Strides> {
        let mut axes = SequenceArg::new();
        self.axes.iter().for_each(|axis| axes.push(axis.arg()));
        axes
    }
}
