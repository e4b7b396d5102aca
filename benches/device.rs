//! Times Burn's own layers on `burn_quant::device()` beside the same in f32 on Flex, taking turns.

use std::hint::black_box;
use std::time::{Duration, Instant};

use burn::module::{ModuleMapper, Param};
use burn::nn::conv::{Conv1dConfig, Conv2d, Conv2dConfig, ConvTranspose2dConfig};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{
    BatchNorm, BatchNormConfig, LinearConfig, LinearLayout, LstmConfig, PaddingConfig1d,
    PaddingConfig2d,
};
use burn::prelude::*;
use burn::tensor::{DType, Distribution, activation, module::attention};
use burn_quant::transformer::project_gated;
use burn_quant::{Compute, Format, QLinearConfig, QuantizeModule};
use burn_quant_cli::exit;
use clap::{Parser, ValueEnum};

const ROUNDS: usize = 9;
const ROUND: Duration = Duration::from_millis(30);

/// Prints a table for each part.
#[derive(Parser)]
struct Args {
    /// All by default.
    parts: Vec<Part>,
    /// All cores by default.
    #[arg(long, default_value_t = 0)]
    threads: usize,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Ops,
    Float,
    Linear,
    Convolutions,
    Layers,
    Threads,
    Training,
    Halves,
}

type Work = Box<dyn Fn()>;

