//! Planning: which tensor of a file goes where in a module, and in what form.

mod candidates;
mod fit;
mod limits;
mod loader;
mod memory;
mod planner;
mod route;
mod sample;
mod slots;
mod steps;
mod target;
mod transform;

pub use limits::Limits;
pub use loader::Loader;
pub use memory::host_available;
#[cfg(feature = "testing")]
pub use memory::room_in;
pub use route::{Places, Route};
pub use slots::{Filling, fill, slots};
pub use steps::{LeftOut, Output, Plan, Source};
pub use target::{Made, Method, Target, has_own_rows, matrix};
pub use transform::{Along, Transform};
