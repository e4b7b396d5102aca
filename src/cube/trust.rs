//! Lets a fast kernel run only where it has matched the portable one.

use core::fmt;
use core::hash::{BuildHasher, Hash};
use std::collections::BTreeMap;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{PoisonError, RwLock};

use burn::backend::{ExecutionError, TensorData};
use cubecl::prelude::Client;

/// A result as it was read back from the device.
pub type Read = Result<TensorData, ExecutionError>;

/// For the hash of each device and kernel.
static VERDICTS: RwLock<BTreeMap<u64, bool>> = RwLock::new(BTreeMap::new());

/// Stands for something on one device.
pub fn variant(client: &Client, what: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((client.service_id(), what))
}

/// A browser cannot wait for a result, and a graph that is being captured must not.
pub fn can_wait(client: &Client) -> bool {
    !cfg!(target_family = "wasm") && !client.is_capturing()
}

/// Whether `kernel` may run on a device. The first call compares the two results, and warns if they differ.
///
/// `tolerance` is a share of the largest value. A rounding of the results' type comes on top.
pub fn is_trusted(
    client: &Client,
    kernel: impl Hash,
    name: fmt::Arguments<'_>,
    tolerance: f32,
    portable: impl FnOnce() -> Read,
    fast: impl FnOnce() -> Read,
) -> bool {
    let key = variant(client, kernel);
    if let Some(&verdict) = VERDICTS.read().unwrap_or_else(PoisonError::into_inner).get(&key) {
        return verdict;
    }
    if !can_wait(client) {
        return false;
    }
    // First, so that no reused memory holds the right result for a kernel that writes nothing.
    let actual = catch_unwind(AssertUnwindSafe(fast));
    // Zeros or NaN prove nothing, so a later call decides.
    let Some(expected) = portable().ok().filter(|data| peak(data).is_normal()) else {
        return false;
    };
    let fault = match actual {
        Ok(Ok(actual)) => mismatch(&actual, &expected, tolerance),
        Ok(Err(error)) => Some(format!("it did not run: {error}")),
        Err(_) => Some("its launch panicked".to_owned()),
    };
    if let Some(fault) = &fault {
        let device = &client.properties().identity.name;
        log::warn!(
            "the GPU kernel for {name} is not used on {device}, and a slower one is: {fault}"
        );
    }
    // No lock is held meanwhile, since under fusion the device's own thread asks too.
    VERDICTS.write().unwrap_or_else(PoisonError::into_inner).insert(key, fault.is_none());
    fault.is_none()
}

/// NaN if any value is.
fn peak(data: &TensorData) -> f32 {
    data.iter::<f32>().map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0)
}

fn mismatch(actual: &TensorData, expected: &TensorData, tolerance: f32) -> Option<String> {
    let rounding = expected.dtype().finfo().map_or(0.0, |info| info.epsilon as f32);
    let bound = (tolerance + 2.0 * rounding) * peak(expected);
    let mut pairs = actual.iter::<f32>().zip(expected.iter::<f32>());
    let (actual, expected) = pairs.find(|(a, b)| a.is_nan() || (a - b).abs() > bound)?;
    Some(format!("it gave {actual} in place of {expected}"))
}
