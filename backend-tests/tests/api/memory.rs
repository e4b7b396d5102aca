//! Weights stay packed.

use burn::prelude::*;
use burn_quant::{Compute, QTensor};

use crate::support::{device, formats};

#[test]
fn resident_weights_are_within_five_percent_of_the_formats_size() {
    for (format, dims) in
        formats().flat_map(|format| [[64, 256], [1000, 1024]].map(|dims| (format, dims)))
    {
        let packed = QTensor::quantize(Tensor::<2>::zeros(dims, &device()), format).unwrap();
        let nominal = format.bits_per_weight() / 8.0 * (dims[0] * dims[1]) as f64;
        assert!(packed.size_in_bytes() as f64 <= 1.05 * nominal, "{format}, {dims:?}");
    }
}

#[test]
fn products_and_lookups_allocate_far_less_than_the_float_matrix() {
    // The counter sees one thread, so the kernels get no other.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    for format in formats() {
        let weight =
            QTensor::quantize(Tensor::<2>::zeros([1024, 1024], &device()), format).unwrap();
        let input = Tensor::<2>::ones([8, 1024], &device());
        let work = || {
            weight.linear(input.clone(), Compute::Exact).unwrap();
            weight.linear(input.clone(), Compute::Int8).unwrap();
            weight.select_rows(Tensor::from_data([5, 900], &device())).unwrap();
        };
        let peak = pool.install(|| allocation_counter::measure(work).bytes_max);
        assert!((32 * 1024..256 * 1024).contains(&peak), "{format}: {peak} bytes");
    }
}
