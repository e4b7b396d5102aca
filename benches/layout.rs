//! Times layout ops on a quantized tensor beside the same ops on f32, taking turns.

use std::hint::black_box;
use std::time::Instant;

use anyhow::bail;
use burn::backend::ops::{FloatTensorOps, IntTensorOps, QTensorOps};
use burn::backend::quantization::QuantScheme;
use burn::backend::{
    Dispatch, DispatchDevice, DispatchTensor, FloatDType, Shape, Slice, TensorData, TensorMetadata,
    read_sync,
};
use burn::tensor::{Device, Distribution, Tensor};
use burn_quant::{Format, Packed, PackedTensor};
use burn_quant_cli::{device, exit};
use clap::Parser;
use device::DeviceName;

type B = Packed<Dispatch>;

/// Prints a table for each scheme.
#[derive(Parser)]
struct Args {
    #[arg(default_values = ["Q4S:block=32", "Q4S:block=32x1", "Q8S"])]
    schemes: Vec<Format>,
    /// The length of both axes, a multiple of 128.
    #[arg(long, default_value_t = 4096)]
    side: usize,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    #[arg(long, default_value_t = DeviceName::Cpu)]
    device: DeviceName,
    /// All cores by default.
    #[arg(long, default_value_t = 0)]
    threads: usize,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug)]
enum Op {
    /// From a position to the end.
    Slice(usize),
    /// Every other run of 32 positions, from the last to the first.
    Select,
    Flip,
    Cat,
    /// After a first part that is one position short.
    CatUnevenly,
    Repeat,
    Expand,
}

/// The layout ops of one kind of tensor.
struct Ops<T> {
    slice: fn(T, &[Slice]) -> T,
    select: fn(T, usize, DispatchTensor) -> T,
    flip: fn(T, &[usize]) -> T,
    cat: fn(Vec<T>, usize) -> T,
    repeat: fn(T, usize, usize) -> T,
    expand: fn(T, Shape) -> T,
}

const PACKED: Ops<PackedTensor<Dispatch>> = Ops {
    slice: B::q_slice,
    select: B::q_select,
    flip: B::q_flip,
    cat: B::q_cat,
    repeat: B::q_repeat_dim,
    expand: B::q_expand,
};

const FLOAT: Ops<DispatchTensor> = Ops {
    slice: B::float_slice,
    select: B::float_select,
    flip: B::float_flip,
    cat: B::float_cat,
    repeat: B::float_repeat_dim,
    expand: B::float_expand,
};

impl<T: TensorMetadata<Device = DispatchDevice>> Ops<T> {
    fn apply(&self, op: Op, axis: usize, tensor: &T, short: &T) -> T {
        let (side, device, tensor) = (tensor.shape()[axis], tensor.device(), tensor.clone());
        match op {
            Op::Slice(start) => (self.slice)(tensor, &slices(axis, Slice::from(start..side))),
            Op::Select => (self.select)(tensor, axis, runs(side, &device)),
            Op::Flip => (self.flip)(tensor, &[axis]),
            Op::Cat => (self.cat)(vec![tensor; 2], axis),
            Op::CatUnevenly => (self.cat)(vec![short.clone(), tensor], axis),
            Op::Repeat => (self.repeat)(tensor, axis, 2),
            Op::Expand => (self.expand)(tensor, [2, side, side].into()),
        }
    }
}

fn slices(axis: usize, slice: Slice) -> [Slice; 2] {
    if axis == 0 { [slice, Slice::full()] } else { [Slice::full(), slice] }
}

fn runs(side: usize, device: &DispatchDevice) -> DispatchTensor {
    let starts = (0..side as i32).step_by(64).rev();
    let positions = Vec::from_iter(starts.flat_map(|start| start..start + 32));
    B::int_from_data(TensorData::new(positions, [side / 2]), device)
}

struct Bench {
    device: Device,
    rounds: usize,
    scheme: QuantScheme,
}

impl Bench {
    /// The median times of the two in milliseconds, and the median of their ratios.
    fn compare(&self, ours: &dyn Fn(), base: &dyn Fn()) -> [f64; 3] {
        let millis = |work: &dyn Fn()| {
            let start = Instant::now();
            work();
            self.device.sync().expect("the device works");
            1e3 * start.elapsed().as_secs_f64()
        };
        let round = |_| [millis(ours), millis(base)];
        let pairs = Vec::from_iter((0..=self.rounds).map(round).skip(1));
        let figures: [fn(&[f64; 2]) -> f64; 3] =
            [|pair| pair[0], |pair| pair[1], |pair| pair[0] / pair[1]];
        figures.map(|figure| {
            let mut all = Vec::from_iter(pairs.iter().map(figure));
            all.sort_by(f64::total_cmp);
            all[all.len() / 2]
        })
    }

