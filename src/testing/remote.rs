//! Sends a server requests that no client of this crate's would.

use burn::backend::ops::IntTensorOps;
use burn::backend::{DType, DispatchDevice, Remote, TensorData, read_sync};
use burn::tensor::Device;
pub use burn_quant_kernels::format::scheme::Transfer;
pub use burn_quant_kernels::format::{SchemeLayout, SentLayout};

pub use crate::ops::remote::Request;
use crate::ops::remote::send;

/// Why a request is refused, if it is. It gets buffers of so many words of zeros.
pub fn refusal(device: &Device, request: &Request, buffers: &[usize]) -> Option<String> {
    let DispatchDevice::Remote(server) = device.as_dispatch() else { panic!("it is no server's") };
    let zeros = |&len: &usize| Remote::int_from_data(TensorData::zeros::<u32, _>([len]), server);
    let result =
        send(server, request, buffers.iter().map(zeros).collect(), ([1].into(), DType::U32));
    read_sync(Remote::int_into_data(result)).err().map(|error| error.to_string())
}
