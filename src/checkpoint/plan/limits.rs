//! What a load may take.

/// What a load may take. The default limits nothing but the memory that there is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most tensors to make.
    pub tensors: Option<u64>,
    /// The most bytes in all of them.
    pub total_bytes: Option<u64>,
    /// The most bytes in one of them.
    pub buffer_bytes: Option<u64>,
    /// The bytes of the host's available memory to leave free.
    pub host_reserve: u64,
    /// The bytes of each GPU's memory to leave free, where it states its size.
    pub device_reserve: u64,
}
