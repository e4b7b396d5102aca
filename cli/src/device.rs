//! The `--device` option.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::tensor::Device;

/// The variable that holds a server's token. An option would show it to every user of the machine.
pub const TOKEN: &str = "BURN_QUANT_TOKEN";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceName {
    Cpu,
    /// With the place of a card among the discrete ones, or else the best that there is.
    Wgpu(Option<usize>),
    Cuda(usize),
    /// With its URL.
    Server(String),
}

/// Opens a [`DeviceName`]. It is a macro so that the caller's own features say what there is.
#[macro_export]
macro_rules! open_device {
    ($name:expr) => {{
        use $crate::device::DeviceName;
        let name: &DeviceName = &$name;
        name.checked(match name {
            DeviceName::Cpu => Some(Ok(burn::tensor::Device::flex())),
            #[cfg(feature = "wgpu")]
            DeviceName::Wgpu(card) => Some(Ok(burn::tensor::Device::wgpu(
                card.map_or(Default::default(), burn::tensor::DeviceKind::DiscreteGpu),
            ))),
            #[cfg(feature = "cuda")]
            DeviceName::Cuda(card) => Some(Ok(burn::tensor::Device::cuda(*card))),
            #[cfg(feature = "remote")]
            DeviceName::Server(url) => Some(
                $crate::device::token()
                    .and_then(|token| Ok(burn_quant::remote::connect(url, &token)?)),
            ),
            #[allow(unreachable_patterns)]
            _ => None,
        })
    }};
}

pub fn token() -> Result<String> {
    std::env::var(TOKEN).with_context(|| format!("a server needs its token in {TOKEN}"))
}

impl FromStr for DeviceName {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let card =
            |card: &str| card.parse().with_context(|| format!("{card:?} is no card's number"));
        Ok(match (name, name.split_once(':')) {
            ("cpu" | "flex", _) => Self::Cpu,
            ("wgpu", _) => Self::Wgpu(None),
            ("cuda", _) => Self::Cuda(0),
            (_, Some(("wgpu", number))) => Self::Wgpu(Some(card(number)?)),
            (_, Some(("cuda", number))) => Self::Cuda(card(number)?),
            _ if name.contains("://") => Self::Server(name.to_owned()),
            _ => {
                bail!("a device is cpu, wgpu, wgpu:N, cuda, cuda:N, or the URL that `serve` prints")
            }
        })
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Wgpu(None) => f.write_str("wgpu"),
            Self::Cuda(0) => f.write_str("cuda"),
            Self::Wgpu(Some(card)) => write!(f, "wgpu:{card}"),
            Self::Cuda(card) => write!(f, "cuda:{card}"),
            Self::Server(url) => f.write_str(url),
        }
    }
}

impl DeviceName {
    /// The device of this name, if the build has it and it works.
    pub fn checked(&self, device: Option<Result<Device>>) -> Result<Device> {
        let feature = match self {
            Self::Cuda(_) => "cuda",
            Self::Server(_) => "remote",
            _ => "wgpu",
        };
        let device = device
            .ok_or_else(|| anyhow!("--device {self} needs a build with --features {feature}"))??;
        // A kernel that fails its first check says so in the log.
        crate::exit::show_log("burn_quant=warn");
        // CubeCL panics, with the cause, where there is no adapter or driver.
        let works = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| device.sync()));
        ensure!(matches!(works, Ok(Ok(()))), "no {self} device could be opened");
        Ok(device)
    }
}
