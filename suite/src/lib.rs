#![doc = include_str!("../README.md")]

mod case;
mod cases;
mod compare;
mod dense;
mod oracle;
mod schemes;
mod subject;
mod suite;

use burn::backend::Backend;
use libtest_mimic::Arguments;

pub use case::{Case, Outcome};
pub use libtest_mimic::Trial;
pub use suite::{Extension, Suite};

/// Every case, for a backend that has every [`Extension`].
pub fn cases<B: Backend>(device: B::Device) -> Vec<Case> {
    Suite::<B>::new(device).with(Extension::ALL).cases()
}

/// As [`cases()`], each as a test whose name starts with `backend`.
pub fn trials<B: Backend>(backend: &str, device: B::Device) -> Vec<Trial> {
    Suite::<B>::new(device).with(Extension::ALL).trials(backend)
}

/// Runs the tests that the command line selects, and exits with their status.
pub fn run(backends: impl IntoIterator<Item = Vec<Trial>>) -> ! {
    libtest_mimic::run(&Arguments::from_args(), backends.into_iter().flatten().collect()).exit()
}
