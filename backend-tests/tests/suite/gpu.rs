//! The shared cases and the layers on the GPU.

use std::panic::catch_unwind;

use burn::prelude::*;
use burn::store::{BurnpackStore, ModuleSnapshot};
use burn::tensor::{DType, module::linear};
use burn_cubecl::{Cube, CubeDevice};
use burn_quant::checkpoint::{Checkpoint, Loader};
use burn_quant::transformer::{
    KvCache, KvFormat, Pairing, Rotation, project_gated, project_gated_experts,
};
use burn_quant::{
    AdapterConfig, Adapters, Compute, Error, Format, Mode, Packed, Policy, QEmbedding, QExperts,
    QLinear, QLinearConfig, QTensor, QuantizeModule,
};
use burn_quant_suite::Trial;

use crate::kernels::{self, formats, packed, uneven};

fn cube_device() -> CubeDevice {
    let device = backend_tests::which_gpu::device();
    let burn::backend::DispatchDevice::Cube(device) = device.as_dispatch() else {
        unreachable!("both are CubeCL devices");
    };
    device.clone()
}

pub fn trials() -> Vec<Trial> {
    let Ok(name) = catch_unwind(|| cube_device().client().properties().identity.clone()) else {
        eprintln!("The GPU cases did not run: there is no adapter.");
        let absent = Trial::test("gpu::did_not_run_for_lack_of_an_adapter", || {
            Err("CI needs an adapter".into())
        });
        return vec![absent.with_ignored_flag(std::env::var_os("CI").is_none())];
    };
    eprintln!("The GPU cases run on {name:?}.");

    let mut trials = crate::with_all_extensions::<Packed<Cube>>("gpu", cube_device());
    let device = burn_quant::device_on(&Device::new(cube_device())).unwrap();
    // The device hands the other groups' ops to the backend above.
    let suite = crate::on_device("gpu::device", &device).into_iter();
    trials.extend(suite.filter(|trial| trial.name().contains("::faults::")));
    trials.extend(kernels::trials(&cube_device()));
    trials.extend(crate::float16::trials(&cube_device()));
    let mut add = |name: String, case: Box<dyn FnOnce(&Device) + Send>, ignored| {
        let run = move || {
            case(&Device::new(cube_device()));
            Ok(())
        };
        trials.push(Trial::test(format!("gpu::layers::{name}"), run).with_ignored_flag(ignored));
    };
    for format in formats() {
        add(
            format!("as_on_the_cpu::{format}"),
            Box::new(move |gpu| as_on_the_cpu(gpu, format)),
            false,
        );
    }
    for dtype in [DType::F16, DType::BF16] {
        let missing = !Device::new(cube_device()).supports_dtype(dtype);
        add(format!("half_type::{dtype:?}"), Box::new(move |gpu| half_type(gpu, dtype)), missing);
    }
    add("checkpoints_and_gradients".into(), Box::new(checkpoints_and_gradients), false);
    for name in ["Q4_K", "Q4S:block=8"] {
        let case = move |gpu: &Device| crate::stock::layers(gpu, name.parse().unwrap());
        add(format!("stock::{name}"), Box::new(case), false);
    }
    add("stock::quantizer".into(), Box::new(crate::stock::quantizer), false);
    add("stock::convolutions".into(), Box::new(crate::stock::convolutions), false);
    add("long_chains".into(), Box::new(long_chains), false);
    add("fp8_rounding".into(), Box::new(fp8_rounding), false);
    add("large_gradients".into(), Box::new(large_gradients), false);
    add("large_moves".into(), Box::new(crate::moves::large_moves), false);
    add("rows".into(), Box::new(crate::moves::rows), false);
    add("bad_input".into(), Box::new(bad_input), false);
    add("across".into(), Box::new(across), false);
    add("modes".into(), Box::new(modes), false);
    add("transformer".into(), Box::new(transformer), false);
    add("experts".into(), Box::new(experts), false);
    add("ragged_batch".into(), Box::new(ragged_batch), false);
    add("kinds".into(), Box::new(kinds), false);
    add("loading_and_adapters".into(), Box::new(loading_and_adapters), false);
    trials
}

