//! What a device can do, and the modes that suit it.

use burn::tensor::Device;

use super::{Mode, Policy};
use crate::{Error, Result};

/// What kind of processor a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceClass {
    /// A CPU.
    Cpu,
    /// A consumer or workstation card, or one that is not known.
    Consumer,
    /// A data-centre card.
    DataCentre,
}

/// What a device reports about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Its kind.
    pub class: DeviceClass,
    /// Whether it has matrix units for FP8 that this crate's kernels use.
    pub fp8_matrix: bool,
}

impl DeviceClass {
    /// The class of a card, from its name as the driver gives it.
    pub fn of_card(name: &str) -> Self {
        const MODELS: &[&str] = &[
            "P100", "V100", "V100S", "T4", "T4G", "A2", "A10", "A10G", "A16", "A30", "A40", "A100",
            "A800", "L2", "L4", "L20", "L40", "L40S", "H20", "H100", "H200", "H800", "GH200",
            "B100", "B200", "B300", "GB200", "GB300",
        ];
        let known = |word: &str| MODELS.contains(&word) || word.eq_ignore_ascii_case("Instinct");
        if name.split(|c: char| !c.is_ascii_alphanumeric()).any(known) {
            Self::DataCentre
        } else {
            Self::Consumer
        }
    }
}

impl Capabilities {
    /// A record for a device that need not be at hand.
    pub fn new(class: DeviceClass, fp8_matrix: bool) -> Self {
        Self { class, fp8_matrix }
    }

    /// Asks the device.
    #[cfg_attr(not(feature = "cubecl"), allow(unused_variables))]
    pub fn of(device: &Device) -> Self {
        #[cfg(feature = "cubecl")]
        if let burn::backend::DispatchDevice::Cube(device) =
            crate::device::member_of(device).without_autodiff().as_dispatch()
        {
            let client = device.client();
            let class = DeviceClass::of_card(&client.properties().identity.name);
            return Self::new(class, crate::cube::has_fp8_units(&client));
        }
        Self::new(DeviceClass::Cpu, false)
    }

    /// The modes that `auto` tries, in order.
    pub fn ladder(&self) -> Vec<Mode> {
        match (self.class, self.fp8_matrix) {
            (DeviceClass::DataCentre, true) => vec![Mode::Fp8Dynamic, Mode::Int8, Mode::Fp8],
            (DeviceClass::Consumer, true) => vec![Mode::Int8, Mode::Fp8Dynamic, Mode::Fp8],
            _ => vec![Mode::Int8, Mode::Fp8],
        }
    }
}

impl Policy {
    pub(super) fn check_allowed(&self, mode: Mode) -> Result<()> {
        match self.profile.deny.contains(&mode) {
            true => {
                Err(Error::Policy(format!("the profile {:?} denies {mode}", self.profile.name)))
            }
            false => Ok(()),
        }
    }

    /// The mode that a request comes to, with each fallback on the way.
    ///
    /// `scheduled` says whether any block is kept float.
    pub(crate) fn resolve(
        &self,
        asked: Mode,
        ladder: &[Mode],
        scheduled: bool,
        probe: impl Fn(Mode) -> Result<()>,
    ) -> Result<(Mode, Vec<String>)> {
        let mut fallbacks = Vec::new();
        let rungs = match asked {
            Mode::Auto if self.profile.auto_stays_float => &[][..],
            Mode::Auto => ladder,
            _ => &[asked],
        };
        for &(mut mode) in rungs {
            let mut attempt = || {
                self.check_allowed(mode)?;
                if mode == Mode::Int8 && self.profile.int8_needs_schedule && !scheduled {
                    fallbacks.push(
                        "int8 needs blocks that are kept float, so it falls back to fp8".to_owned(),
                    );
                    mode = Mode::Fp8;
                    self.check_allowed(mode).map_err(|error| {
                        Error::Policy(format!("int8 falls back to fp8, and {error}"))
                    })?;
                }
                probe(mode)
            };
            match attempt() {
                Ok(()) => return Ok((mode, fallbacks)),
                Err(error) if asked == Mode::Auto => fallbacks.push(error.to_string()),
                Err(error) => return Err(error),
            }
        }
        Ok((Mode::None, fallbacks))
    }
}
