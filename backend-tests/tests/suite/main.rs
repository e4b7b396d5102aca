//! The shared cases on each of burn-quant's backends.

#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "gpu")]
mod kernels;

use backend_tests::{run, trials};
use burn::backend::{Autodiff, Flex};
use burn_quant::Packed;

fn main() {
    // Burn's `Autodiff` forwards these groups' ops, and answers the others with its own defaults.
    let forwarded = |trial: &backend_tests::Trial| {
        ["encoding", "data", "permute", "flip", "reshape"]
            .iter()
            .any(|name| trial.name().contains(&format!("::{name}::")))
    };
    run([
        trials::<Packed<Flex>>("packed_flex", Default::default()),
        trials::<Autodiff<Packed<Flex>>>("autodiff_packed_flex", Default::default())
            .into_iter()
            .filter(forwarded)
            .collect(),
        trials::<burn::backend::Dispatch>("device", burn_quant::device().as_dispatch().clone()),
        #[cfg(feature = "gpu")]
        gpu::trials(),
    ]);
}