fn host<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    Tensor::from_data(tensor.into_data().convert::<f32>(), &Device::flex())
}

pub fn relative_error<const D: usize>(actual: Tensor<D>, expected: Tensor<D>) -> f32 {
    let (actual, expected) = (host(actual), host(expected));
    ((actual - expected.clone()).square().sum() / expected.square().sum()).into_scalar()
}

/// Every grade, on rows whose last coil is shorter than the code's memory.
fn long_chains(gpu: &Device) {
    for name in ["trellis3:graded", "trellis4:graded"] {
        let weight = packed(&uneven([130, 2100], 1), name.parse().unwrap());
        let error = relative_error(weight.clone().to_device(gpu).dequantize(), weight.dequantize());
        assert!(error < 1e-12, "{name}: {error}");
    }
}

fn as_on_the_cpu(gpu: &Device, format: Format) {
    let source = uneven([37, 300], 1);
    let weight = packed(&source, format);
    let moved = weight.clone().to_device(gpu);
    // A device may fuse a product with the sum that follows it, and so round once in place of twice.
    let fusable =
        ["double", "zero", "bias"].iter().any(|option| format.to_string().contains(option));
    let bound = match format {
        // A weight is a sum of 64 levels, which the two add in different orders.
        _ if format.is_rotated() => 1e-12,
        _ if fusable => 1e-14,
        _ => 0.0,
    };
    for on_gpu in [moved.clone(), packed(&source.to_device(gpu), format).to_device(gpu)] {
        assert_eq!(on_gpu.to_bytes(), weight.to_bytes());
        assert!(relative_error(on_gpu.dequantize(), weight.dequantize()) <= bound);
    }
    let rows = |table: QTensor| {
        let indices = Tensor::from_data([[36, 0, 16]], &table.device());
        host(QEmbedding::from_packed(table).forward(indices))
    };
    assert!(relative_error(rows(moved), rows(weight.clone())) <= bound);

    let layer = QLinear::from_packed(weight, Some(uneven([1, 37], 2).squeeze_dim(0)))
        .unwrap()
        .with_compute(Compute::Exact);
    for (rows, compute, bound) in [
        (3, Compute::Exact, 1e-11),
        (20, Compute::Exact, 1e-11),
        (3, Compute::Int8, 5e-4),
        (20, Compute::Int8, 5e-4),
    ] {
        // A view, as the rows of a padded tensor are.
        let input = |device: &Device| {
            uneven([2 * rows, 310], 3).to_device(device).reshape([2, rows, 310]).narrow(2, 5, 300)
        };
        let output = layer.clone().to_device(gpu).with_compute(compute).forward(input(gpu));
        let error = relative_error(output, layer.forward(input(&Device::flex())));
        assert!(error <= bound, "{rows} rows, {compute:?}: {error}");
    }
}

fn half_type(gpu: &Device, dtype: DType) {
    let weight = QTensor::quantize(uneven([40, 1024], 4), Format::Q4_K).unwrap();
    for (rows, compute) in
        [(1, Compute::Exact), (1, Compute::Int8), (40, Compute::Exact), (40, Compute::Int8)]
    {
        let input = uneven([rows, 1024], 5).cast(dtype);
        let output =
            weight.clone().to_device(gpu).linear(input.clone().to_device(gpu), compute).unwrap();
        assert_eq!(output.dtype(), dtype);
        let error = relative_error(output, weight.linear(input, Compute::Exact).unwrap());
        assert!(
            error < if compute == Compute::Exact { 1e-6 } else { 5e-4 },
            "{rows} rows, {compute:?}: {error}"
        );
    }
}

