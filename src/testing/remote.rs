//! Gives a server's handler requests that no client of this crate's would make.

use burn::backend::ir::HandleKind;
use burn::backend::ops::IntTensorOps;
use burn::backend::{Dispatch, TensorData};
use burn::tensor::Device;
pub use burn_quant_kernels::format::scheme::Transfer;
pub use burn_quant_kernels::format::{SchemeLayout, SentLayout};

use crate::Result;
pub use crate::ops::remote::Request;
use crate::remote::answer::run;

/// The request arrives as it would from a client, with buffers of so many words of zeros.
pub fn answer(request: &Request, buffers: &[usize]) -> Result<()> {
    let device = Device::flex().as_dispatch().clone();
    let zeros = |&len: &usize| {
        HandleKind::Int(Dispatch::int_from_data(TensorData::zeros::<u32, _>([len]), &device))
    };
    run(Request::from_scalars(&request.to_scalars())?, buffers.iter().map(zeros).collect(), &device)
        .map(drop)
}
