//! What a scheme means, from the definitions of its number types and one value at a time.
//!
//! It shares no arithmetic with Burn or with a backend.

use std::sync::OnceLock;

use burn::backend::TensorData;
use burn::backend::quantization::{QuantScheme, QuantValue, ScaleDtype};

use crate::dense::{Dense, coordinates, flat_index};

/// The finite non-negative values of a small float type, by their bits.
fn minifloat(exponent_bits: u32, mantissa_bits: u32, count: u32) -> Vec<f32> {
    let bias = (1 << (exponent_bits - 1)) - 1;
    let value = |bits: u32| {
        let exponent = (bits >> mantissa_bits) as i32;
        let fraction = f64::from(bits % (1 << mantissa_bits)) / f64::from(1 << mantissa_bits);
        (if exponent == 0 {
            fraction * 2f64.powi(1 - bias)
        } else {
            (1.0 + fraction) * 2f64.powi(exponent - bias)
        }) as f32
    };
    (0..count).map(value).collect()
}

/// The magnitudes of a value type in ascending order, how many of them are also positive levels,
/// and the sign bit if its codes are floats.
fn magnitudes(value: QuantValue) -> (Vec<f32>, usize, Option<u8>) {
    let integers = |lowest: usize, highest: usize| {
        ((0..=lowest).map(|level| level as f32).collect(), highest + 1, None)
    };
    match value {
        QuantValue::Q8F => integers(128, 127),
        QuantValue::Q8S => integers(127, 127),
        QuantValue::Q4F => integers(8, 7),
        QuantValue::Q4S => integers(7, 7),
        QuantValue::Q2F => integers(2, 1),
        QuantValue::Q2S => integers(1, 1),
        QuantValue::E4M3 => (minifloat(4, 3, 127), 127, Some(0x80)),
        QuantValue::E5M2 => (minifloat(5, 2, 124), 124, Some(0x80)),
        QuantValue::E2M1 => (minifloat(2, 1, 8), 8, Some(0x8)),
    }
}

/// The levels of a value type.
pub struct Levels {
    magnitudes: Vec<f32>,
    positive: usize,
    sign_bit: Option<u8>,
}

impl Levels {
    pub fn of(value: QuantValue) -> Self {
        let (magnitudes, positive, sign_bit) = magnitudes(value);
        Self { magnitudes, positive, sign_bit }
    }

    pub fn highest(&self) -> f32 {
        self.magnitudes[self.positive - 1]
    }

    fn half_range(&self) -> f32 {
        (self.highest() + self.magnitudes[self.magnitudes.len() - 1]) / 2.0
    }

    /// The indices of the magnitudes just below and just above a target's.
    fn around(&self, target: f32) -> (usize, usize) {
        let usable =
            if target < 0.0 { &self.magnitudes } else { &self.magnitudes[..self.positive] };
        let above = usable.partition_point(|&level| level <= target.abs()).min(usable.len() - 1);
        (above - 1, above)
    }

    /// The distance between the levels around a target.
    pub fn step(&self, target: f32) -> f32 {
        let (below, above) = self.around(target);
        self.magnitudes[above] - self.magnitudes[below]
    }

    /// The nearest code, ties to the even one, with its level.
    fn nearest(&self, target: f32) -> (i8, f32) {
        let (below, above) = self.around(target);
        let middle = (self.magnitudes[below] + self.magnitudes[above]) / 2.0;
        let index = if target.abs() < middle || (target.abs() == middle && below % 2 == 0) {
            below
        } else {
            above
        };
        let level = self.magnitudes[index].copysign(target);
        match self.sign_bit {
            Some(sign) => {
                ((index as u8 | if target.is_sign_negative() { sign } else { 0 }) as i8, level)
            }
            None => (level as i8, f32::from(level as i8)),
        }
    }
}

/// The smallest positive value of a scale type that is not below `scale`, or else its largest.
pub fn round_up(scale: f32, dtype: ScaleDtype) -> f32 {
    static TABLES: OnceLock<[Vec<f32>; 4]> = OnceLock::new();
    let [f16, bf16, ue4m3, ue8m0] = TABLES.get_or_init(|| {
        let powers = (-127..=127).map(|exponent| 2f64.powi(exponent) as f32).collect();
        [minifloat(5, 10, 0x7c00), minifloat(8, 7, 0x7f80), minifloat(4, 3, 127), powers]
    });
    let scale = if scale > 0.0 { scale } else { f32::MIN_POSITIVE };
    let table = match dtype {
        ScaleDtype::F32 => return scale,
        ScaleDtype::F16 => f16,
        ScaleDtype::BF16 => bf16,
        ScaleDtype::UE4M3 => ue4m3,
        ScaleDtype::UE8M0 => ue8m0,
    };
    table[table.partition_point(|&value| value < scale).min(table.len() - 1)]
}

