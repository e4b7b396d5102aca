//! Reads one value of any layout.

use cubecl::prelude::*;

use super::coded::coded_value;
use super::numbers::{Minifloat, signed_field, widen, widen_scale};
use super::tiles::{scaled_value, tile_value};
use crate::format::coded::CodedSpec;
use crate::format::scheme::{Coding, ScaleDtype};
use crate::format::{Absmax, Coded, LANES, Layout, PlainFormat, STEP, Scaled, Spec, Tiles, grid};

/// The part of a layout that a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant)] // Kernels take it by value, at compile time.
pub enum Kind {
    Tiled(Spec),
    Coded(CodedSpec),
    /// Its block is left out, and given at run time.
    Scaled(Absmax),
    Plain(ScaleDtype),
    Grid(Coding),
}

impl Kind {
    pub fn coding(self) -> Coding {
        match self {
            Self::Grid(coding) => coding,
            _ => unreachable!("only a grid has a coding"),
        }
    }
}

/// Where the parts of a buffer lie.
#[derive(CubeType, CubeLaunch)]
pub struct Regions {
    /// The word that the scales or headers start at.
    pub scales: usize,
    /// The word that holds a grid's global scale, or that a format's tables start at.
    pub global: usize,
    /// The steps in a row, and the blocks in it or, where they cross rows, in all.
    pub steps: usize,
    pub blocks: usize,
    /// For blocks that cross rows: the values in a row and in a block, and the zero points' word.
    pub cols: usize,
    pub block: usize,
    pub zeros: usize,
    /// The indices of the first value.
    pub code: usize,
    pub scale: usize,
}

/// One axis. A position adds to two indices: of the code and the scale in a grid, and of the row
/// and the column in tiles.
#[derive(CubeType, CubeLaunch)]
pub struct Axis {
    pub len: usize,
    pub block: usize,
    pub code_stride: usize,
    pub scale_stride: usize,
}

#[cube]
impl Axis {
    pub fn code(&self, position: usize) -> usize {
        position * self.code_stride
    }

    pub fn scale(&self, position: usize, #[comptime] kind: Kind) -> usize {
        if comptime!(matches!(kind, Kind::Grid(_))) {
            position / self.block * self.scale_stride
        } else {
            position * self.scale_stride
        }
    }
}

/// A layout as kernels take it.
#[derive(Clone)]
pub struct View {
    pub kind: Kind,
    pub axes: Vec<grid::Axis>,
    pub origin: grid::Place,
    regions: [usize; 7],
}

impl View {
    pub fn of(layout: &Layout) -> Self {
        let axis = |len, code_stride, scale_stride| grid::Axis {
            len,
            block: 1,
            code_stride,
            scale_stride,
        };
        let [rows, cols] = layout.matrix();
        let by_row_and_column = |kind, regions| Self {
            kind,
            axes: vec![axis(rows, 1, 0), axis(cols, 0, 1)],
            origin: Default::default(),
            regions,
        };
        let steps = cols.div_ceil(STEP);
        match layout {
            Layout::Tiled(tiles @ Tiles { format, .. }) => {
                let headers = tiles.count() * tiles.tile_bytes().0 / 4;
                by_row_and_column(
                    Kind::Tiled(format.spec()),
                    [headers, 0, steps, tiles.blocks(), 0, 0, 0],
                )
            }
            Layout::Coded(matrix @ Coded { format, .. }) => {
                let blocks = cols.div_ceil(format.spec().block);
                by_row_and_column(
                    Kind::Coded(format.spec()),
                    [0, matrix.codebook_at() / 4, steps, blocks, 0, 0, 0],
                )
            }
            Layout::Scaled(scaled @ Scaled { format, .. }) => {
                let (scales, tables) = (scaled.scales_at() / 4, scaled.tables_at() / 4);
                let zeros = scales + scaled.scale_bytes() / 4;
                by_row_and_column(
                    Kind::Scaled(format.per_channel()),
                    [scales, tables, steps, scaled.blocks(), cols, scaled.block(), zeros],
                )
            }
            Layout::Plain(plain) => {
                let dtype = match plain.format {
                    PlainFormat::F32 => ScaleDtype::F32,
                    PlainFormat::F16 => ScaleDtype::F16,
                    PlainFormat::BF16 => ScaleDtype::BF16,
                };
                Self {
                    axes: vec![axis(rows, cols, 0), axis(cols, 1, 0)],
                    ..by_row_and_column(Kind::Plain(dtype), [0; 7])
                }
            }
            Layout::Grid(grid) => Self {
                kind: Kind::Grid(grid.coding()),
                axes: grid.axes.clone(),
                origin: grid.origin,
                regions: [grid.scales_at() / 4, grid.global_at() / 4, 0, 0, 0, 0, 0],
            },
        }
    }

