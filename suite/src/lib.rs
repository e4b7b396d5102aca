#![doc = include_str!("../README.md")]

mod case;
mod cases;
mod compare;
mod dense;
mod extension;
mod oracle;
mod schemes;
mod subject;
mod suite;

use libtest_mimic::Arguments;

pub use case::{Case, Outcome};
pub use extension::Extension;
pub use libtest_mimic::Trial;
pub use suite::Suite;

/// Runs the tests that the command line selects, and exits with their status.
pub fn run(backends: impl IntoIterator<Item = Vec<Trial>>) -> ! {
    libtest_mimic::run(&Arguments::from_args(), backends.into_iter().flatten().collect()).exit()
}
