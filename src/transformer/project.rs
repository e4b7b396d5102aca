use burn::tensor::{Int, Tensor, activation::silu};
use burn_quant_kernels::cpu::{self, AnyIsa, Projection};

use crate::device::{from_host, on_host};
use crate::nn::Routing;
use crate::ops::as_f32;
use crate::tensor::{check_last_axis, split_linears};
use crate::{Error, QExperts, QLinear, Result};

/// Each layer's `forward` of one input. On the CPU that is rounded once and handed to the threads once,
/// and on [several devices](crate::device_across) it travels once.
///
/// # Errors
///
/// As [`QLinear::try_forward`].
pub fn project<const D: usize, const N: usize>(
    layers: [&QLinear; N],
    input: Tensor<D>,
) -> Result<[Tensor<D>; N]> {
    let split = || {
        let weights: Option<Vec<_>> = layers.iter().map(|layer| layer.plain_weight()).collect();
        split_linears(&weights?, &input)
    };
    let outputs: Result<Vec<_>> =
        match fused(&layers, false, &input).map(Ok).or_else(split).transpose()? {
            Some(products) => Ok(layers
                .iter()
                .zip(products)
                .map(|(layer, product)| layer.finish(&input, product))
                .collect()),
            None => layers.iter().map(|layer| layer.try_forward(input.clone())).collect(),
        };
    Ok(outputs?.try_into().unwrap_or_else(|_| unreachable!("there is an output for each layer")))
}

/// `silu(gate.forward(input)) * up.forward(input)`, as [`project`] computes them.
///
/// # Errors
///
/// As [`QLinear::try_forward`], or if the two layers differ in their outputs.
pub fn project_gated<const D: usize>(
    gate: &QLinear,
    up: &QLinear,
    input: Tensor<D>,
) -> Result<Tensor<D>> {
    let [gate_outputs, up_outputs] = [gate, up].map(|layer| layer.weight.dims()[0]);
    check_last_axis("gate's output", &[gate_outputs], up_outputs)?;
    if gate.is_a_bare_product()
        && up.is_a_bare_product()
        && let Some(mut products) = fused(&[gate, up], true, &input)
    {
        return Ok(products.remove(0));
    }
    let [gate, up] = project([gate, up], input)?;
    // As the integer kernel does it, so that a result does not depend on where the weights are.
    if let (Some(gates), Some(values)) = (on_host(&gate), on_host(&up)) {
        let out = cpu::elementwise::gated(AnyIsa::selected(), &as_f32(&gates), &as_f32(&values));
        return Ok(from_host(out, up.dims(), &up));
    }
    #[cfg(feature = "cubecl")]
    if let Some(output) = super::gpu::gate(&gate, &up) {
        return Ok(output);
    }
    Ok(silu(gate) * up)
}

/// As [`project_gated`] for each token's experts, with the shapes of [`QExperts::forward`].
///
/// # Errors
///
/// As [`QExperts::try_forward`], or if the two layers differ in shape.
pub fn project_gated_experts<const D: usize>(
    gate: &QExperts,
    up: &QExperts,
    input: Tensor<D>,
    chosen: Tensor<2, Int>,
) -> Result<Tensor<3>> {
    if gate.dims() != up.dims() {
        let problem = "of the gate's experts is not that of the others";
        return Err(Error::invalid_shape(gate.dims().to_vec(), problem));
    }
    let routing = Routing::new(up.dims(), &input, &chosen)?;
    let one =
        |expert: usize, rows| project_gated(&gate.experts()[expert], &up.experts()[expert], rows);
    routing.fused(up.experts(), Some(gate.experts())).map_or_else(|| routing.one_by_one(one), Ok)
}

/// The products, or with `gated` the one that two make, if the integer kernel takes all of them.
fn fused<const D: usize>(
    layers: &[&QLinear],
    gated: bool,
    input: &Tensor<D>,
) -> Option<Vec<Tensor<D>>> {
    let (isa, dims, values) = (AnyIsa::selected(), input.dims(), on_host(input)?);
    let rows = dims
        .iter()
        .product::<usize>()
        .checked_div(dims[D - 1])
        .filter(|&rows| rows > 0 && !layers.is_empty())?;
    let device = input.device();
    let mut projections = Vec::with_capacity(layers.len());
    for layer in layers {
        let weight =
            layer.multiplier(&device, rows).filter(|weight| weight.extent()[1] == dims[D - 1])?;
        let gate = projections.pop_if(|_| gated).map(|gate: Projection<'_>| gate.weight);
        projections.push(Projection { weight, gate });
    }
    let outs = cpu::products(isa, &projections, &as_f32(&values));
    let tensor = |out: Vec<f32>| {
        let mut dims = dims;
        dims[D - 1] = out.len() / rows;
        from_host(out, dims, input)
    };
    Some(outs.into_iter().map(tensor).collect())
}
