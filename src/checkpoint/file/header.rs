//! What every container's header gives.

use super::{Entry, Metadata};

pub const MAX_TENSORS: usize = 1 << 20;

/// One file's header, with the place where each tensor starts.
pub struct Header {
    pub len: u64,
    pub metadata: Metadata,
    pub tensors: Vec<(Entry, u64)>,
}