fn checkpoints_and_gradients(gpu: &Device) {
    let config = QLinearConfig::new(70, 40);
    let (mut layer, mut loaded) = (config.init(&Device::flex()), config.init(gpu));
    layer.quantize(Format::IQ4_XS).unwrap();
    let mut store = BurnpackStore::from_bytes(None);
    layer.clone().to_device(gpu).save_into(&mut store).unwrap();
    loaded.load_quantized(&mut store).unwrap();
    assert_eq!(loaded.devices(), std::slice::from_ref(gpu));
    assert_eq!(loaded.packed().unwrap().to_bytes(), layer.packed().unwrap().to_bytes());

    let (input, upstream) =
        (Tensor::from_inner(uneven([3, 70], 6).to_device(gpu)).require_grad(), uneven([3, 40], 7));
    let grads = (loaded.train().forward(input.clone())
        * Tensor::from_inner(upstream.clone().to_device(gpu)))
    .sum()
    .backward();
    assert!(
        relative_error(
            input.grad(&grads).unwrap(),
            linear(upstream, layer.float_weight().transpose(), None)
        ) < 1e-11
    );
}

/// The GPU leads, and then the CPU does.
fn across(gpu: &Device) {
    let weight = packed(&uneven([80, 256], 1), Format::Q4_K);
    let run = |device: &Device| {
        let layer = QLinear::from_packed(weight.clone().to_device(device), None).unwrap();
        let input =
            uneven([3, 256], 2).to_device(&device.clone().autodiff()).autodiff().require_grad();
        let output = layer.with_compute(Compute::Exact).train().forward(input.clone());
        let gradient = input.grad(&output.clone().square().sum().backward()).unwrap();
        let rows = weight.clone().to_device(device).select_rows(Tensor::from_data([79, 0], device));
        [host(output), host(gradient), host(rows.unwrap())]
    };
    for members in [[gpu.clone(), Device::flex()], [Device::flex(), gpu.clone()]] {
        let device = burn_quant::device_across(&members).unwrap();
        for (actual, expected) in run(&device).into_iter().zip(run(&Device::flex())) {
            assert!(relative_error(actual, expected) < 1e-11);
        }
    }
}

fn bad_input(gpu: &Device) {
    let spoilt = Tensor::<1>::from_data([1.0, f32::NAN, 2.0, 3.0], gpu);
    assert!(matches!(
        QTensor::quantize(spoilt, "Q8S".parse().unwrap()),
        Err(Error::NotFinite { .. })
    ));
    let weight = QTensor::quantize(uneven([4, 32], 8), Format::Q4_0).unwrap();
    assert!(matches!(
        weight.linear(uneven([1, 32], 9).to_device(gpu), Compute::Int8),
        Err(Error::Device(_))
    ));

    let ours = burn_quant::device_on(gpu).unwrap();
    let mut table = nn::EmbeddingConfig::new(4, 32).init(&ours);
    table.quantize(Format::Q4_0).unwrap();
    let quantized = uneven([4, 32], 8).to_device(&ours).quantize_dynamic(&Default::default());
    for index in [4, -1] {
        let indices = Tensor::<1, Int>::from_data([0, index], &ours);
        let lookups: [&dyn Fn() -> TensorData; 2] =
            [&|| table.forward(indices.clone().unsqueeze()).into_data(), &|| {
                quantized.clone().select(0, indices.clone()).into_data()
            }];
        for lookup in lookups {
            let panic = catch_unwind(std::panic::AssertUnwindSafe(lookup)).unwrap_err();
            assert!(panic.downcast::<String>().unwrap().contains(&format!("index {index}")));
        }
    }

    // The size is refused before the bytes are looked at.
    let limit = cube_device().client().properties().memory.max_page_size;
    let error = QTensor::from_bytes(&[], [limit as usize / 4096 + 1, 1024], Format::F32, gpu)
        .unwrap_err()
        .to_string();
    assert!(
        error.contains(&limit.to_string())
            && error.contains(&((limit / 4096 + 1) * 4096).to_string()),
        "{error}"
    );
}