fn micros(work: &dyn Fn()) -> f64 {
    let (start, mut runs) = (Instant::now(), 0u32);
    while runs == 0 || start.elapsed() < ROUND {
        // The clock costs as much as a small op.
        let batch = runs / 4 + 1;
        (0..batch).for_each(|_| work());
        runs += batch;
    }
    1e6 * start.elapsed().as_secs_f64() / f64::from(runs)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn print_row(name: &str, base: &dyn Fn(), other: &dyn Fn()) {
    let pairs: Vec<_> = (0..=ROUNDS).map(|_| [micros(base), micros(other)]).skip(1).collect();
    let of = |figure: fn(&[f64; 2]) -> f64| median(pairs.iter().map(figure).collect());
    let (base, other, ratio) =
        (of(|pair| pair[0]), of(|pair| pair[1]), of(|pair| pair[0] / pair[1]));
    println!("| {name} | {base:.2} | {other:.2} | {ratio:.2} |");
}

/// `make` is told whether its work is for the packed device.
fn compare(name: &str, make: impl Fn(&Device, bool) -> Work) {
    print_row(name, &make(&Device::flex(), false), &make(&burn_quant::device(), true));
}

fn random<const D: usize>(dims: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::random(dims, Distribution::Normal(0.0, 1.0), device)
}

/// The device only does the work when a value is read.
fn on<const D: usize, const E: usize>(
    input: Tensor<D>,
    op: impl Fn(Tensor<D>) -> Tensor<E> + 'static,
) -> Work {
    Box::new(move || drop(black_box(burn_quant::to_backend(op(input.clone())))))
}

fn packed_if<M: Module>(mut module: M, format: Option<Format>) -> M {
    if let Some(format) = format {
        module.quantize(format).expect("the weights are finite");
    }
    module
}

fn encoder(device: &Device) -> TransformerEncoder {
    TransformerEncoderConfig::new(384, 1536, 12, 2).init(device)
}

fn conv_layers(channels: usize, device: &Device) -> [(Conv2d, BatchNorm); 3] {
    let config = Conv2dConfig::new([channels; 2], [3, 3]).with_padding(PaddingConfig2d::Same);
    [(); 3].map(|()| (config.init(device), BatchNormConfig::new(channels).init(device)))
}

fn through(layers: &[(Conv2d, BatchNorm)], images: Tensor<4>) -> Tensor<4> {
    layers.iter().fold(images, |x, (layer, norm)| activation::relu(norm.forward(layer.forward(x))))
}

fn ops() {
    let small = |name, op: fn(Tensor<2>) -> Tensor<2>| {
        compare(name, |device, _| on(random([2, 4], device), op))
    };
    small("neg", |x| -x);
    small("add", |x| x.clone() + x);
    small("mul_scalar", |x| x * 2.0);
    small("reshape", |x| x.reshape([4, 2]));
    small("transpose", Tensor::transpose);
    small("sum_dim", |x| x.sum_dim(1));
    small("gelu", activation::gelu);
}

fn float() {
    for [batch, tokens] in [[1, 7], [32, 35], [8, 128]] {
        compare(&format!("encoder, {batch} x {tokens}"), |device, _| {
            let model = encoder(device);
            on(random([batch, tokens, 384], device), move |x| {
                model.forward(TransformerEncoderInput::new(x))
            })
        });
    }
    compare("LSTM of 256, 8 x 32", |device, _| {
        let model = LstmConfig::new(256, 256, true).init(device);
        on(random([8, 32, 256], device), move |x| model.forward(x, None).0)
    });
    let layouts = [LinearLayout::Row, LinearLayout::Col];
    for (rows, layout) in [1, 2, 16, 64].into_iter().flat_map(|rows| layouts.map(|one| (rows, one)))
    {
        compare(&format!("MLP of 1024, {layout:?}, {rows} rows"), |device, _| {
            let config = LinearConfig::new(1024, 1024).with_layout(layout);
            let [up, down] = [(); 2].map(|()| config.init(device));
            on(random([rows, 1024], device), move |x| down.forward(activation::relu(up.forward(x))))
        });
    }
    for channels in [8, 64] {
        compare(&format!("three convolutions of {channels}, at 56"), |device, _| {
            let layers = conv_layers(channels, device);
            on(random([1, channels, 56, 56], device), move |x| through(&layers, x))
        });
    }
    for dims in [[32, 12, 35, 32], [8, 12, 128, 32], [1, 8, 1024, 64]] {
        compare(&format!("attention, {dims:?}"), |device, _| {
            on(random(dims, device), |x| {
                attention(x.clone(), x.clone(), x, None, None, Default::default())
            })
        });
    }
}

fn linear() {
    for (format, size) in
        [Format::Q4_K, Format::Q5_0].into_iter().flat_map(|one| [(one, 1024), (one, 4096)])
    {
        let [float, packed] = [(Device::flex(), None), (burn_quant::device(), Some(format))]
            .map(|(device, format)| packed_if(LinearConfig::new(size, size).init(&device), format));
        for rows in [1, 4, 8] {
            compare(&format!("{format}, {size} x {size}, {rows} rows"), |device, is_packed| {
                let layer = if is_packed { packed.clone() } else { float.clone() };
                on(random([rows, size], device), move |x| layer.forward(x))
            });
        }
    }
}

fn convolutions() {
    // The inputs, outputs, kernel, stride and groups, and the side of the image.
    let shapes = [
        [3, 64, 7, 2, 1, 224],
        [3, 32, 3, 2, 1, 224],
        [3, 768, 16, 16, 1, 224],
        [16, 16, 3, 1, 1, 32],
        [32, 32, 3, 1, 1, 64],
        [64, 64, 3, 1, 1, 56],
        [256, 256, 3, 1, 1, 14],
        [512, 512, 3, 1, 1, 7],
        [32, 16, 1, 1, 1, 112],
        [64, 256, 1, 1, 1, 56],
        [256, 64, 1, 1, 1, 56],
        [1024, 256, 1, 1, 1, 14],
        [512, 512, 3, 1, 32, 14],
        [1024, 1024, 3, 1, 32, 7],
        [384, 384, 7, 1, 384, 14],
    ];
    for (format, compute) in [
        (Format::Q8_0, Compute::Int8),
        (Format::Q4_K, Compute::Int8),
        (Format::Rotated8, Compute::Int8),
        (Format::Q8_0, Compute::Exact),
    ] {
        fn prepared<M: Module>(module: M, how: Option<(Format, Compute)>) -> M {
            let mut module = packed_if(module, how.map(|(format, _)| format));
            how.inspect(|&(_, compute)| module.set_compute(compute));
            module
        }
        let (name, how) =
            (format!("{format} {compute:?}"), |packed: bool| packed.then_some((format, compute)));
        for [inputs, outputs, kernel, stride, groups, side] in shapes {
            compare(
                &format!(
                    "{name}, {inputs} to {outputs}, {kernel} x {kernel}, {groups} groups, at {side}"
                ),
                |device, packed| {
                    let pad = (kernel - 1) / 2 * usize::from(stride < kernel);
                    let config = Conv2dConfig::new([inputs, outputs], [kernel; 2])
                        .with_stride([stride; 2])
                        .with_groups(groups)
                        .with_padding(PaddingConfig2d::Explicit(pad, pad, pad, pad));
                    let layer = prepared(config.init(device), how(packed));
                    on(random([1, inputs, side, side], device), move |x| layer.forward(x))
                },
            );
        }
        compare(&format!("{name}, 384 to 384, 3, at 1500"), |device, packed| {
            let config = Conv1dConfig::new(384, 384, 3).with_padding(PaddingConfig1d::Same);
            let layer = prepared(config.init(device), how(packed));
            on(random([1, 384, 1500], device), move |x| layer.forward(x))
        });
        for [inputs, outputs, side] in [[512, 256, 8], [64, 32, 64]] {
            compare(
                &format!("{name}, transposed, {inputs} to {outputs}, 4 x 4, at {side}"),
                |device, packed| {
                    let config =
                        ConvTranspose2dConfig::new([inputs, outputs], [4, 4]).with_stride([2, 2]);
                    let layer = prepared(config.with_padding([1, 1]).init(device), how(packed));
                    on(random([1, inputs, side, side], device), move |x| layer.forward(x))
                },
            );
        }
    }
}

/// This crate's own layers, which are packed on both sides.
fn layers() {
    for rows in [1, 128] {
        let layer = |device: &Device| {
            packed_if(
                QLinearConfig::new(576, 1536).with_bias(false).init(device),
                Some(Format::Q4_0),
            )
        };
        compare(&format!("QLinear, {rows} rows"), |device, _| {
            let layer = layer(device);
            on(random([rows, 576], device), move |x| layer.forward(x))
        });
        compare(&format!("project_gated, {rows} rows"), |device, _| {
            let (gate, up) = (layer(device), layer(device));
            on(random([rows, 576], device), move |x| {
                project_gated(&gate, &up, x).expect("they fit")
            })
        });
    }
}

/// The time for one caller to run a packed encoder sixteen times, and for two that share it. Each op has one thread.
fn threads() {
    let model = packed_if(encoder(&burn_quant::device()), Some(Format::Q8_0));
    let pools = [(); 2].map(|()| {
        rayon::ThreadPoolBuilder::new().num_threads(1).build().expect("threads can start")
    });
    for tokens in [7, 128] {
        let input = random([1, tokens, 384], &burn_quant::device());
        let run = || {
            (0..16).for_each(|_| {
                drop(model.forward(TransformerEncoderInput::new(input.clone())).into_data())
            })
        };
        let callers = |pools: &[rayon::ThreadPool]| {
            std::thread::scope(|scope| {
                pools.iter().for_each(|pool| drop(scope.spawn(|| pool.install(run))))
            });
        };
        print_row(&format!("{tokens} tokens"), &|| callers(&pools[..1]), &|| callers(&pools));
    }
}

/// A step of training in float, up to the first weight's gradient.
fn training() {
    compare("encoder, 8 x 64", |device, _| {
        let device = device.clone().autodiff();
        let model = TransformerEncoderConfig::new(128, 512, 4, 2).with_dropout(0.0).init(&device);
        on(random([8, 64, 128], &device), move |x| {
            let gradients =
                model.forward(TransformerEncoderInput::new(x)).powi_scalar(2).mean().backward();
            model.layers[0].mha.query.weight.grad(&gradients).expect("it is trained")
        })
    });
    compare("three convolutions of 32, 16 x 32 x 32", |device, _| {
        let device = device.clone().autodiff();
        let layers = conv_layers(32, &device);
        on(random([16, 32, 32, 32], &device), move |x| {
            let output = through(&layers, x);
            layers[0].0.weight.grad(&output.mean().backward()).expect("it is trained")
        })
    });
}

struct Cast(DType);

impl ModuleMapper for Cast {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|values| values.cast(self.0))
    }
}

