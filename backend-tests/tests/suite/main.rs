//! The shared cases on each of burn-quant's backends.

#[cfg(feature = "gpu")]
mod float16;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "gpu")]
mod kernels;
#[cfg(feature = "gpu")]
mod moves;
#[cfg(feature = "gpu")]
mod stock;

use burn::backend::{Autodiff, Backend, Dispatch, Flex};
use burn::tensor::Device;
use burn_quant::Packed;
use burn_quant_suite::{Extension, Suite, Trial, run};

/// The cases that Burn decides itself, before any device is asked.
const AHEAD_OF_THE_DEVICE: [&str; 18] = [
    // It decodes for `gather`, `cat`, `repeat_dim`, sorting and extremes, and quantizes the result anew.
    "layout::gather",
    "layout::cat",
    "layout::repeat_dim",
    "chains",
    "order::along_an_axis",
    "order::magnitudes",
    "order::overall",
    "order::sort",
    "edges::empty",
    "faults::full_range_values_do_not_shrink",
    "faults::parts_of_a_single_block_are_its_values",
    // It finds the scales: for whole blocks alone, in the tensor's float type, and NaN included.
    "encoding::short_blocks",
    "encoding::float_types",
    "edges::not_finite",
    "faults::a_layer_of_ten_outputs_takes_blocks_of_32",
    // It works out the scheme of a view for itself, and keeps the block when the rank changes.
    "layout::reshape",
    "faults::a_transposed_row_flattens",
    "edges::a_block_moved_beyond_five_axes",
];

fn with_all_extensions<B: Backend>(name: &str, device: B::Device) -> Vec<Trial> {
    Suite::<B>::new(device).with(Extension::ALL).trials(name)
}

fn on_device(name: &str, device: &Device) -> Vec<Trial> {
    // A group uploads data when it is first used, so that is when it refuses any.
    let suite = Suite::<Dispatch>::new(device.as_dispatch().clone())
        .with(Extension::ALL)
        .skip("refusals::a_code_that_does_not_exist");
    AHEAD_OF_THE_DEVICE.into_iter().fold(suite, Suite::skip).trials(name)
}

fn main() {
    // Burn's `Autodiff` forwards these groups' ops, and answers the others with its own defaults.
    let forwarded = |trial: &Trial| {
        ["encoding", "data", "permute", "flip", "reshape"]
            .iter()
            .any(|name| trial.name().contains(&format!("::{name}::")))
    };
    #[cfg(feature = "remote")]
    let server = burn_quant::remote::Server::start("token").unwrap();
    run([
        with_all_extensions::<Packed<Flex>>("packed_flex", Default::default()),
        with_all_extensions::<Autodiff<Packed<Flex>>>("autodiff_packed_flex", Default::default())
            .into_iter()
            .filter(forwarded)
            .collect(),
        on_device("device", &burn_quant::device()),
        #[cfg(feature = "remote")]
        on_device("served", &burn_quant::device_on(&server.device().unwrap()).unwrap()),
        #[cfg(feature = "gpu")]
        gpu::trials(),
    ]);
}
