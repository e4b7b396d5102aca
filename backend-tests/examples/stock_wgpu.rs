//! Prints how Burn's own GPU backend fares on the shared cases, with every extension tried.

use backend_tests::table;
use burn::backend::DispatchDevice;
use burn::backend::quantization::{BlockSize, QuantScheme, QuantStore, ScaleDtype};
use burn::tensor::Device;
use burn_cubecl::Cube;
use burn_quant_suite::{Extension, Suite};

/// Burn's kernels need integer codes in words along the last axis, and blocks of whole words.
/// Narrower scales need types that WGSL may lack.
fn takes(scheme: &QuantScheme) -> bool {
    let fills_words = |block: BlockSize| {
        block.last().is_some_and(|&len| usize::from(len).is_multiple_of(scheme.num_quants()))
    };
    scheme.store == QuantStore::PackedU32(0)
        && !scheme.value.is_float()
        && scheme.scale_dtype() == ScaleDtype::F32
        && scheme.block_size().is_none_or(fills_words)
}

fn main() {
    let device = Device::wgpu(Default::default());
    let DispatchDevice::Cube(device) = device.as_dispatch() else {
        unreachable!("wgpu is a CubeCL runtime");
    };
    table::print(Suite::<Cube>::new(device.clone()).with(Extension::ALL).schemes(takes).cases());
}
