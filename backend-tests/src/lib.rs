//! Quantization test cases, written once and run on any Burn backend.
//!
//! Give a test target `harness = false`, and one line for each backend:
//!
//! ```no_run
//! use burn::backend::Flex;
//!
//! backend_tests::run([backend_tests::trials::<Flex>("flex", Default::default())]);
//! ```
//!
//! A case is named `backend::group::case`, and `cargo test NAME` selects by any part of that.

mod cases;
mod dense;
mod oracle;
mod schemes;
mod subject;

use burn::backend::Backend;
use libtest_mimic::Arguments;

pub use libtest_mimic::Trial;

/// One case, ready to run on its device. It fails by panicking.
#[non_exhaustive]
pub struct Case {
    /// The part of the contract that it checks, such as `layout`.
    pub group: &'static str,
    /// Its name within the group.
    pub name: String,
    /// Whether the device lacks a float type that it needs, so that it must not run.
    pub skipped: bool,
    /// Runs it.
    pub run: Box<dyn FnOnce() + Send>,
}

/// Every case, for one device.
pub fn cases<B: Backend>(device: B::Device) -> Vec<Case> {
    cases::all::<B>(device)
}

/// Every case as a test whose name starts with `backend`.
pub fn trials<B: Backend>(backend: &str, device: B::Device) -> Vec<Trial> {
    let trial = |Case { group, name, skipped, run }| {
        Trial::test(format!("{backend}::{group}::{name}"), move || {
            run();
            Ok(())
        })
        .with_ignored_flag(skipped)
    };
    cases::<B>(device).into_iter().map(trial).collect()
}

/// Runs the tests that the command line selects, and exits with their status.
pub fn run(backends: impl IntoIterator<Item = Vec<Trial>>) -> ! {
    libtest_mimic::run(&Arguments::from_args(), backends.into_iter().flatten().collect()).exit()
}
