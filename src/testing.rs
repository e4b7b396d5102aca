//! Forces a GPU kernel or prints it, for this repository's tests. Nothing here is part of the API.

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{TensorData, read_sync};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::{CubeBackend, CubeDevice};

pub use crate::cube::{Kernel, cuda_sources};
use crate::format::{Buffer, Product};
use crate::{Compute, QTensor};

/// `input · weightᵀ`, or with `sums_rows` `input · weight`, into an output that starts as NaN.
pub fn multiply(
    device: &CubeDevice,
    kernel: Kernel,
    compute: Compute,
    sums_rows: bool,
    weight: &QTensor,
    input: TensorData,
) -> TensorData {
    let (product, (words, layout)) = (Product { sums_rows, compute }, weight.raw());
    let dims = product.output_dims(input.shape(), layout);
    let nan = TensorData::full(dims, f32::NAN).convert_dtype(input.dtype());
    let [input, out] = [input, nan].map(|data| CubeBackend::float_from_data(data, device));
    let packed = Buffer::new(CubeBackend::int_from_data(words, device), layout.clone());
    let out = crate::cube::multiply(kernel, input, &packed, product, into_contiguous(out));
    read_sync(CubeBackend::float_into_data(out)).expect("the kernel ran")
}
