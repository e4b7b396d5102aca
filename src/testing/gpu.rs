//! Forces a GPU kernel or prints it.

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{TensorData, read_sync};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};

use crate::cube::float16::choice::{Reading, WARPGROUPS, has_warpgroups};
use crate::cube::float16::square::Spacing;
use crate::cube::float16::streaming::Streaming;
use crate::cube::float16::warpgroups::Warpgroups;
use crate::cube::tiled::abilities::{Abilities, Support};
use crate::cube::tiled::patch::Patch;
use crate::cube::tiled::tiling::Tiling;
use crate::cube::tiled::{Method, Tiled, has_a_round};
pub use crate::cube::{CudaSource, Kernel, cuda_sources, is_trusted};
use burn_quant_kernels::format::Product;
use burn_std::DType;

use crate::buffer::Buffer;
use crate::cube::{float16, matches_portable, oriented};
use crate::{Compute, QTensor};

/// Which tiled kernel to force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forced {
    /// With all that the device offers, or with none of it.
    Dots { plain: bool },
    /// As a device with so many processors would choose. Without matrix units, or with `plain`, they are emulated.
    Matrix { processors: usize, plain: bool },
    /// On matrix units, whether or not the device has them.
    NativeMatrix,
}

/// Which 16-bit kernel to force. With `plain`, it takes nothing special from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForcedFloat16 {
    /// As a device with so many processors would choose. Without matrix units, or with `plain`, they are emulated.
    Streaming { processors: usize, plain: bool },
    /// One of the four patches, on a card that has warpgroups.
    Warpgroups(usize),
    /// On a device that has cooperative matrices.
    Cooperative,
    /// The squares of those two kernels, multiplied in plain arithmetic.
    Squares { swizzled: bool, plain: bool },
}

/// A product of a weight on the CPU, to be run on a GPU: `input · weightᵀ`, or with `sums_rows` `input · weight`.
pub struct OnGpu {
    packed: Buffer<CubeTensor>,
    product: Product,
}

impl OnGpu {
    pub fn new(device: &CubeDevice, weight: &QTensor, compute: Compute, sums_rows: bool) -> Self {
        let (words, layout) = weight.raw();
        let packed = Buffer::new(CubeBackend::int_from_data(words, device), layout.clone());
        Self { packed, product: Product { sums_rows, compute } }
    }

    /// The kernel for `rows` rows, if it takes this weight.
    pub fn tiled(&self, forced: Forced, rows: usize) -> Option<Kernel> {
        let view = oriented(self.packed.layout(), self.product);
        let tiling = Tiling::for_bytes(&view, self.product)?;
        let mut abilities = Abilities::of(&self.packed.words().client, tiling.fp8);
        if let Forced::Dots { plain: true } | Forced::Matrix { plain: true, .. } = forced {
            (abilities.mma, abilities.permute) = (false, Support::Absent);
            (abilities.halves, abilities.planes) = (false, false);
        } else if abilities.permute == Support::Absent {
            abilities.permute = Support::Emulated;
        }
        let patch = |processors| {
            Patch::choose(tiling, rows, [0, 1].map(|axis| view.axes[axis].len), processors)
        };
        let method = match forced {
            Forced::Dots { .. } => (!tiling.fp8).then(|| Method::dots(tiling, rows))?,
            _ if !has_a_round(&view) => return None,
            Forced::NativeMatrix => {
                abilities.mma = true;
                Method::Matrix(Patch { splits: 2, ..patch(usize::MAX / 4) })
            }
            Forced::Matrix { processors, .. } if abilities.mma => Method::Matrix(patch(processors)),
            // The emulation's own shared memory leaves room for half as many planes.
            Forced::Matrix { processors, .. } => {
                let patch = patch(processors);
                Method::Matrix(Patch { splits: patch.splits.div_ceil(2), ..patch })
            }
        };
        Some(Kernel::Tiled(Tiled { tiling, abilities, method }))
    }

    /// The kernel for `rows` rows in `dtype`, if it takes this weight and the device can run it.
    pub fn float16(&self, forced: ForcedFloat16, rows: usize, dtype: DType) -> Option<Kernel> {
        let (view, client) =
            (oriented(self.packed.layout(), self.product), &self.packed.words().client);
        let streams = matches!(forced, ForcedFloat16::Streaming { .. });
        let reading = Reading::of(&view, self.product, if streams { 1 } else { rows }, dtype)?;
        let (method, plain) = match forced {
            ForcedFloat16::Streaming { .. } if reading.transposed => return None,
            ForcedFloat16::Streaming { processors, plain } => {
                let patch = Streaming::choose(rows, view.axes[0].len, processors);
                // The emulation's own shared memory leaves room for half as many planes.
                let halved = usize::from(plain || !self.has_matrix_units());
                (
                    float16::Method::Streaming(Streaming {
                        splits: patch.splits >> halved,
                        ..patch
                    }),
                    plain,
                )
            }
            ForcedFloat16::Warpgroups(index) => {
                let ((squares, rows, _), inline) = (WARPGROUPS[index], has_warpgroups(client)?);
                (float16::Method::Warpgroups(Warpgroups { squares, rows, inline }), false)
            }
            ForcedFloat16::Cooperative => (reading.cooperative(client)?, false),
            ForcedFloat16::Squares { swizzled, plain } => {
                let spacing = if swizzled { Spacing::Swizzled } else { Spacing::Padded };
                (float16::Method::Emulated(spacing), plain)
            }
        };
        let mut kernel = reading.kernel(client, method);
        if plain {
            (kernel.abilities.mma, kernel.abilities.permute) = (false, Support::Absent);
            (kernel.abilities.halves, kernel.twins.native) = (false, false);
        } else if kernel.abilities.permute == Support::Absent && !kernel.abilities.mma {
            kernel.abilities.permute = Support::Emulated;
        }
        // Mesa 22's lavapipe loses a constant twin of f16. Only NVIDIA's cards get the kernels that it emulates.
        kernel.twins.native &= kernel.abilities.mma || matches!(forced, ForcedFloat16::Cooperative);
        Some(Kernel::Float16(kernel))
    }

    pub fn has_matrix_units(&self) -> bool {
        Abilities::of(&self.packed.words().client, false).mma
    }

    /// Whether a product would use a fast kernel once it had chosen it.
    pub fn passes_first_check(&self, kernel: Kernel) -> bool {
        matches_portable(kernel, &self.packed, self.product, DType::F32)
    }

    /// Multiplies into an output that starts as NaN.
    pub fn multiply(&self, kernel: Kernel, input: TensorData) -> TensorData {
        let (words, layout) = (self.packed.words(), self.packed.layout());
        let dims = self.product.output_dims(input.shape(), layout);
        let nan = TensorData::full(dims, f32::NAN).convert_dtype(input.dtype());
        let [input, out] =
            [input, nan].map(|data| CubeBackend::float_from_data(data, &words.device));
        let (view, out) = (oriented(layout, self.product), into_contiguous(out));
        let out =
            crate::cube::multiply(kernel, input, &self.packed, &view, self.product.sums_rows, out);
        read_sync(CubeBackend::float_into_data(out)).expect("the kernel ran")
    }
}
