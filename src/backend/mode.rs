//! [`Compute`] as types, for the second parameter of [`Packed`](crate::Packed).

use core::fmt::Debug;

use crate::Compute;

/// A type that stands for a [`Compute`] mode.
pub trait Mode: Clone + Debug + Default + Send + Sync + 'static {
    /// The mode.
    const COMPUTE: Compute;
}

/// [`Compute::Exact`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Exact;

impl Mode for Exact {
    const COMPUTE: Compute = Compute::Exact;
}

/// [`Compute::Int8`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Int8;

impl Mode for Int8 {
    const COMPUTE: Compute = Compute::Int8;
}
