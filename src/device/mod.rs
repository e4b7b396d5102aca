//! A device on which any Burn model holds its weights packed.
//!
//! Burn's list of backends is closed, but a device group of one member runs any backend, in this
//! process and on the caller's thread. That backend is [`Hybrid`], and the device that does its work
//! is the *member*: Flex, or a GPU.

mod backend;
mod convolution;
mod factored;
mod float;
mod forward;
mod handover;
mod ops;
mod shield;
mod tuned;
mod view;
mod watch;

use std::sync::{PoisonError, RwLock};

use burn::backend::{DispatchDevice, GroupDevice};
use burn::tensor::Device;

use self::backend::Hybrid;
use crate::{Error, Result};

pub(crate) use handover::{from_host, from_member, from_view, on_host, to_member, to_view};
#[cfg(feature = "cubecl")]
pub(crate) use shield::on_this_thread;
pub(crate) use view::View;
pub(crate) use watch::{Sight, Watcher};

struct Known {
    group: GroupDevice,
    member: Device,
    index: usize,
}

/// Burn keeps a group for the rest of the process, so each is made once.
static KNOWN: RwLock<Vec<Known>> = RwLock::new(Vec::new());

/// The CPU, as a device on which Burn's own layers can hold their weights packed.
///
/// Use it in place of `Device::flex()`. Every call returns the same device.
///
/// ```
/// use burn::prelude::*;
/// use burn_quant::{Format, QuantizeModule};
///
/// let device = burn_quant::device();
/// let mut layer = nn::LinearConfig::new(256, 64).init(&device);
/// assert_eq!(layer.quantize(Format::Q4_0)?.bits_per_weight(), 4.5);
/// assert_eq!(layer.forward(Tensor::<2>::ones([3, 256], &device)).dims(), [3, 64]);
/// # Ok::<(), burn_quant::Error>(())
/// ```
pub fn device() -> Device {
    nth_device(0)
}

/// One of many CPU devices, for threads that are to run side by side. The first is [`device`].
///
/// Threads that share a device take turns, op by op. Give each a device, and a clone of the model
/// that has been moved there: the clones share their packed weights.
///
/// ```
/// use burn::prelude::*;
/// use burn_quant::{Format, QuantizeModule};
///
/// let mut model = nn::LinearConfig::new(256, 64).init(&burn_quant::device());
/// model.quantize(Format::Q8_0)?;
/// std::thread::scope(|scope| {
///     for device in (0..4).map(burn_quant::nth_device) {
///         let mut model = model.clone();
///         model.move_quantized(&device)?;
///         scope.spawn(move || model.forward(Tensor::<2>::ones([1, 256], &device)));
///     }
///     Ok::<(), burn_quant::Error>(())
/// })?;
/// # Ok::<(), burn_quant::Error>(())
/// ```
pub fn nth_device(index: usize) -> Device {
    group_over(Device::flex(), index)
}

/// As [`device`], with another backend's device doing the work, such as `Device::wgpu(..)` or
/// `Device::cuda(0)`.
///
/// Every call with one device returns the same device, with autodiff if `device` has it.
///
/// # Errors
///
/// If this build has no kernels for the device.
pub fn device_on(device: &Device) -> Result<Device> {
    if group_of(device).is_some() {
        return Ok(device.clone());
    }
    check_kernels(device)?;
    Ok(group_over(device.clone().without_autodiff(), 0).with_autodiff_context_from(device))
}

fn group_over(member: Device, index: usize) -> Device {
    let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    if let Some(one) = known.iter().find(|one| one.index == index && one.member == member) {
        return Device::new(one.group);
    }
    let members = [burn_group::MemberDevice {
        device: member.as_dispatch().clone(),
        settings: member.settings(),
    }];
    let group = GroupDevice::with_member_settings::<Hybrid>(&members)
        .expect("a device runs its own default types");
    known.push(Known { group, member, index });
    Device::new(group)
}

fn find<T>(device: &Device, read: impl FnOnce(&Known) -> T) -> Option<T> {
    let DispatchDevice::Group(group) = *device.clone().without_autodiff().as_dispatch() else {
        return None;
    };
    let known = KNOWN.read().unwrap_or_else(PoisonError::into_inner);
    known.iter().find(|one| one.group == group).map(read)
}

/// The group behind a device, if it is one of this module's.
pub(crate) fn group_of(device: &Device) -> Option<GroupDevice> {
    find(device, |one| one.group)
}

/// The device that holds a device's memory, which for most is the device itself.
pub(crate) fn member_of(device: &Device) -> Device {
    find(device, |one| one.member.clone().with_autodiff_context_from(device))
        .unwrap_or_else(|| device.clone())
}

pub(crate) fn check_kernels(device: &Device) -> Result<()> {
    match member_of(device).without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => Ok(()),
        #[cfg(feature = "cubecl")]
        DispatchDevice::Cube(_) => Ok(()),
        _ => Err(Error::Device(format!("this build of burn-quant has no kernels for {device:?}"))),
    }
}
