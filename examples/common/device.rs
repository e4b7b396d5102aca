//! The `--device` option of the examples and the benchmark.

use anyhow::Result;
use burn::tensor::Device;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceName {
    #[value(alias = "flex")]
    Cpu,
    /// Needs `--features wgpu`.
    Wgpu,
    /// Needs `--features cuda`.
    Cuda,
}

impl DeviceName {
    pub fn open(self) -> Result<Device> {
        let device: Option<Device> = match self {
            Self::Cpu => return Ok(Device::flex()),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Some(Device::wgpu(Default::default())),
            #[cfg(feature = "cuda")]
            Self::Cuda => Some(Device::cuda(0)),
            #[allow(unreachable_patterns)]
            _ => None,
        };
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
