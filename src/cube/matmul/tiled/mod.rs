//! Products of bytes with bytes: the activations are rounded once, and the weight is read as tiles.

// Each uses only those above it.
pub mod abilities;
pub mod tiling;

pub mod bytes;
pub mod weight;

pub mod outliers;

mod rounding;

pub mod activations;
pub mod mma;

pub mod output;
pub mod patch;

pub mod dots;
pub mod matrix;

use core::fmt;

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::{LANES, Product, STEP};
use cubecl::prelude::*;

use self::abilities::Abilities;
use self::activations::{Activations, ROUND};
use self::mma::Mma;
use self::outliers::{MOST_INPUTS, column_squares};
use self::output::in_whole_vectors;
use self::patch::Patch;
use self::tiling::Tiling;
use self::weight::weight_arg;
use super::FEW_ROWS;
use super::band::{BandOptions, ExtentLaunch};
use super::grid::launches;
use crate::buffer::Buffer;
use crate::cube::launch::{buffer, cube_dim};
use crate::cube::view::KernelView;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    /// By `dp4a`, for so many rows at a time.
    Dots(usize),
    Matrix(Patch),
}

/// All that a tiled kernel is compiled for, apart from the float type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiled {
    pub tiling: Tiling,
    pub abilities: Abilities,
    pub method: Method,
}

impl Method {
    /// More rows would spill registers.
    pub fn dots(tiling: Tiling, rows: usize) -> Self {
        let most = if tiling.vectors() == 1 && tiling.numbers() <= 2 { 4 } else { 2 };
        Self::Dots(rows.next_power_of_two().min(most))
    }

    /// Those of a cube.
    pub fn rows(self) -> usize {
        match self {
            Self::Dots(rows) => rows,
            Self::Matrix(patch) => patch.rows(),
        }
    }

    /// The steps of a round.
    fn round(self) -> usize {
        match self {
            Self::Dots(_) => ROUND,
            Self::Matrix(patch) => patch.round,
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dots(rows) => write!(f, "dp4a_{rows}"),
            Self::Matrix(patch) => write!(f, "mma_{}x{}", patch.rows(), patch.outputs()),
        }
    }
}

impl Tiled {
    /// The kernel for a product, if the device has one. The view's axes are the outputs and the inputs.
    pub fn choose(
        client: &Client,
        view: &KernelView,
        product: Product,
        rows: usize,
    ) -> Option<Self> {
        let tiling = Tiling::for_bytes(view, product)
            .filter(|tiling| tiling.fp8 || view.axes[1].len <= MOST_INPUTS)?;
        let abilities = Abilities::of(client, tiling.fp8);
        let has_dots = abilities.dp4a && !tiling.fp8 && rows <= FEW_ROWS;
        let has_matrix = abilities.mma && has_a_round(view);
        let method = match client.properties().hardware.num_streaming_multiprocessors {
            // For one row, `dp4a` takes fewer instructions.
            Some(processors) if has_matrix && !(has_dots && rows == 1) => {
                Method::Matrix(Patch::choose(
                    tiling,
                    rows,
                    [0, 1].map(|axis| view.axes[axis].len),
                    processors as usize,
                ))
            }
            _ => has_dots.then(|| Method::dots(tiling, rows))?,
        };
        Some(Self { tiling, abilities, method })
    }

    pub fn mma(self) -> Mma {
        Mma { fp8: self.tiling.fp8, native: self.abilities.mma }
    }

    /// Multiplies into a contiguous `out`. No dimension is zero.
    pub fn multiply(
        self,
        input: &CubeTensor,
        packed: &Buffer<CubeTensor>,
        view: &KernelView,
        sums_rows: bool,
        out: CubeTensor,
    ) -> CubeTensor {
        let (words, Self { tiling, abilities, .. }) = (packed.words(), self);
        let (client, outputs) = (&words.client, view.axes[0].len);
        let measure = || column_squares(words, view, tiling, abilities);
        let squares = (!tiling.fp8).then(|| packed.memo().get(packed.layout(), sums_rows, measure));
        let Activations { bytes, numbers, outliers, rows, slots } =
            Activations::new(input, words, view, tiling, self.method.round(), squares.as_deref());
        let weight = || weight_arg(words, view, tiling, abilities);
        let (dtype, extent) =
            (dtype_to_storage_type(out.dtype), || ExtentLaunch::new(rows, outputs, slots));
        match self.method {
            Method::Dots(band) => {
                for (cubes, grid) in launches(client, rows.div_ceil(band), outputs.div_ceil(LANES))
                {
                    // SAFETY: a `Buffer` holds all of its layout, and a `Tiling` admits only layouts whose
                    // whole tiles can be read. The activations have every slot of every band. Each cube
                    // has a tile and a band that exist, and checks each write.
                    unsafe {
                        dots::by_dots::launch_unchecked(
                            client,
                            cubes,
                            cube_dim(),
                            weight(),
                            buffer(&bytes),
                            buffer(&numbers),
                            buffer(&outliers),
                            buffer(&out),
                            extent(),
                            grid,
                            BandOptions { rows: band, planes: abilities.planes, sliced: false },
                            dtype,
                            abilities.half_type(),
                        );
                    }
                }
                out
            }
            Method::Matrix(patch) => {
                assert!(
                    view.axes[1].len.div_ceil(STEP) >= patch.round,
                    "{patch:?} needs a whole round"
                );
                let [down, across] = patch.cubes(rows, outputs);
                in_whole_vectors(out, [rows, outputs], |out| {
                    for (cubes, grid) in launches(client, down, across) {
                        // SAFETY: as above. It clamps its bands, outputs and steps, of which there is a round.
                        unsafe {
                            matrix::on_matrix_units::launch_unchecked(
                                client,
                                cubes,
                                CubeDim::new_1d(patch.units() as u32),
                                weight(),
                                buffer(&bytes),
                                buffer(&numbers),
                                buffer(&outliers),
                                buffer(out),
                                extent(),
                                grid,
                                patch,
                                self.mma(),
                                dtype,
                                abilities.half_type(),
                            );
                        }
                    }
                })
            }
        }
    }
}

pub fn has_a_round(view: &KernelView) -> bool {
    view.axes[1].len.div_ceil(STEP) >= ROUND
}
