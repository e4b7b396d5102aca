//! The `--device` option.

use anyhow::Result;
use burn::tensor::Device;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceName {
    /// The processor.
    #[value(alias = "flex")]
    Cpu,
    /// A GPU through Vulkan, Metal or DirectX 12. It needs a build with `--features wgpu`.
    Wgpu,
    /// An NVIDIA GPU. It needs a build with `--features cuda`.
    Cuda,
}

/// Opens a [`DeviceName`]. It is a macro so that the caller's own features say what there is.
#[macro_export]
macro_rules! open_device {
    ($name:expr) => {{
        use $crate::device::DeviceName;
        $name.checked(match $name {
            DeviceName::Cpu => Some(burn::tensor::Device::flex()),
            #[cfg(feature = "wgpu")]
            DeviceName::Wgpu => Some(burn::tensor::Device::wgpu(Default::default())),
            #[cfg(feature = "cuda")]
            DeviceName::Cuda => Some(burn::tensor::Device::cuda(0)),
            #[allow(unreachable_patterns)]
            _ => None,
        })
    }};
}

impl DeviceName {
    /// The device of this name, if the build has it and it works.
    pub fn checked(self, device: Option<Device>) -> Result<Device> {
        let name = format!("{self:?}").to_lowercase();
        let device = device.ok_or_else(|| {
            anyhow::anyhow!("--device {name} needs a build with --features {name}")
        })?;
        // A kernel that fails its first check says so in the log.
        let filter = env_logger::Env::new().default_filter_or("burn_quant=warn");
        env_logger::try_init_from_env(filter).ok();
        // CubeCL panics, with the cause, where there is no adapter or driver.
        let works = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| device.sync()));
        anyhow::ensure!(matches!(works, Ok(Ok(()))), "no {name} device could be opened");
        Ok(device)
    }
}
