//! What a device and its compiler offer to the tiled kernels.

use cubecl::features::{MmaConfig, Plane, TypeUsage};
use cubecl::ir::{FloatKind, IntKind};
use cubecl::prelude::*;

/// How a kernel gets an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Support {
    Absent,
    Native,
    /// In plain operations with the same results, so that any device can test the kernel around it.
    #[cfg_attr(not(feature = "testing-gpu"), expect(dead_code))]
    Emulated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Abilities {
    /// NVIDIA's `mma.m16n8k32`, for the bytes of the product at hand.
    pub mma: bool,
    /// NVIDIA's `prmt`, which only NVRTC lets a kernel name.
    pub permute: Support,
    /// Whether `dp4a` is worth trying for few rows. Under LLVM it is a dozen instructions.
    pub dp4a: bool,
    /// Whether f16 can be loaded and converted.
    pub halves: bool,
    /// Whether sums may cross planes before they cross shared memory.
    pub planes: bool,
}

impl Abilities {
    pub fn of(client: &Client, fp8: bool) -> Self {
        let (properties, is_cuda) = (client.properties(), client.name() == "cuda");
        let (operand, cd_type) = match fp8 {
            true => (ElemType::Float(FloatKind::E4M3), ElemType::Float(FloatKind::F32)),
            false => (ElemType::Int(IntKind::I8), ElemType::Int(IntKind::I32)),
        };
        let mma = MmaConfig { a_type: operand, b_type: operand, cd_type, m: 16, n: 8, k: 32 };
        let halves = properties.type_usage(ElemType::Float(FloatKind::F16));
        Self {
            // Another maker's instruction of that shape would spread its operands differently.
            mma: is_cuda && properties.features.matmul.mma.contains(&mma),
            permute: if is_cuda && compiles_by_nvrtc() { Support::Native } else { Support::Absent },
            dp4a: !is_cuda || compiles_by_nvrtc(),
            halves: halves.is_superset(TypeUsage::Buffer | TypeUsage::Conversion),
            planes: has_planes(client),
        }
    }

    /// The type that a weight's buffer is read as for its f16 scales.
    pub fn half_type(self) -> ElemType {
        ElemType::Float(if self.halves { FloatKind::F16 } else { FloatKind::F32 })
    }
}

pub fn has_planes(client: &Client) -> bool {
    let properties = client.properties();
    properties.features.plane.contains(Plane::Ops) && properties.hardware.plane_size_min >= 4
}

/// On the cards from sm_90 to sm_110, NVIDIA's assembler turns our FP8 instruction into f16 ones.
pub fn has_fp8_units(client: &Client) -> bool {
    let card = client.properties().identity.fingerprint.strip_prefix("ptx_sm");
    Abilities::of(client, true).mma && matches!(card.map(str::parse), Some(Ok(89 | 120..130)))
}

/// LLVM takes functions such as `exp` from the CUDA toolkit.
pub fn needs_libdevice(client: &Client) -> bool {
    client.name() == "cuda" && !compiles_by_nvrtc()
}

/// Any crate in the build can switch CubeCL to it.
pub fn compiles_by_nvrtc() -> bool {
    cfg_select! {
        feature = "cuda" => {
            use cubecl::cuda::compiler::CudaBackend;
            CudaBackend::default() == CudaBackend::Cpp
        }
        _ => { false }
    }
}
