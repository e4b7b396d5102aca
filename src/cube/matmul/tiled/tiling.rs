//! Which weights can be read as tiles of bytes, and what a byte then stands for.

use burn::backend::TensorData;
use burn_quant_kernels::format::absmax::{FloatLevels, INTEGER_NF4};
use burn_quant_kernels::format::grouped::{Codes, Offset};
use burn_quant_kernels::format::scheme::QuantValue;
use burn_quant_kernels::format::{BlockFormat, Compute, LANES, Levels, Product, STEP, Spec};

use crate::cube::view::{Decoder, KernelView, Strides};

/// How a kernel reads a weight. A value is `unit * scale * byte - minimum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub decoder: Decoder,
    /// The codes of a step, and their groups. Only a block format's headers follow it too.
    pub spec: Spec,
    /// Whether bytes are E4M3 floats, and not signed integers.
    pub fp8: bool,
    /// Whether neighbours in memory are outputs, so that four words make a quad of each.
    pub turned: bool,
}

impl Tiling {
    /// The view's axes are the outputs and the inputs. It takes what the CPU's integer kernel does, and FP8.
    pub fn of(view: &KernelView, sums_rows: bool) -> Option<Self> {
        let (decoder, outputs, inputs) = (view.decoder, view.axes[0], view.axes[1]);
        let (block, is_in_steps) = (view.regions.block, |len: usize| len.is_multiple_of(STEP));
        let integers = |spec| Self { decoder, spec, fp8: false, turned: false };
        let floats = Self { fp8: true, ..integers(Spec::of_codes(8)) };
        let tiling = match decoder {
            Decoder::Scheme(scheme) if is_in_steps(inputs.block) || inputs.block >= inputs.len => {
                let runs = |along: Strides, across: Strides| {
                    let starts = [view.regions.first_major, across.major_stride];
                    along.major_stride == 1 && starts.iter().all(|at| at.is_multiple_of(LANES))
                };
                let spec = match scheme.value {
                    QuantValue::E4M3 | QuantValue::E5M2 => return None,
                    QuantValue::E2M1 => Spec { levels: e2m1_levels(), ..Spec::of_codes(4) },
                    _ => Spec::widened(scheme.bits().max(4), false),
                };
                let turned = !runs(inputs, outputs);
                (!turned || runs(outputs, inputs)).then_some(Self { turned, ..integers(spec) })?
            }
            _ if sums_rows => return None,
            Decoder::Block(spec) => integers(spec),
            Decoder::Grouped(format) if is_in_steps(block) || block >= inputs.len => {
                match format.codes() {
                    Codes::E4M3 => Self { turned: true, ..floats },
                    Codes::Integers(bits, offset) => {
                        integers(Spec::widened(bits.into(), offset != Offset::Middle))
                    }
                }
            }
            Decoder::Absmax(format)
                if !format.has_zero_point()
                    && (is_in_steps(block) && is_in_steps(inputs.len)
                        || block.is_multiple_of(inputs.len)) =>
            {
                match format.levels() {
                    FloatLevels::NF4 => integers(INTEGER_NF4),
                    levels if levels.bits() == 8 => floats,
                    _ => return None,
                }
            }
            _ => return None,
        };
        Some(tiling)
    }

    /// The same, if the product may round its activations to such bytes.
    pub fn for_bytes(view: &KernelView, Product { sums_rows, compute }: Product) -> Option<Self> {
        let allowed = |tiling: &Self| match tiling.fp8 {
            true => compute == Compute::Fp8,
            false => compute.allows_integers(),
        };
        Self::of(view, sums_rows).filter(allowed)
    }

    /// Rows of `len` values that rounding leaves as they are.
    pub fn sample(self, rows: usize, len: usize) -> TensorData {
        let (mut rng, mut values) = (fastrand::Rng::with_seed(1), vec![0.0; rows * len]);
        let peak: i8 = if self.fp8 { 14 } else { 127 };
        // An order would mix the scales of steps. Half of the values are a peak, so each step has one.
        let run = if self.is_ordered() { len } else { STEP };
        for values in values.chunks_mut(len).flat_map(|row| row.chunks_mut(run)) {
            let scale = 2f32.powi(rng.i32(-10..-7));
            for (at, value) in values.iter_mut().enumerate() {
                let level = if at % 2 == 0 { peak } else { rng.i8(0..peak) };
                *value = scale * f32::from(if rng.bool() { level } else { -level });
            }
        }
        TensorData::new(values, [rows, len])
    }

    /// Whether the inputs are stored in another order.
    pub fn is_ordered(self) -> bool {
        matches!(self.decoder, Decoder::Grouped(format) if format.is_ordered())
    }

    /// The groups in a step.
    pub fn groups(self) -> usize {
        STEP / self.spec.group
    }

    /// The scales and minimums in a step.
    pub fn numbers(self) -> usize {
        self.groups() * (1 + usize::from(self.spec.minimum))
    }

    /// The vectors that hold two quads of four outputs.
    pub fn vectors(self) -> usize {
        if matches!(self.spec.bits, 1 | 2 | 4) { 1 } else { 2 }
    }

    /// Whether codes are loaded word by word, whose addresses take many registers.
    pub fn gathers(self) -> bool {
        self.turned || matches!(self.decoder, Decoder::Scheme(_))
    }

    /// How far a code moves up in its byte. Levels around zero reach the top, where the byte's sign is theirs.
    pub fn raise(self) -> usize {
        match self.spec.levels {
            Levels::Linear { offset: 0 } | Levels::Table(_) => 0,
            Levels::Linear { offset } => {
                assert_eq!(usize::from(offset), 1 << (self.spec.bits - 1), "levels are centred");
                8 - self.spec.bits
            }
        }
    }

    /// What a byte of one is worth under a scale of one. With a minimum it is one.
    pub fn unit(self) -> f32 {
        let level = match self.decoder {
            Decoder::Absmax(_) if !self.fp8 => 1.0 / 127.0,
            Decoder::Scheme(scheme) if scheme.value == QuantValue::E2M1 => 0.5,
            Decoder::Scheme(scheme) if scheme.bits() == 2 => 0.25,
            _ => 1.0,
        };
        level / (1 << self.raise()) as f32
    }
}

fn e2m1_levels() -> Levels {
    BlockFormat::MXFP4.spec().levels
}
