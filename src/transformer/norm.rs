use burn::nn::RmsNorm;
use burn::tensor::Tensor;
use burn_quant_kernels::cpu::{AnyIsa, elementwise};

use crate::Result;
use crate::device::{from_host, on_host};
use crate::ops::as_f32;
use crate::tensor::check_last_axis;

/// What [`RmsNorm::forward`] gives, in the input's float type.
///
/// # Errors
///
/// If the input's last axis is not the norm's.
pub fn rms_norm<const D: usize>(norm: &RmsNorm, input: Tensor<D>) -> Result<Tensor<D>> {
    let (dims, dtype, gamma) = (input.dims(), input.dtype(), norm.gamma.val());
    check_last_axis("input", &dims, gamma.dims()[0])?;
    let (Some(values), Some(host_gamma)) = (on_host(&input), on_host(&gamma)) else {
        #[cfg(feature = "cubecl")]
        if let Some(output) = super::gpu::rms_norm(norm, &input) {
            return Ok(output);
        }
        return Ok(norm.forward(input.cast(gamma.dtype())).cast(dtype));
    };
    let mut out = vec![0.0; dims.iter().product()];
    elementwise::rms_norm(
        AnyIsa::selected(),
        &as_f32(&values),
        &as_f32(&host_gamma),
        norm.epsilon as f32,
        &mut out,
    );
    Ok(from_host(out, dims, &input))
}
