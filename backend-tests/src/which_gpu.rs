//! The GPU that tests run on.

use burn::tensor::Device;

/// CUDA if the build has it, unless `BURN_QUANT_GPU` says `wgpu`.
pub fn device() -> Device {
    match std::env::var("BURN_QUANT_GPU").ok().as_deref() {
        #[cfg(feature = "cuda")]
        None | Some("cuda") => Device::cuda(0),
        #[cfg(feature = "wgpu")]
        #[allow(unreachable_patterns)]
        None | Some("wgpu") => Device::wgpu(Default::default()),
        other => panic!("this build has no GPU named {other:?}"),
    }
}
