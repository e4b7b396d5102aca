//! Refuses a tensor that the server has no memory for. A failed allocation would end every session.

use crate::checkpoint::host_available;
use crate::compute::ComputeType;
use crate::error::or_panic;
use crate::{Compute, Error, Result};

/// Asking the system takes too long for smaller tensors.
const ASKED_FROM: u64 = 64 << 20;

/// For a tensor of this shape, at the four bytes a value that kernels work in.
pub fn check_room(dims: &[usize]) -> Result<()> {
    let bytes = dims.iter().fold(4u64, |bytes, &len| bytes.saturating_mul(len as u64));
    match (bytes >= ASKED_FROM).then(host_available).flatten() {
        Some(free) if bytes > free => Err(Error::Remote(format!(
            "a tensor of shape {dims:?} takes {bytes} bytes, and the server has {free} free"
        ))),
        _ => Ok(()),
    }
}

/// Computes as Burn's quantized tensors do on the device, and checks the size of results.
#[derive(Clone, Copy, Debug, Default)]
pub struct Guarded;

impl ComputeType for Guarded {
    const COMPUTE: Compute = Compute::Float16;

    /// Burn ends the session whose op has panicked.
    fn admit(dims: impl FnOnce() -> Vec<usize>) {
        or_panic(check_room(&dims()), "a request is refused");
    }
}
