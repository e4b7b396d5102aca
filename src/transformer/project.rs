use burn::tensor::{Tensor, activation::silu};
use burn_flex::FlexTensor;

use crate::cpu::{self, AnyIsa, Projection};
use crate::device::{from_host, on_host};
use crate::format::{Layout, Product};
use crate::ops::{as_bytes, as_f32};
use crate::tensor::check_last_axis;
use crate::{QLinear, Result};

/// Each layer's `forward` of one input, which is rounded once and handed to the threads once.
///
/// # Errors
///
/// As [`QLinear::try_forward`].
pub fn project<const D: usize, const N: usize>(
    layers: [&QLinear; N],
    input: Tensor<D>,
) -> Result<[Tensor<D>; N]> {
    let outputs: Result<Vec<_>> = match fused(&layers, false, &input) {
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
    Ok(silu(gate) * up)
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
    let buffers: Vec<(FlexTensor, &Layout)> = layers
        .iter()
        .map(|layer| {
            layer.packed().filter(|_| layer.weight.watcher.is_none())?.on_host(&input.device())
        })
        .collect::<Option<_>>()?;
    let mut projections = Vec::with_capacity(layers.len());
    for (layer, (words, layout)) in layers.iter().zip(&buffers) {
        let weight = cpu::multiplier(
            isa,
            layout,
            as_bytes(words),
            Product::forward(layer.weight.compute),
            rows,
        )?;
        let [outputs, inputs] = weight.extent();
        if outputs == 0 || inputs != dims[D - 1] {
            return None;
        }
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
