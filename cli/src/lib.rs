//! What the `burn-quant` program shares with this repository's examples and benchmarks: finding a
//! model's files, the usual options, and progress bars. It changes with every release.
#![allow(missing_docs)]

pub mod device;
pub mod exit;
pub mod files;
mod hub;
pub mod memory;
pub mod precision;
pub mod progress;
mod read;
pub mod timing;

use std::num::NonZero;

/// Sizes the pool that all kernels run in. The default is a thread for each core.
pub fn use_threads(threads: Option<NonZero<usize>>) -> anyhow::Result<()> {
    let threads = threads.map_or(0, NonZero::get);
    Ok(rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?)
}