/// Which block each value is in.
pub struct Blocks {
    pub dims: Vec<usize>,
    pub of_value: Vec<usize>,
}

impl Blocks {
    pub fn new(scheme: &QuantScheme, dims: &[usize]) -> Self {
        let count = dims.iter().product();
        let Some(block) = scheme.block_size() else {
            return Self { dims: vec![1], of_value: vec![0; count] };
        };
        let mut extents = vec![1; dims.len() - block.len()];
        extents.extend(block.iter().map(|&len| usize::from(len)));
        let grid: Vec<_> =
            dims.iter().zip(&extents).map(|(len, extent)| len.div_ceil(*extent)).collect();
        let block_of = |index| {
            let at: Vec<_> = coordinates(dims, index)
                .iter()
                .zip(&extents)
                .map(|(at, extent)| at / extent)
                .collect();
            flat_index(&grid, &at)
        };
        Self { of_value: (0..count).map(block_of).collect(), dims: grid }
    }

    /// The indices of each block's values.
    pub fn members(&self) -> Vec<Vec<usize>> {
        let mut members = vec![Vec::new(); self.dims.iter().product()];
        self.of_value.iter().enumerate().for_each(|(index, &block)| members[block].push(index));
        members
    }
}

pub fn is_two_level(scheme: &QuantScheme) -> bool {
    scheme.num_levels() == 2
}

/// A tensor's scales before they are rounded.
pub struct Parameters {
    pub scales: Dense,
    pub global: Option<f32>,
}

impl Parameters {
    /// Burn's calibration: a block's largest magnitude over half of the range of levels.
    pub fn dynamic(values: &Dense, scheme: &QuantScheme) -> Self {
        let (blocks, half_range) =
            (Blocks::new(scheme, &values.dims), Levels::of(scheme.value).half_range());
        let peak = |members: &Vec<usize>| {
            members.iter().map(|&index| values.items[index].abs()).fold(0.0, f32::max)
        };
        let scales: Vec<_> =
            blocks.members().iter().map(|members| peak(members) / half_range).collect();
        let largest =
            scales.iter().copied().fold(0.0, f32::max) / round_up(f32::MAX, scheme.scale_dtype());
        let global = is_two_level(scheme).then(|| round_up(largest, ScaleDtype::F32));
        let scales: Vec<_> = scales.iter().map(|scale| scale / global.unwrap_or(1.0)).collect();
        Self { scales: Dense::new(&blocks.dims, scales), global }
    }
}

/// The right result of quantizing.
pub struct Encoded {
    pub data: TensorData,
    pub values: Dense,
    /// For each value, the distance between the levels around it.
    pub steps: Vec<f32>,
}

impl Encoded {
    pub fn dynamic(values: &Dense, scheme: &QuantScheme) -> Self {
        Self::given(values, scheme, &Parameters::dynamic(values, scheme))
    }

    pub fn given(values: &Dense, scheme: &QuantScheme, parameters: &Parameters) -> Self {
        let scales: Vec<_> = parameters
            .scales
            .items
            .iter()
            .map(|&scale| round_up(scale, scheme.scale_dtype()))
            .collect();
        let (levels, blocks) = (Levels::of(scheme.value), Blocks::new(scheme, &values.dims));
        let encode = |(value, &block): (&f32, &usize)| {
            let scale = parameters.global.unwrap_or(1.0) * scales[block];
            let (code, level) = levels.nearest(value / scale);
            (code, (scale * level, scale * levels.step(value / scale)))
        };
        let (codes, (decoded, steps)): (Vec<_>, (Vec<_>, Vec<_>)) =
            values.items.iter().zip(&blocks.of_value).map(encode).unzip();
        let data =
            TensorData::quantized(codes, values.dims.clone(), *scheme, &scales, parameters.global);
        Self { data, values: Dense::new(&values.dims, decoded), steps }
    }
}
