//! [`burn_quant_suite`] under its first name. This package also holds burn-quant's own tests.

pub use burn_quant_suite::*;
