//! Convolutions on the CPU, whose results have their channels last.

use std::sync::Arc;

use burn::backend::ops::{ConvOptions, ConvTransposeOptions};
use burn::backend::{Shape, TensorMetadata};
use burn::tensor::Tensor;
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::buffers::Buffer;
use burn_quant_kernels::cpu::convolution::{
    Axis, Convolution, Mixing, Reach, Tap, Taps, Windows, mix,
};
use burn_quant_kernels::cpu::dense::{Operator, Step};
use burn_quant_kernels::format::{Compute, Product};

use super::filters::{Filters, Prepared, Use};
use super::is_kept;
use crate::device::View;
use crate::device::engine::{
    Epilogue, Inputs, Kind, Lazy, Op, Threads, Value, aside, channels_last, in_rows, read,
};
use crate::device::float::Float;
use crate::device::ops::chain::rounded;
use crate::device::ops::pooling::{FEW_CHANNELS, each_alone};
use crate::device::ops::views::reshape;

/// The values of the windows that are copied at a time, for a format whose blocks cross taps.
const GATHERED: usize = 256 * 1024;
/// The multiplications for each value copied or written, from which integers make up for the copy.
const WORK_PER_VALUE: usize = 48;
/// With fewer positions, laying float filters out takes longer than their kernel saves.
const FEW_POSITIONS: usize = 32;

/// Where a convolution's windows lie. Those of a transposed one lie on its output, one for each input.
#[derive(Clone)]
pub struct Geometry {
    axes: Vec<Axis>,
    groups: usize,
    is_transposed: bool,
    weight: Shape,
    output: Shape,
}

pub fn forward<const N: usize>(
    input: &Shape,
    weight: Shape,
    options: &ConvOptions<N>,
) -> Option<Geometry> {
    let axis = |at: usize| {
        let (len, kernel, (before, after)) = (input[2 + at], weight[2 + at], options.padding[at]);
        let (stride, dilation) = (options.stride[at], options.dilation[at]);
        let count = (before + len + after)
            .checked_sub(dilation * kernel.checked_sub(1)? + 1)?
            .checked_div(stride)?
            + 1;
        Some(Axis { len, kernel, stride, dilation, before, count })
    };
    let (axes, groups): (Vec<_>, _) = ((0..N).map(axis).collect::<Option<_>>()?, options.groups);
    let output =
        Vec::from_iter([input[0], weight[0]].into_iter().chain(axes.iter().map(|axis| axis.count)))
            .into();
    let fits = weight[1] * groups == input[1] && weight[0].is_multiple_of(groups);
    fits.then_some(Geometry { axes, groups, is_transposed: false, weight, output })
}

pub fn transposed<const N: usize>(
    input: &Shape,
    weight: Shape,
    options: &ConvTransposeOptions<N>,
) -> Option<Geometry> {
    let axis = |at: usize| {
        let (count, kernel, before) = (input[2 + at], weight[2 + at], options.padding[at]);
        let (stride, dilation) = (options.stride[at], options.dilation[at]);
        let whole = count.checked_sub(1)? * stride
            + dilation * kernel.checked_sub(1)?
            + 1
            + options.padding_out[at];
        Some(Axis { len: whole.checked_sub(2 * before)?, kernel, stride, dilation, before, count })
    };
    let (axes, groups): (Vec<_>, _) = ((0..N).map(axis).collect::<Option<_>>()?, options.groups);
    let output = Vec::from_iter(
        [input[0], weight[1] * groups].into_iter().chain(axes.iter().map(|axis| axis.len)),
    )
    .into();
    let fits = weight[0] == input[1] && weight[0].is_multiple_of(groups);
    fits.then_some(Geometry { axes, groups, is_transposed: true, weight, output })
}

/// For each place along an axis, the windows that have a tap on it.
fn covering(axis: &Axis, tap_of: impl Fn(usize, usize) -> Tap) -> Reach {
    let taps = |place| {
        (0..axis.kernel).filter_map(|tap| Some(tap_of(axis.window(place, tap)?, tap))).collect()
    };
    (0..axis.len).map(taps).collect()
}

/// What multiplies the windows.
enum Kernel {
    Prepared(Arc<Prepared>),
    /// A weight that is used as it is packed.
    Packed(Arc<View>),
}

impl Geometry {
    /// The op, unless Flex's own serves better or must report what is wrong.
    pub fn record(self, input: &Lazy, weight: &Float, bias: Option<&Lazy>) -> Option<Lazy> {
        let has_values = !self.output.contains(&0) && !self.weight.contains(&0);
        if !(has_values
            && input.suits_kernels()
            && bias.iter().all(|bias| bias.suits_kernels() && bias.len() == self.output[1]))
        {
            return None;
        }
        let (dtype, shape) = (input.dtype(), self.output.clone());
        let op =
            match weight.view().filter(|view| view.is_bare() && view.packed.on_host().is_some()) {
                Some(view) => self.of_packed(input, view),
                None => self.of_dense(input, weight.clone().dense())?,
            };
        let mut dims = vec![1; shape.num_dims()];
        dims[1] = shape[1];
        let bias =
            bias.map(|bias| Step::Combine(Operator::Add, reshape(bias.clone(), dims.into())));
        Some(op.with_chain(rounded(bias, dtype)).defer(Some(dtype)).with_shape(shape))
    }

