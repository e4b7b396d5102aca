//! A device on which any Burn model holds its weights packed.
//!
//! Burn's list of backends is closed, but a device group of one member runs any backend, in this
//! process and on the caller's thread. That backend is [`Hybrid`], and the device that does its work
//! is the *member*: Flex, a GPU or a server. Packed weights may instead be split among several members.

mod backend;
mod engine;
mod float;
mod forward;
mod handover;
mod ops;
mod view;
mod watch;

use std::sync::{Arc, PoisonError, RwLock};

use burn::backend::ops::FloatTensorOps;
use burn::backend::{DispatchDevice, FloatDType, GroupDevice};
use burn::tensor::Device;
use burn_group::GroupBackend;
use burn_router::RouterClient;

use self::backend::Hybrid;
use crate::{Error, Result};

pub use handover::{from_backend, to_backend};
pub(crate) use handover::{from_host, from_member, from_view, on_host, to_member, to_view};
pub(crate) use view::View;
pub(crate) use watch::{Sight, Watcher};

/// Far more tensors than loading a model makes. Skipping so many takes a few milliseconds.
const ID_SPACING: usize = 1_000_003;

struct Known {
    group: GroupDevice,
    member: Device,
    /// Those that hold the parts of its packed weights, if they are split.
    members: Option<Arc<[Device]>>,
}

/// Burn keeps a group for the rest of the process, so each is made once.
static KNOWN: RwLock<Vec<Known>> = RwLock::new(Vec::new());

/// The CPU, as a device on which Burn's own layers can hold their weights packed.
///
/// Use it in place of `Device::flex()`. Every call returns the same device, and threads that share it run side by side.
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
    group_over(Device::flex(), None)
}

/// As [`device`], with another backend's device doing the work, such as `Device::wgpu(..)`,
/// `Device::cuda(0)` or, with the `remote` feature, a server's.
///
/// Every call with one device returns the same device, with autodiff if `device` has it.
///
/// # Errors
///
/// If this build has no kernels for the device, or it is on a server that has none.
pub fn device_on(device: &Device) -> Result<Device> {
    if group_of(device).is_some() {
        return Ok(device.clone());
    }
    check_kernels(device)?;
    Ok(group_over(device.clone().without_autodiff(), None).with_autodiff_context_from(device))
}

/// As [`device_on`], with each packed weight split among several devices, so that a model may be larger than any of them.
///
/// Each holds and multiplies an equal share of every weight's rows. Everything else, such as activations and float
/// weights, stays on the first that is not a server's, or else on the CPU. A device that is named twice gets two shares.
///
/// Every call with one list returns the same device, with autodiff if the first of the list has it.
///
/// ```
/// use burn::prelude::*;
/// use burn_quant::{Format, QuantizeModule};
///
/// // Two cards would be `Device::cuda(0)` and `Device::cuda(1)`.
/// let device = burn_quant::device_across(&[Device::flex(), Device::flex()])?;
/// let mut layer = nn::LinearConfig::new(256, 64).init(&device);
/// layer.quantize(Format::Q4_K)?;
/// assert_eq!(layer.forward(Tensor::<2>::ones([3, 256], &device)).dims(), [3, 64]);
/// # Ok::<(), burn_quant::Error>(())
/// ```
///
/// # Errors
///
/// If the list is empty, or as [`device_on`] for any of it.
pub fn device_across(devices: &[Device]) -> Result<Device> {
    let first = match devices {
        [] => return Err(Error::Device("a weight cannot be split among no devices".to_owned())),
        [only] => return device_on(only),
        [first, ..] => first,
    };
    devices.iter().try_for_each(check_kernels)?;
    let own = |device| {
        members_of(device)
            .map_or_else(|| vec![member_of(device).without_autodiff()], |all| all.to_vec())
    };
    let members: Arc<[Device]> = devices.iter().flat_map(own).collect();
    let lead = members.iter().find(|member| !is_remote(member)).cloned();
    Ok(group_over(lead.unwrap_or_else(Device::flex), Some(members))
        .with_autodiff_context_from(first))
}

fn is_remote(member: &Device) -> bool {
    match member.as_dispatch() {
        #[cfg(feature = "remote")]
        DispatchDevice::Remote(_) => true,
        _ => false,
    }
}

fn group_over(member: Device, members: Option<Arc<[Device]>>) -> Device {
    let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    if let Some(one) = known.iter().find(|one| one.member == member && one.members == members) {
        return Device::new(one.group);
    }
    add_group(&mut known, member, members)
}

/// A device on the CPU that nothing else uses, whose tables of tensors then do not grow in a measurement.
#[cfg(feature = "testing")]
pub fn private_device() -> Device {
    // The shared device must be the first that is found.
    device();
    add_group(&mut KNOWN.write().unwrap_or_else(PoisonError::into_inner), Device::flex(), None)
}

fn add_group(known: &mut Vec<Known>, member: Device, members: Option<Arc<[Device]>>) -> Device {
    let only = [burn_group::MemberDevice {
        device: member.as_dispatch().clone(),
        settings: member.settings(),
    }];
    let group = GroupDevice::with_member_settings::<Hybrid>(&only)
        .expect("a device runs its own default types");
    skip_ids(group, known.len() * ID_SPACING);
    known.push(Known { group, member, members });
    Device::new(group)
}

/// Burn numbers each group's tensors from one, and some ops, such as a lookup, do not check that their
/// operands share a device. One would then take another tensor that has the same number.
fn skip_ids(group: GroupDevice, count: usize) {
    let client = GroupBackend::float_empty([0].into(), &group, FloatDType::F32).client.clone();
    (0..count).for_each(|_| _ = client.create_empty_handle());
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

/// Those that a device splits its packed weights among, if it does.
pub(crate) fn members_of(device: &Device) -> Option<Arc<[Device]>> {
    find(device, |one| one.members.clone())?
}

pub(crate) fn check_kernels(device: &Device) -> Result<()> {
    match member_of(device).without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => Ok(()),
        #[cfg(feature = "cubecl")]
        DispatchDevice::Cube(device) => crate::ops::check_toolkit(device),
        #[cfg(feature = "remote")]
        DispatchDevice::Remote(server) => {
            crate::ops::remote::greet(server, || format!("{server:?}"))
        }
        _ => Err(Error::Device(format!("this build of burn-quant has no kernels for {device:?}"))),
    }
}

/// What to tell whoever asks a packed weight for gradients.
pub(crate) const UNFROZEN: &str = "a packed weight was unfrozen, and cannot be trained as it is; \
    call quantize_trainable to train its values, train_scales to train its scales, or attach_adapters";
