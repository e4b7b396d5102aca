//! Which 16-bit kernels a device has for a product, and which is likely to be fastest.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_quant_kernels::format::grouped::ScaleType;
use burn_quant_kernels::format::{Compute, Product, Scale};
use burn_std::DType;
use cubecl::features::TypeUsage;
use cubecl::ir::FloatKind;
use cubecl::prelude::*;

use super::cooperative::Cooperative;
use super::streaming::Streaming;
use super::twins::{Float16, Twins};
use super::warpgroups::Warpgroups;
use super::{Float16Kernel, Method};
use crate::cube::matmul::FEW_ROWS;
use crate::cube::matmul::tiled::abilities::{Abilities, compiles_by_nvrtc};
use crate::cube::matmul::tiled::has_a_round;
use crate::cube::matmul::tiled::patch::PAIR;
use crate::cube::matmul::tiled::tiling::Tiling;
use crate::cube::view::{Decoder, KernelView};

/// The squares and rows of each patch of warpgroups, and its time on an H100: µs for 8,192 inputs.
pub const WARPGROUPS: [(usize, usize, usize); 4] =
    [(1, 64, 32), (1, 128, 42), (1, 256, 68), (2, 256, 100)];

/// The same for the largest patch of the streaming kernel.
const STREAMING_TIME: usize = 11;

/// A weight's tiling, along whichever axis has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reading {
    pub tiling: Tiling,
    /// Whether its steps run along the product's outputs.
    pub transposed: bool,
    pub float: Float16,
}

impl Reading {
    /// The view's axes are the outputs and the inputs, and `dtype` is the input's.
    pub fn of(view: &KernelView, product: Product, rows: usize, dtype: DType) -> Option<Self> {
        // An order of the outputs would have to be undone afterwards.
        let other =
            Tiling::of(&view.transposed(), !product.sums_rows).filter(|other| !other.is_ordered());
        // Squares are read either way round for free, which spares turning their bytes.
        let is_better = rows > Streaming::MOST_ROWS && other.is_some_and(|other| !other.turned);
        let own = Tiling::of(view, product.sums_rows).filter(|own| !(own.turned && is_better));
        let tiling = own.or(other)?;
        // Only scales that are stored as f16 are sure to fit it.
        let fits_f16 = match view.decoder {
            Decoder::Block(spec) => spec.scale == Scale::F16,
            Decoder::Grouped(format) => format.scale() == ScaleType::F16,
            _ => false,
        };
        let float = if dtype == DType::F16 && fits_f16 { Float16::F16 } else { Float16::BF16 };
        let allowed = !matches!(product.compute, Compute::Exact | Compute::Fp8)
            && matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
        (allowed && has_a_round(view)).then_some(Self { tiling, transposed: own.is_none(), float })
    }

    pub fn kernel(self, client: &Client, method: Method) -> Float16Kernel {
        let usage = client.properties().type_usage(dtype_to_storage_type(self.float.dtype()));
        let native = usage.is_superset(TypeUsage::Arithmetic | TypeUsage::Conversion);
        Float16Kernel {
            tiling: self.tiling,
            transposed: self.transposed,
            abilities: Abilities::of(client, false),
            twins: Twins { float: self.float, native },
            method,
        }
    }

    /// The kernel that is made for this card and these rows, if there is one.
    pub fn tuned(self, client: &Client, rows: usize, outputs: usize) -> Option<Method> {
        let processors = client.properties().hardware.num_streaming_multiprocessors? as usize;
        let streams = !self.transposed && Abilities::of(client, false).mma;
        let streaming = streams.then(|| Streaming::choose(rows, outputs, processors));
        if streams && rows <= Streaming::MOST_ROWS {
            return streaming.map(Method::Streaming);
        }
        let inline = has_warpgroups(client).filter(|_| rows > FEW_ROWS)?;
        let waves =
            |down, across| (rows.div_ceil(down) * outputs.div_ceil(across)).div_ceil(processors);
        let timed = WARPGROUPS.map(|(squares, rows, time)| {
            let patch = Warpgroups { squares, rows, inline };
            (Method::Warpgroups(patch), time * waves(rows, patch.outputs()))
        });
        let streamed = streaming
            .map(|patch| (Method::Streaming(patch), STREAMING_TIME * waves(patch.rows(), PAIR)));
        timed.into_iter().chain(streamed).min_by_key(|&(_, time)| time).map(|(method, _)| method)
    }

    /// The kernel for any matrix units, if the device has them for this type.
    pub fn cooperative(self, client: &Client) -> Option<Method> {
        let (hardware, features) = (&client.properties().hardware, &client.properties().features);
        let (operand, plane) = (dtype_to_storage_type(self.float.dtype()), hardware.plane_size_max);
        let suit = features.matmul.cmma.iter().filter(|config| {
            [config.a_type, config.b_type] == [operand; 2]
                && config.cd_type == ElemType::Float(FloatKind::F32)
                && hardware.plane_size_min == plane
        });
        // The squarest instruction loads the least.
        let shapes = suit.map(|config| (config.m as usize, config.n as usize, config.k as usize));
        let fitting =
            |shape| Cooperative::fitting(shape, plane as usize, hardware.max_shared_memory_size);
        let squarest =
            |patch: &Cooperative| (patch.fragment.0.min(patch.fragment.1), patch.fragment);
        shapes.filter_map(fitting).max_by_key(squarest).map(Method::Cooperative)
    }
}

/// Whether the instruction must be inline PTX, if the device has it. Later cards than Hopper have not.
pub fn has_warpgroups(client: &Client) -> Option<bool> {
    let properties = client.properties();
    match compiles_by_nvrtc() {
        true => (properties.identity.fingerprint == "ptx_sm90").then_some(true),
        false => (!properties.features.matmul.wgmma.is_empty()).then_some(false),
    }
}
