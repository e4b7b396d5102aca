//! [`Compute`] as types, for the second parameter of [`Packed`](crate::Packed).

use core::fmt::Debug;

use crate::Compute;

/// A type that stands for a [`Compute`] mode.
pub trait ComputeType: Clone + Debug + Default + Send + Sync + 'static {
    /// The mode.
    const COMPUTE: Compute;

    /// Hears the shape of a result that may be far larger than its operands, before it is made.
    #[doc(hidden)]
    #[inline(always)]
    fn admit(_dims: impl FnOnce() -> Vec<usize>) {}
}

/// [`Compute::Exact`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Exact;

impl ComputeType for Exact {
    const COMPUTE: Compute = Compute::Exact;
}

/// [`Compute::Int8`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Int8;

impl ComputeType for Int8 {
    const COMPUTE: Compute = Compute::Int8;
}

/// [`Compute::Float16`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Float16;

impl ComputeType for Float16 {
    const COMPUTE: Compute = Compute::Float16;
}
