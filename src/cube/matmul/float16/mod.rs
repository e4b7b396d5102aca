//! Products on matrix units in 16-bit floats.
//!
//! Weights are scaled as they are decoded, so nothing is left to do after an instruction. Each value
//! is rounded by itself, so a large activation costs its neighbours nothing.

// Each uses only those above it.
mod ring;
pub mod twins;

mod octets;

pub mod square;
pub mod streaming;

pub mod cooperative;
mod wgmma;

#[cfg(feature = "testing-gpu")]
mod emulation;
pub mod warpgroups;

pub mod choice;

use core::fmt;

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::STEP;
use cubecl::prelude::*;

use self::cooperative::{Cooperative, by_cooperation};
use self::square::SIDE;
use self::streaming::{Streaming, by_streaming};
use self::twins::{Float16, Twins};
use self::warpgroups::{Warpgroups, by_warpgroups};
use super::band::ExtentLaunch;
use super::grid::{GridLaunch, launches};
use super::tiled::abilities::Abilities;
use super::tiled::activations::in_stored_order;
use super::tiled::has_a_round;
use super::tiled::mma::PLANE;
use super::tiled::output::in_whole_vectors;
use super::tiled::patch::PAIR;
use super::tiled::tiling::Tiling;
use super::tiled::weight::weight_arg;
use crate::cube::launch::{UNITS, buffer, padded};
use crate::cube::view::KernelView;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    Streaming(Streaming),
    Warpgroups(Warpgroups),
    Cooperative(Cooperative),
    #[cfg(feature = "testing-gpu")]
    Emulated(square::Spacing),
}

impl Method {
    pub fn units(self) -> usize {
        match self {
            Self::Streaming(patch) => PLANE * patch.splits,
            Self::Warpgroups(patch) => patch.units(),
            _ => UNITS,
        }
    }

    /// The rows and the outputs of a cube.
    pub fn patch(self) -> [usize; 2] {
        match self {
            Self::Streaming(patch) => [patch.rows(), PAIR],
            Self::Warpgroups(patch) => [patch.rows, patch.outputs()],
            Self::Cooperative(patch) => [patch.rows, Cooperative::OUTPUTS],
            #[cfg(feature = "testing-gpu")]
            Self::Emulated(_) => [emulation::ROWS, Cooperative::OUTPUTS],
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, outputs] = self.patch();
        match self {
            Self::Streaming(patch) => write!(f, "streaming_{rows}x{outputs}x{}", patch.splits),
            Self::Warpgroups(_) => write!(f, "warpgroups_{rows}x{outputs}"),
            _ => write!(f, "cooperative_{rows}x{outputs}"),
        }
    }
}

/// All that such a kernel is compiled for, apart from the input's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Float16Kernel {
    pub tiling: Tiling,
    /// Whether the tiling's steps run along the product's outputs.
    pub transposed: bool,
    pub abilities: Abilities,
    pub twins: Twins,
    pub method: Method,
}

impl Float16Kernel {
    /// Multiplies into a contiguous `out`. No dimension is zero.
    pub fn multiply(
        self,
        input: &CubeTensor,
        words: &CubeTensor,
        view: &KernelView,
        out: CubeTensor,
    ) -> CubeTensor {
        let (outputs, len) = (view.axes[0].len, view.axes[1].len);
        let input = in_stored_order(input, words, view, self.tiling);
        let rows = input.meta.shape()[0];
        let rounded = |input| CubeBackend::float_cast(input, self.twins.float.dtype().into());
        let input = into_contiguous(match self.method {
            Method::Streaming(patch) => {
                assert!(
                    has_a_round(view) && !self.transposed,
                    "{self:?} cannot stream this weight"
                );
                let input = if patch.takes_any_type() || !self.twins.native {
                    input
                } else {
                    rounded(input)
                };
                padded(input, len.next_multiple_of(STEP))
            }
            // The copy engine gives zeros beyond a row, which must start at an octet.
            Method::Warpgroups(_) => padded(rounded(input), len.next_multiple_of(8)),
            Method::Cooperative(_) => padded(rounded(input), len.next_multiple_of(SIDE)),
            #[cfg(feature = "testing-gpu")]
            Method::Emulated(_) => {
                emulation::rounded(padded(input, len.next_multiple_of(SIDE)), self.twins)
            }
        });
        let stored = if self.transposed { view.transposed() } else { view.clone() };
        let [down, across] = self.method.patch();
        in_whole_vectors(out, [rows, outputs], |out| {
            for (cubes, grid) in
                launches(&words.client, rows.div_ceil(down), outputs.div_ceil(across))
            {
                let extent = ExtentLaunch::new(rows, outputs, input.meta.shape()[1]);
                // SAFETY: a `Buffer` holds all of its layout, and a `Tiling` admits only layouts whose whole
                // tiles can be read. The input and `out` were given the shapes that the kernel asks for.
                unsafe { self.launch(cubes, grid, extent, [words, &input, out], &stored) };
            }
        })
    }

    /// # Safety
    ///
    /// The tensors must be as the kernel describes them. Each clamps its rows and steps, and checks its writes.
    unsafe fn launch(
        self,
        cubes: CubeCount,
        grid: GridLaunch,
        extent: ExtentLaunch,
        [words, input, out]: [&CubeTensor; 3],
        stored: &KernelView,
    ) {
        let Self { tiling, transposed, abilities, twins, method } = self;
        let client = &words.client;
        let [dtype, operand] = [out.dtype, twins.float.dtype()].map(dtype_to_storage_type);
        let (out, half) = (buffer(out), abilities.half_type());
        let units = CubeDim::new_1d(method.units() as u32);
        // SAFETY: the caller's.
        unsafe {
            match method {
                Method::Streaming(patch) => by_streaming::launch_unchecked(
                    client,
                    cubes,
                    units,
                    weight_arg(words, stored, tiling, abilities),
                    buffer(input),
                    out,
                    extent,
                    grid,
                    patch,
                    Float16::of(input.dtype),
                    twins,
                    dtype,
                    half,
                ),
                Method::Warpgroups(patch) => {
                    let tile = TiledArgs { tile_size: [patch.rows, SIDE].into() };
                    let input = TensorMapArg::new(tile, input.clone().into_tensor_arg(), operand)
                        .with_swizzle(TensorMapSwizzle::B128);
                    by_warpgroups::launch_unchecked(
                        client,
                        cubes,
                        units,
                        weight_arg(words, stored, tiling, abilities),
                        input,
                        out,
                        extent,
                        grid,
                        patch,
                        transposed,
                        twins,
                        dtype,
                        operand,
                        half,
                    );
                }
                Method::Cooperative(patch) => by_cooperation::launch_unchecked(
                    client,
                    cubes,
                    units,
                    weight_arg(words, stored, tiling, abilities),
                    buffer(input),
                    out,
                    extent,
                    grid,
                    patch,
                    transposed,
                    twins,
                    dtype,
                    operand,
                    half,
                ),
                #[cfg(feature = "testing-gpu")]
                Method::Emulated(spacing) => emulation::by_emulation::launch_unchecked(
                    client,
                    cubes,
                    units,
                    weight_arg(words, stored, tiling, abilities),
                    buffer(input),
                    out,
                    extent,
                    grid,
                    spacing,
                    transposed,
                    twins,
                    dtype,
                    half,
                ),
            }
        }
    }
}