fn float_layer(device: &Device) -> QLinear {
    nn::Linear {
        weight: burn::module::Param::from_tensor(uneven([96, 40], 10).to_device(device)),
        bias: None,
    }
    .into()
}

/// Activations that are rounded in one place and not the other would differ by 1e-5 or more.
fn modes(gpu: &Device) {
    for mode in [Mode::Auto, Mode::Int8, Mode::Fp8, Mode::Fp8Dynamic, Mode::Nvfp4] {
        let mut layer = float_layer(gpu);
        assert!(
            Policy::new(mode).apply(&mut layer).unwrap().layers[0].fallbacks.is_empty(),
            "{mode}"
        );
        for input in [uneven([2, 96], 11), uneven([20, 96], 12)] {
            let mut on_cpu = layer.clone().to_device(&Device::flex());
            // Burn's own product takes many rows of so few inputs, and they stay float.
            if matches!(mode, Mode::Auto | Mode::Int8) && input.dims()[0] > 16 {
                on_cpu.set_compute(Compute::Exact);
            }
            let error =
                relative_error(layer.forward(input.clone().to_device(gpu)), on_cpu.forward(input));
            assert!(error < 1e-6, "{mode}: {error}");
        }
    }
}

/// Each row has its own scale, and one that is not finite spoils no other.
fn fp8_rounding(gpu: &Device) {
    let weight = QTensor::quantize(uneven([40, 320], 19), Format::FP8).unwrap();
    let sizes = Tensor::<1>::from_data([1.0, 1e-12, 0.0, 1e9, f32::INFINITY], &Device::flex());
    let input = uneven([5, 320], 20) * sizes.unsqueeze_dim(1);
    let expected = weight.linear(input.clone(), Compute::Fp8).unwrap();
    let actual = host(weight.to_device(gpu).linear(input.to_device(gpu), Compute::Fp8).unwrap());
    let row = |all: &Tensor<2>, row| all.clone().narrow(0, row, 1);
    for at in [0, 1, 3] {
        let error = relative_error(row(&actual, at), row(&expected, at));
        assert!(error < 1e-6, "row {at}: {error}");
    }
    assert_eq!(row(&actual, 2).abs().max().into_scalar::<f32>(), 0.0);
    assert!(row(&actual, 4).is_nan().all().into_scalar::<bool>());
}

/// With many rows, a gradient goes to matrix units unless the layer is exact.
fn large_gradients(gpu: &Device) {
    let weight = QTensor::quantize(uneven([200, 320], 21), Format::NF4).unwrap();
    let upstream = uneven([70, 200], 22);
    let expected = upstream.clone().matmul(weight.dequantize());
    for (compute, bound) in [(Compute::Int8, 5e-5), (Compute::Exact, 1e-11)] {
        let layer = QLinear::from_packed(weight.clone().to_device(gpu), None).unwrap();
        let input = Tensor::from_inner(uneven([70, 320], 23).to_device(gpu)).require_grad();
        let output = layer.with_compute(compute).train().forward(input.clone());
        let grads = (output * Tensor::from_inner(upstream.clone().to_device(gpu))).sum().backward();
        let error = relative_error(input.grad(&grads).unwrap(), expected.clone());
        assert!(error < bound, "{compute:?}: {error}");
    }
}

