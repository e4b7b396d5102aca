//! Reads one value of any layout.

use cubecl::prelude::*;

use super::numbers::{Minifloat, signed_field, unsigned_level, widen, widen_scale};
use crate::format::scheme::{Coding, ScaleDtype};
use crate::format::{LANES, Layout, Levels, PlainFormat, STEP, Spec, grid};

/// The part of a layout that a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Tiled(Spec),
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
    /// The word that holds a grid's global scale.
    pub global: usize,
    /// The steps and blocks in a row of tiles.
    pub steps: usize,
    pub blocks: usize,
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
    regions: [usize; 4],
}

impl View {
    pub fn of(layout: &Layout) -> Self {
        let axis = |len, code_stride, scale_stride| grid::Axis {
            len,
            block: 1,
            code_stride,
            scale_stride,
        };
        let (kind, axes, origin, regions) = match layout {
            Layout::Tiled(tiles) => {
                let regions =
                    [tiles.count() * tiles.tile_bytes().0 / 4, 0, tiles.steps(), tiles.blocks()];
                (
                    Kind::Tiled(tiles.format.spec()),
                    vec![axis(tiles.rows, 1, 0), axis(tiles.cols, 0, 1)],
                    Default::default(),
                    regions,
                )
            }
            Layout::Plain(plain) => {
                let dtype = match plain.format {
                    PlainFormat::F32 => ScaleDtype::F32,
                    PlainFormat::F16 => ScaleDtype::F16,
                    PlainFormat::BF16 => ScaleDtype::BF16,
                };
                (
                    Kind::Plain(dtype),
                    vec![axis(plain.rows, plain.cols, 0), axis(plain.cols, 1, 0)],
                    Default::default(),
                    [0; 4],
                )
            }
            Layout::Grid(grid) => (
                Kind::Grid(grid.coding()),
                grid.axes.clone(),
                grid.origin,
                [grid.scales_at() / 4, grid.global_at() / 4, 0, 0],
            ),
        };
        Self { kind, axes, origin, regions }
    }

    pub fn regions(&self) -> RegionsLaunch {
        let [scales, global, steps, blocks] = self.regions;
        RegionsLaunch::new(scales, global, steps, blocks, self.origin.code, self.origin.scale)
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
fn float_at(words: &[u32], first_word: usize, index: usize, #[comptime] dtype: ScaleDtype) -> f32 {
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

/// Four entries of a format's table.
pub fn table_word(spec: Spec, index: usize) -> u32 {
    u32::from_le_bytes(core::array::from_fn(|byte| spec.level((4 * index + byte) as u8) as u8))
}

/// A table's entry in the low byte.
#[cube]
pub fn table_entry(code: u32, #[comptime] spec: Spec) -> u32 {
    let even = (code & 4) == 0;
    let low = select(
        even,
        comptime!(table_word(spec, 0)).runtime(),
        comptime!(table_word(spec, 1)).runtime(),
    );
    let high = select(
        even,
        comptime!(table_word(spec, 2)).runtime(),
        comptime!(table_word(spec, 3)).runtime(),
    );
    (select(code < 8, low, high) >> ((code & 3) * 8)) & 0xff
}

/// The offset of evenly spaced levels, or `None` for a table.
pub fn linear_offset(spec: Spec) -> Option<u32> {
    match spec.levels {
        Levels::Linear { offset } => Some(offset.into()),
        Levels::Table(_) => None,
    }
}

#[cube]
fn plane_bits(
    words: &[u32],
    step_word: usize,
    within: usize,
    #[comptime] bits: usize,
    #[comptime] below: usize,
) -> u32 {
    let quad = within / 4;
    let word = words[step_word + (below + quad % bits) * LANES];
    ((word >> u32::cast_from(within % 4 * 8 + quad / bits * bits)) & comptime!((1u32 << bits) - 1))
        << comptime!(below as u32)
}

#[cube]
fn tile_value(
    words: &[u32],
    regions: &Regions,
    row: usize,
    col: usize,
    #[comptime] spec: Spec,
) -> f32 {
    let (tile, lane) = (row / LANES, row % LANES);
    let step_word = (tile * regions.steps + col / STEP) * comptime!(spec.bits * LANES) + lane;
    let mut code = plane_bits(words, step_word, col % STEP, comptime!(spec.planes().0), 0usize);
    if comptime!(spec.planes().1 > 0) {
        code |= plane_bits(
            words,
            step_word,
            col % STEP,
            comptime!(spec.planes().1),
            comptime!(spec.planes().0),
        );
    }
    let level = if comptime!(linear_offset(spec).is_some()) {
        unsigned_level(code, comptime!(linear_offset(spec).unwrap_or(0)))
    } else {
        signed_field(table_entry(code, spec), 0u32, 8u32)
    };

    let header = regions.scales
        + (tile * regions.blocks + col / comptime!(spec.block))
            * comptime!(spec.header_bytes() / 4);
    let group = col % comptime!(spec.block) / comptime!(spec.group);
    let sub_at = comptime!(spec.sub_scales_at(0))
        + group * comptime!(spec.sub_scales_at(1) - spec.sub_scales_at(0))
        + lane;
    let mut scale = float_at(words, header, lane, ScaleDtype::F16);
    if comptime!(spec.sub_scales.is_some()) {
        scale *= signed_field(bytes_at(words, header, sub_at), 0u32, 8u32);
    }
    let mut value = scale * level;
    if comptime!(spec.minimum) {
        let minimum =
            float_at(words, header + comptime!(spec.minimums_at() / 4), lane, ScaleDtype::F16);
        value -= minimum * signed_field(bytes_at(words, header, sub_at + LANES), 0u32, 8u32);
    }
    value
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
        Kind::Plain(dtype) => float_at(words, 0usize, code, dtype),
        Kind::Grid(coding) => {
            grid_scale(words, regions, scale, coding)
                * grid_level(grid_codes(words, code, coding), coding)
        }
    }
}