    fn used(&self, allows_integers: bool) -> Use {
        Use { groups: self.groups, is_transposed: self.is_transposed, allows_integers }
    }

    fn of_dense(self, input: &Lazy, weight: Lazy) -> Option<Op> {
        let used = self.used(false);
        let pays = self.output[1] >= FEW_CHANNELS
            && (self.positions() >= FEW_POSITIONS || used.is_depthwise(&self.weight));
        let run = move |inputs: &mut Inputs, steps: &Epilogue| {
            let filters = Filters::new(inputs.value(1).in_rows().values(), &self.weight, used);
            self.run(
                inputs.value(0),
                &Kernel::Prepared(Arc::new(Prepared { used, filters })),
                steps,
            )
        };
        (pays && weight.suits_kernels())
            .then(|| Op::new((Kind::Tiles, Threads::Own), vec![input.clone(), weight], run))
    }

    fn of_packed(self, input: &Lazy, view: &Arc<View>) -> Op {
        let used = self.used(view.compute.allows_integers());
        // Its matrix has a row for each output, or for each input if the convolution is transposed.
        let is_matrix = view.matrix().is_some_and(|matrix| matrix[0] == self.weight[0]);
        if is_matrix && view.transposed == self.is_transposed {
            self.watch(input, view);
        }
        let can_rotate = used.can_rotate([self.weight[0], self.weight[1], self.taps()]);
        let is_rotated = is_matrix
            && !self.is_transposed
            && can_rotate
            && view.rotated(true).is_some_and(|matrix| matrix.rotation.taps == self.taps());
        let (is_kept, [outputs, depth]) =
            (is_kept(view, self.groups), [self.weight[0], self.weight[1] * self.taps()]);
        let pays_to_gather = used.allows_integers
            && !self.is_transposed
            && !can_rotate
            && self.taps() > 1
            && outputs * depth >= WORK_PER_VALUE * (outputs + depth);
        let is_packed = is_rotated
            || is_matrix
                && self.groups == 1
                && (!is_kept || pays_to_gather)
                && view.compute != Compute::Fp8;
        let kept = move |view: &View| view.prepared.get().filter(|kept| kept.used == used).cloned();
        let known = match is_packed {
            true => Some(Kernel::Packed(view.clone())),
            false => kept(view).map(Kernel::Prepared),
        };
        let (own, is_known) = (view.clone(), known.is_some());
        let op = view.op(Kind::Tiles, [input.clone()], move |inputs, steps| {
            if let Some(kernel) = &known {
                return self.run(inputs.value(0), kernel, steps);
            }
            let prepared = kept(&own).unwrap_or_else(|| {
                let values = Value::from(own.decode()).in_rows();
                let filters = Filters::new(
                    values.values(),
                    &self.weight,
                    Use { allows_integers: used.allows_integers && is_kept, ..used },
                );
                Arc::new(Prepared { used, filters })
            });
            if is_kept {
                own.prepared.get_or_init(|| prepared.clone());
            }
            self.run(inputs.value(0), &Kernel::Prepared(prepared), steps)
        });
        if is_known { op } else { Op { threads: Threads::Rayon, ..op } }
    }

    /// The windows of all images.
    fn positions(&self) -> usize {
        self.output[0] * self.axes.iter().map(|axis| axis.count).product::<usize>()
    }

    fn taps(&self) -> usize {
        self.weight[2..].iter().product()
    }

    /// The windows that are multiplied. A transposed convolution multiplies each pixel alone.
    fn windows(&self) -> Windows {
        let is_pointwise = |axis: &Axis| [axis.kernel, axis.stride, axis.count] == [1, 1, axis.len];
        match self.is_transposed || self.axes.iter().all(is_pointwise) {
            true => Windows::new(self.positions(), &[]),
            false => Windows::new(self.output[0], &self.axes),
        }
    }

    /// As [`View::watch`].
    fn watch(&self, input: &Lazy, view: &View) {
        let Some(watcher) = &view.watcher else { return };
        let rows = aside(|| {
            let (input, windows) = (
                Value::from(read(input.clone())).in_order(&channels_last(input.rank())),
                self.windows(),
            );
            let shape = match self.is_transposed {
                true => Shape::new([windows.count(), self.weight[0]]),
                false => Shape::new([windows.count() * self.groups, self.weight[1] * self.taps()]),
            };
            Value::filled(&shape, &in_rows(2), |out| {
                windows.gather(input.values(), 0..windows.count(), out)
            })
        });
        watcher.note_inputs(Tensor::from_dispatch(rows.into_tensor()));
    }