fn transformer(gpu: &Device) {
    let run = |device: &Device| {
        let mut layer = float_layer(device).with_compute(Compute::Exact);
        layer.quantize(Format::Q5_0).unwrap();
        let mut cache = KvCache::new(4, KvFormat::F16).sliding();
        let outputs = [0..5, 5..6].map(|positions| {
            let x =
                project_gated(&layer, &layer, uneven([positions.len(), 96], 13).to_device(device))
                    .unwrap();
            let heads = x.reshape([1, -1, 5, 8]).swap_dims(1, 2);
            let heads = Rotation::new(&[1.0, 0.5, 0.2, 0.1], positions, Pairing::Halves, device)
                .apply(heads)
                .unwrap();
            cache
                .attend(
                    heads.clone().narrow(1, 0, 3),
                    heads.clone().narrow(1, 3, 1),
                    heads.narrow(1, 4, 1),
                )
                .unwrap()
        });
        Tensor::cat(outputs.into(), 2)
    };
    assert!(relative_error(run(gpu), run(&Device::flex())) < 1e-6);
}

fn experts(gpu: &Device) {
    let run = |device: &Device| {
        let stack = QTensor::quantize(uneven([4 * 32, 96], 15).reshape([4, 32, 96]), Format::Q5_0);
        let layer = QExperts::from_packed(stack.unwrap().to_device(device), None)
            .unwrap()
            .with_compute(Compute::Exact);
        let chosen = Tensor::from_data([[3, 0], [0, 2], [2, 3]], device);
        project_gated_experts(&layer, &layer, uneven([3, 96], 16).to_device(device), chosen)
            .unwrap()
    };
    assert!(relative_error(run(gpu), run(&Device::flex())) < 1e-10);
}

fn ragged_batch(gpu: &Device) {
    let run = |device: &Device| {
        let (mut cache, heads) = (
            KvCache::new(8, KvFormat::F16),
            uneven([12, 8], 17).reshape([2, 2, 3, 8]).to_device(device),
        );
        cache.attend_padded(heads.clone(), heads.clone(), heads.clone(), &[3, 1]).unwrap();
        cache.truncate(2).unwrap();
        cache.attend(heads.clone(), heads.clone(), heads).unwrap()
    };
    assert!(relative_error(run(gpu), run(&Device::flex())) < 1e-6);
}

fn kinds(gpu: &Device) {
    for kind in ["gptq-act-order", "mlx-affine-3bit", "fp8-blocks"] {
        let file = Checkpoint::open(format!("fixtures/kinds/{kind}")).unwrap();
        let run = |device: &Device| {
            let mut layer = QLinearConfig::new(256, 128)
                .with_bias(false)
                .init(device)
                .with_compute(Compute::Exact);
            Loader::new()
                .rename(r".*\.", "")
                .plan(&file, &layer)
                .unwrap()
                .load(&file, &mut layer)
                .unwrap();
            assert_eq!(layer.packed().unwrap().device(), *device);
            layer.forward(uneven([2, 256], 18).to_device(device))
        };
        assert!(relative_error(run(gpu), run(&Device::flex())) < 1e-11, "{kind}");
    }
}

fn loading_and_adapters(gpu: &Device) {
    let file = Checkpoint::open("fixtures/bitsandbytes.safetensors").unwrap();
    let mut layer = QLinearConfig::new(448, 40).with_bias(false).init(gpu);
    Loader::new()
        .rename(r"^nf4_double\.", "")
        .plan(&file, &layer)
        .unwrap()
        .load(&file, &mut layer)
        .unwrap();
    assert_eq!(layer.devices(), std::slice::from_ref(gpu));
    assert_eq!(layer.packed().unwrap().to_bytes(), file.read_bytes("nf4_double.weight").unwrap());

    let mut layer = layer.train();
    layer.attach_adapters(&AdapterConfig::new("", 4)).unwrap();
    let (input, mut optimizer) = (
        Tensor::from_inner(uneven([3, 448], 14).to_device(gpu)),
        burn::optim::SgdConfig::new().init(),
    );
    let loss = |layer: &QLinear| layer.forward(input.clone()).square().mean();
    let before = loss(&layer);
    let gradients = burn::optim::GradientsParams::from_grads(before.clone().backward(), &layer);
    let layer = optimizer.step(1e-2, layer, gradients);
    assert!(loss(&layer).into_scalar::<f32>() < before.into_scalar::<f32>());
}
