//! The product on a GPU, beside a copy and beside Burn's own products.
//!
//! Times are the device's own, and of a graph where it has those, so that they leave out the host's cost of a launch.

use anyhow::Result;
use burn::nn::LinearConfig;
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{DType, Device, Distribution, Tensor, capture};
use burn_quant::{Format, QuantizeModule};
use burn_std::future::block_on;

use crate::{Args, SAMPLES, copies, layers, median};

/// The bytes of the copy that measures bandwidth, which lavapipe's buffers still hold.
const COPY_BYTES: usize = 128 << 20;

pub fn figures(args: &Args, format: Format, device: &Device) -> Result<String> {
    let dtype =
        if device.supports_dtype(DType::F16) && !args.f32 { DType::F16 } else { DType::F32 };
    let random = |dims, deviation| {
        Tensor::<2>::random(dims, Distribution::Normal(0.0, deviation), device).cast(dtype)
    };
    let input = random([args.rows, args.k], 1.0);
    let micros = match args.backward {
        true => backward_micros(args, format, dtype, device)?,
        false => device_micros(device, &layers(args, format, device)?, |layer| {
            layer.forward(input.clone())
        })?,
    };

    let buffers = [(); 3].map(|()| Tensor::<2>::ones([1024, COPY_BYTES / 4096], device));
    let copy_rate =
        2.0 * COPY_BYTES as f64 / device_micros(device, &buffers, |buffer| buffer.clone() + 1.0)?;
    drop(buffers);
    let bytes = format.bits_per_weight() / 8.0 * (args.k * args.n) as f64;
    let (share, gb_s) = (bytes / micros / copy_rate, copy_rate / 1e3);
    let own = format!("micros={micros:.1} bandwidth_share={share:.2} copy_gb_s={gb_s:.0}");
    if args.alone {
        return Ok(own);
    }

    let weights =
        |bytes: f64| (0..copies(args, bytes as usize)).map(|_| random([args.k, args.n], 0.02));
    let floats: Vec<_> = weights((args.k * args.n * dtype.size()) as f64).collect();
    let float = device_micros(device, &floats, |weight| input.clone().matmul(weight.clone()))?;
    drop(floats);

    // Burn has no such format, so it gets the scheme that comes nearest.
    let value = if format.bits_per_weight() < 6.0 { QuantValue::Q4S } else { QuantValue::Q8S };
    let scheme = QuantScheme::default().with_value(value).per_block([32], ScaleDtype::F32);
    let quantized = match args.n.is_multiple_of(32) {
        true => {
            let weights: Vec<_> =
                weights(bytes).map(|weight| weight.quantize_dynamic(&scheme)).collect();
            device_micros(device, &weights, |weight| input.clone().matmul(weight.clone()))?
        }
        false => f64::NAN,
    };
    Ok(format!(
        "{own} burn_{}_micros={float:.1} burn_quantized_micros={quantized:.1}",
        dtype.name(),
    ))
}

/// Autodiff would add launches of its own, so this multiplies by the transpose of a layer's weight.
fn backward_micros(args: &Args, format: Format, dtype: DType, gpu: &Device) -> Result<f64> {
    let device = burn_quant::device_on(gpu)?;
    let mut layer = LinearConfig::new(args.k, args.n).with_bias(false).init(&burn_quant::device());
    layer.quantize(format)?;
    layer.set_compute(args.compute());
    let copy = |_| {
        let mut layer = layer.clone();
        layer.move_quantized(&device).map(|()| layer.weight.val().transpose())
    };
    let bytes = format.bits_per_weight() / 8.0 * (args.k * args.n) as f64;
    let weights = (0..copies(args, bytes as usize)).map(copy).collect::<Result<Vec<_>, _>>()?;
    let gradient =
        Tensor::<2>::random([args.rows, args.n], Distribution::Normal(0.0, 1.0), &device);
    let gradient = gradient.cast(dtype);
    device_micros(gpu, &weights, |weight| gradient.clone().matmul(weight.clone()))
}

fn device_micros<W: Sync>(
    device: &Device,
    weights: &[W],
    op: impl Fn(&W) -> Tensor<2> + Sync,
) -> Result<f64> {
    let all = || weights.iter().map(&op).collect::<Vec<_>>();
    // The first call compiles, checks and tunes.
    all();
    device.sync()?;
    let mut graph = capture(device, all);
    let sample = |_| {
        // SAFETY: the closure borrows the weights and the input, and only this thread uses them.
        let (_, duration) = device.profile(|| unsafe { graph.replay() }.len())?;
        let ticks = block_on(duration.resolve())
            .ok_or_else(|| anyhow::anyhow!("the device measured no time"))?;
        Ok(ticks.duration().as_secs_f64() * 1e6 / weights.len() as f64)
    };
    (0..SAMPLES).map(sample).collect::<Result<_>>().map(median)
}