    /// How far apart the taps along an axis lie, if those along the last are `unit` apart.
    fn spacing(&self, axis: usize, unit: usize) -> usize {
        unit * self.weight[3 + axis..].iter().product::<usize>()
    }

    fn depthwise_taps(&self) -> Vec<Taps> {
        let (mut all, mut stride) = (Vec::new(), self.output[1]);
        for axis in self.axes.iter().rev() {
            let [inputs, outputs] =
                if self.is_transposed { [axis.count, axis.len] } else { [axis.len, axis.count] };
            let source = |output, tap| {
                if self.is_transposed { axis.window(output, tap) } else { axis.source(output, tap) }
            };
            all.push(Taps::new([outputs, axis.kernel], |output, tap| {
                Some(source(output, tap)? * stride)
            }));
            stride *= inputs;
        }
        all.push(Taps::new([self.output[0], 1], |image, _| Some(image * stride)));
        all.reverse();
        all
    }

    fn run(&self, input: Value, kernel: &Kernel, steps: &Epilogue) -> Value {
        let (channels, order) = (self.output[1], channels_last(self.output.num_dims()));
        let input = input.in_order(&order);
        if let Kernel::Prepared(prepared) = kernel
            && let Filters::Depthwise(filters) = &prepared.filters
        {
            let (axes, steps) = (self.depthwise_taps(), steps.bind(&self.output, &order));
            return Value::filled(&self.output, &order, |out| {
                filters.convolve(AnyIsa::selected(), (input.values(), &axes), &steps, out)
            });
        }
        if !self.is_transposed {
            return self.multiply(input.values(), kernel, (&self.output, &order), steps);
        }
        let pixels = input.values::<f32>().len() / self.weight[0];
        let has_taps_first = self.groups == 1 && matches!(kernel, Kernel::Prepared(_));
        let (shape, none) = (Shape::new([pixels, channels * self.taps()]), Epilogue::default());
        let spread = self.multiply(input.values(), kernel, (&shape, &in_rows(2)), &none);
        let spread = if has_taps_first {
            spread
        } else {
            spread.reshaped(&Shape::new([pixels, channels, self.taps()])).in_order(&[0, 2, 1])
        };
        let (mut reaches, mut stride) = (Vec::new(), channels * self.taps());
        for (at, axis) in self.axes.iter().enumerate().rev() {
            let spacing = self.spacing(at, channels);
            reaches.insert(
                0,
                covering(axis, |window, tap| Tap {
                    source: window * stride + tap * spacing,
                    weight: 1.0,
                }),
            );
            stride *= axis.count;
        }
        reaches.insert(0, each_alone(self.output[0], stride));
        let steps = steps.bind(&self.output, &order);
        Value::filled(&self.output, &order, |out| {
            mix(
                AnyIsa::selected(),
                (spread.values(), channels),
                (&reaches, Mixing::Weighted),
                &steps,
                out,
            )
        })
    }

    /// The product of each window, as a tensor of this shape and order.
    fn multiply(
        &self,
        input: &[f32],
        kernel: &Kernel,
        (shape, order): (&Shape, &[usize]),
        steps: &Epilogue,
    ) -> Value {
        let (isa, windows) = (AnyIsa::selected(), &self.windows());
        let fused = |convolve: &dyn Fn(&Convolution<'_>, &mut [f32])| {
            let convolution = Convolution {
                input,
                windows,
                groups: self.groups,
                steps: &steps.bind(shape, order),
            };
            Value::filled(shape, order, |out| convolve(&convolution, out))
        };
        let view = match kernel {
            Kernel::Prepared(prepared) => {
                return fused(&|convolution, out| prepared.filters.convolve(convolution, out));
            }
            Kernel::Packed(view) => view,
        };
        if let Some(matrix) = view
            .rotated(!self.is_transposed)
            .filter(|matrix| matrix.rotation.taps == windows.taps.len())
        {
            return fused(&|convolution, out| matrix.convolve(isa, convolution, out));
        }
        let (matrix, sums_rows) = (
            view.packed.on_host().expect("it is on the CPU"),
            view.transposed != self.is_transposed,
        );
        let product = Product { sums_rows, compute: view.compute };
        let (depth, outputs) = product.lengths(matrix.layout.matrix());
        let (is_in_place, most) =
            (windows.taps.len() == 1 && windows.needs_no_padding(), (GATHERED / depth).max(64));
        let step = windows.count().div_ceil(windows.count().div_ceil(most));
        let products = Value::filled(shape, order, |out| {
            for (first, out) in (0..).step_by(step).zip(out.chunks_mut(step * outputs)) {
                let (count, mut copy) = (out.len() / outputs, None);
                let rows = match is_in_place {
                    true => &input[first * depth..][..count * depth],
                    false => {
                        let copy = copy.insert(Buffer::new(count * depth));
                        windows.gather(input, first..first + count, copy);
                        copy
                    }
                };
                out.copy_from_slice(&matrix.linear(isa, product, (count, rows)));
            }
        });
        steps.after(products, shape)
    }
}
