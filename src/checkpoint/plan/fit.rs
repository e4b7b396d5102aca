//! Holds a plan against its limits and against the memory that there is.

use burn::tensor::Device;

use super::{Plan, Target, host_available};
use crate::device::{member_of, members_of};
use crate::{Error, Result};

impl Plan {
    pub(crate) fn check_limits(&self) -> Result<()> {
        let limits = &self.loader.limits;
        let hold = |what: &str, needed: u64, available: Option<u64>| match available {
            Some(available) if needed > available => {
                Err(Error::limit(what.to_owned(), needed, available))
            }
            _ => Ok(()),
        };
        let outputs = || self.sources().iter().flat_map(|source| &source.outputs);
        hold("tensors", outputs().count() as u64, limits.tensors)?;
        hold("bytes in all", self.total_bytes(), limits.total_bytes)?;
        for output in outputs() {
            hold("bytes in one buffer", output.bytes as u64, limits.buffer_bytes)
                .map_err(|error| error.in_tensor(&output.name))?;
        }

        let mut by_device: Vec<(Device, u64)> = vec![(Device::flex(), self.scratch_bytes())];
        for output in outputs() {
            let members =
                members_of(&output.device).filter(|_| matches!(output.target, Target::Packed(..)));
            let holders =
                members.unwrap_or_else(|| [member_of(&output.device).without_autodiff()].into());
            let share = output.bytes.div_ceil(holders.len()) as u64;
            for device in holders.iter() {
                match by_device.iter_mut().find(|(known, _)| known == device) {
                    Some((_, bytes)) => *bytes += share,
                    None => by_device.push((device.clone(), share)),
                }
            }
        }
        hold(
            "bytes on the host",
            by_device[0].1,
            host_available().map(|bytes| bytes.saturating_sub(limits.host_reserve)),
        )?;
        by_device[1..].iter().try_for_each(|(device, bytes)| {
            let taken = device
                .memory_pool_usage()
                .map_or(0, |usage| usage.bytes_in_use)
                .saturating_add(limits.device_reserve);
            hold(
                &format!("bytes on {device:?}"),
                *bytes,
                device.memory_capacity().map(|capacity| capacity.saturating_sub(taken)),
            )
        })
    }
}
