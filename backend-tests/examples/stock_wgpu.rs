//! Prints how Burn's own GPU backend fares on the shared cases, with every extension tried.

#[path = "common/table.rs"]
mod table;

use backend_tests::{Extension, Suite};
use burn::backend::DispatchDevice;
use burn::tensor::Device;
use burn_cubecl::Cube;

fn main() {
    let device = Device::wgpu(Default::default());
    let DispatchDevice::Cube(device) = device.as_dispatch() else {
        unreachable!("wgpu is a CubeCL runtime");
    };
    table::print(Suite::<Cube>::new(device.clone()).with(Extension::ALL).cases());
}