/// Models in 16-bit floats beside their twins in f32, all on the device.
fn halves() {
    let device = &burn_quant::device();
    for (dtype, format) in [DType::F16, DType::BF16]
        .into_iter()
        .flat_map(|one| [(one, Some(Format::Rotated8)), (one, None)])
    {
        let row = |name: &str, make: &dyn Fn(DType) -> Work| {
            print_row(&format!("{name}, {dtype:?}, {format:?}"), &make(DType::F32), &make(dtype));
        };
        row("encoder, 8 x 128", &|dtype| {
            let model = packed_if(encoder(device).map(&mut Cast(dtype)), format);
            on(random([8, 128, 384], device).cast(dtype), move |x| {
                model.forward(TransformerEncoderInput::new(x))
            })
        });
        row("three convolutions of 64, at 56", &|dtype| {
            let layers =
                packed_if(conv_layers(64, device).map(|layer| layer.map(&mut Cast(dtype))), format);
            on(random([1, 64, 56, 56], device).cast(dtype), move |x| through(&layers, x))
        });
    }
}

fn main() -> std::process::ExitCode {
    exit::run(|args: Args| {
        rayon::ThreadPoolBuilder::new().num_threads(args.threads).build_global()?;
        for &part in Part::value_variants()
            .iter()
            .filter(|part| args.parts.is_empty() || args.parts.contains(part))
        {
            let sides = match part {
                Part::Threads => "one caller µs | two callers µs",
                Part::Halves => "f32 µs | 16 bits µs",
                _ => "Flex µs | device µs",
            };
            println!("\n| {part:?} | {sides} | speed-up |\n|---|--:|--:|--:|");
            match part {
                Part::Ops => ops(),
                Part::Float => float(),
                Part::Linear => linear(),
                Part::Convolutions => convolutions(),
                Part::Layers => layers(),
                Part::Threads => threads(),
                Part::Training => training(),
                Part::Halves => halves(),
            }
        }
        Ok(())
    })
}