    pub fn regions(&self) -> RegionsLaunch {
        let [scales, global, steps, blocks, cols, block, zeros] = self.regions;
        RegionsLaunch::new(
            scales,
            global,
            steps,
            blocks,
            cols,
            block,
            zeros,
            self.origin.code,
            self.origin.scale,
        )
    }

    pub fn all_axes(&self) -> SequenceArg<Axis> {
        let mut axes = SequenceArg::new();
        self.axes.iter().for_each(|axis| axes.push(axis_arg(axis)));
        axes
    }
}

pub fn axis_arg(axis: &grid::Axis) -> AxisLaunch {
    AxisLaunch::new(axis.len, axis.block, axis.code_stride, axis.scale_stride)
}

/// The word that holds a byte, with that byte lowest.
#[cube]
pub fn bytes_at(words: &[u32], first_word: usize, byte: usize) -> u32 {
    words[first_word + byte / 4] >> (u32::cast_from(byte % 4) * 8)
}

#[cube]
pub fn float_at(
    words: &[u32],
    first_word: usize,
    index: usize,
    #[comptime] dtype: ScaleDtype,
) -> f32 {
    let size = comptime!(burn_std::quantization::scale_size(dtype));
    widen_scale(bytes_at(words, first_word, index * size), dtype)
}

/// The whole scale of a value in a grid.
#[cube]
pub fn grid_scale(
    words: &[u32],
    regions: &Regions,
    scale: usize,
    #[comptime] coding: Coding,
) -> f32 {
    let stored = float_at(words, regions.scales, scale, comptime!(coding.scale));
    if comptime!(coding.two_level) {
        f32::reinterpret(words[regions.global]) * stored
    } else {
        stored
    }
}

/// The word of a grid that holds a code, with that code lowest. The next codes of its run follow a
/// byte apart.
#[cube]
pub fn grid_codes(words: &[u32], code: usize, #[comptime] coding: Coding) -> u32 {
    let bit = code / LANES * comptime!(coding.bits());
    bytes_at(words, bit / 8 * 4, code % LANES) >> u32::cast_from(bit % 8)
}

#[cube]
pub fn grid_level(code: u32, #[comptime] coding: Coding) -> f32 {
    if comptime!(coding.value.is_float()) {
        widen(code, comptime!(Minifloat::of_value(coding.value)))
    } else {
        signed_field(code, 0u32, comptime!(coding.bits() as u32))
    }
}

/// The value at two indices that count from the view's first value.
#[cube]
pub fn value_at(
    words: &[u32],
    regions: &Regions,
    code: usize,
    scale: usize,
    #[comptime] kind: Kind,
) -> f32 {
    let (code, scale) = (regions.code + code, regions.scale + scale);
    match kind {
        Kind::Tiled(spec) => tile_value(words, regions, code, scale, spec),
        Kind::Coded(spec) => coded_value(words, regions, code, scale, spec),
        Kind::Scaled(format) => scaled_value(words, regions, code, scale, format),
        Kind::Plain(dtype) => float_at(words, 0usize, code, dtype),
        Kind::Grid(coding) => {
            grid_scale(words, regions, scale, coding)
                * grid_level(grid_codes(words, code, coding), coding)
        }
    }
}