    fn print(&self, name: &str, result_bytes: usize, ours: &(dyn Fn() + Sync), base: &dyn Fn()) {
        let [ours_ms, base_ms, ratio] = self.compare(ours, base);
        // The counter sees one thread, and only the host.
        let alone =
            rayon::ThreadPoolBuilder::new().num_threads(1).build().expect("a thread starts");
        let peak = alone.install(|| allocation_counter::measure(ours).bytes_max);
        let memory = peak as f64 / result_bytes as f64;
        println!("| {name} | {ours_ms:.1} | {base_ms:.1} | {ratio:.2} | {memory:.2} |");
    }

    /// A float op may give a view, which has moved nothing yet.
    fn write_out(&self, floats: DispatchTensor) {
        match self.device == Device::flex() {
            true => drop(black_box(read_sync(B::float_into_data(floats)))),
            false => drop(black_box(B::float_add_scalar(floats, 0.into()))),
        }
    }

    fn run(&self, side: usize) {
        let floats = Tensor::<2>::random([side, side], Distribution::Default, &self.device);
        let floats = floats.into_dispatch();
        let packed = B::quantize_dynamic(floats.clone(), &self.scheme);
        let blocks = self.scheme.block_size().map_or(vec![1, 1], |block| block.to_dim_vec(2));
        println!(
            "\n| {} | ms | Base ms | Time over the base's | Peak over the result |",
            Format::from(self.scheme)
        );
        println!("|---|--:|--:|--:|--:|");
        let recode = || {
            let values = B::dequantize(packed.clone(), FloatDType::F32);
            drop(black_box(B::quantize_dynamic(values, &self.scheme)));
        };
        for axis in [0, 1] {
            let short = B::q_slice(packed.clone(), &slices(axis, Slice::from(0..side - 1)));
            let ours = |op| PACKED.apply(op, axis, &packed, &short);
            let whole =
                [Op::Slice(side / 2), Op::Select, Op::Flip, Op::Cat, Op::Repeat, Op::Expand];
            for op in whole.into_iter().take(6 - axis) {
                let base = || self.write_out(FLOAT.apply(op, axis, &floats, &floats));
                let (name, bytes) =
                    (format!("{op:?} along {axis}, beside f32"), ours(op).size_in_bytes());
                self.print(&name, bytes, &|| drop(black_box(ours(op))), &base);
            }
            for op in [Op::Slice(1), Op::CatUnevenly].into_iter().filter(|_| blocks[axis] > 1) {
                // All of a slice changes, and of the other only the second part.
                let name = format!("{op:?} along {axis}, beside decoding and encoding");
                self.print(&name, ours(op).size_in_bytes(), &|| drop(black_box(ours(op))), &recode);
            }
        }
        if self.scheme.block_size().is_none() || self.scheme.num_levels() == 2 {
            // The second part changes, since it takes the first one's scale.
            let smaller =
                B::quantize_dynamic(B::float_mul_scalar(floats.clone(), 0.3.into()), &self.scheme);
            let ours = || B::q_cat(vec![packed.clone(), smaller.clone()], 0);
            let name = "Cat of two scales, beside decoding and encoding";
            self.print(name, ours().size_in_bytes(), &|| drop(black_box(ours())), &recode);
        }
        let ours = || drop(black_box(read_sync(B::q_into_data(B::q_transpose(packed.clone())))));
        let base =
            || drop(black_box(read_sync(B::float_into_data(B::float_transpose(floats.clone())))));
        self.print("Transposed data, beside f32", packed.size_in_bytes(), &ours, &base);
    }
}

fn main() -> std::process::ExitCode {
    exit::run(|args: Args| {
        rayon::ThreadPoolBuilder::new().num_threads(args.threads).build_global()?;
        for format in args.schemes {
            let Format::Scheme(scheme) = format else { bail!("{format} is not a scheme") };
            Bench {
                device: burn_quant_cli::open_device!(args.device)?,
                rounds: args.rounds.max(1),
                scheme,
            }
            .run(args.side);
        }
        Ok(())
    })
}
