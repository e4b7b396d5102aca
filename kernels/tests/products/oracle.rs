//! Test weights, and the f64 product that kernels are held to.

use burn_std::TensorData;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use fastrand::Rng;
use half::f16;

use burn_quant_kernels::cpu::{self, AnyIsa};
use burn_quant_kernels::format::grouped::{Codes, GroupedRow, Numbers};
use burn_quant_kernels::format::{
    Block, BlockCodec, Compute, Described, Format, Layout, PlainCodec, Product, Scale,
    with_block_codec, with_plain_codec,
};

/// The error allowed, as a share of Σ|w||x|. A share of the result would hide faults in sums that cancel.
const TOLERANCE: f64 = 1e-5;

fn bell(rng: &mut Rng) -> f32 {
    let [a, b, c, d]: [u16; 4] = bytemuck::cast(rng.u64(..));
    (f32::from(a) + f32::from(b) - f32::from(c) - f32::from(d)) / 40_000.0
}

/// Weights whose size differs by row and by group, so that a misplaced scale shows.
pub fn uneven(rows: usize, cols: usize, rng: &mut Rng) -> Vec<f32> {
    let mut values = vec![0.0; rows * cols];
    for row in values.chunks_mut(cols.max(1)) {
        let row_size = 0.02 * bell(rng).exp();
        for group in row.chunks_mut(16) {
            let size = row_size * (0.5 * bell(rng)).exp();
            group.fill_with(|| size * bell(rng));
        }
    }
    values
}

pub fn activations(rows: usize, cols: usize, rng: &mut Rng) -> Vec<f32> {
    uneven(rows, cols, rng).iter().map(|value| 50.0 * value).collect()
}

pub struct Matrix {
    pub layout: Layout,
    words: Vec<u32>,
}

impl Matrix {
    fn new(format: Format, rows: usize, cols: usize) -> Self {
        let layout = Layout::new(format, &[rows, cols]).unwrap();
        Self { words: vec![0; layout.words()], layout }
    }

    pub fn bytes(&self) -> &[u8] {
        cast_slice(&self.words)
    }

    pub fn encoded(format: Format, rows: usize, cols: usize, values: &[f32]) -> Self {
        Self::encoded_by(AnyIsa::selected(), format, rows, cols, values)
    }

    /// A format with no encoder gets random blocks.
    pub fn encoded_by(
        isa: AnyIsa,
        format: Format,
        rows: usize,
        cols: usize,
        values: &[f32],
    ) -> Self {
        if !format.can_encode() {
            return Self::random(format, rows, cols, &mut Rng::with_seed(0));
        }
        let mut matrix = Self::new(format, rows, cols);
        let part =
            |rows: core::ops::Range<usize>| Ok(values[rows.start * cols..rows.end * cols].to_vec());
        cpu::encode(isa, &matrix.layout, &part, cast_slice_mut(&mut matrix.words)).unwrap();
        matrix
    }

    pub fn from_file(format: Format, rows: usize, cols: usize, file: &[u8]) -> Self {
        let mut matrix = Self::new(format, rows, cols);
        cpu::from_file(&matrix.layout, file, cast_slice_mut(&mut matrix.words)).unwrap();
        matrix
    }

    /// The lowest or the highest code everywhere, under the largest sub-scale.
    pub fn extreme(format: Format, rows: usize, cols: usize, highest: bool) -> Self {
        let layout = Self::new(format, rows, cols).layout;
        let Layout::Block(layout) = layout else {
            return Self::encoded(
                format,
                rows,
                cols,
                &vec![if highest { 0.1 } else { -0.7 }; rows * cols],
            );
        };
        let spec = layout.format.spec();
        let mut block =
            Block { scale: spec.scale.store(0.25), minimum: f16::from_f32(0.7), ..Block::EMPTY };
        let level = if highest { spec.level_range().1 } else { spec.level_range().0 };
        block.codes.fill((0..=spec.max_code()).find(|&code| spec.level(code) == level).unwrap());
        block.sub_scales.fill(spec.subs.range().map_or(0x7e, |(_, largest)| largest));
        let one = with_block_codec!(layout.format, C => bytes_of(&C::pack(&block)).to_vec());
        Self::from_file(format, rows, cols, &one.repeat(rows * layout.blocks()))
    }

    /// Random bytes, which reach codes and sub-scales that no encoder picks, with finite floats.
    pub fn random(format: Format, rows: usize, cols: usize, rng: &mut Rng) -> Self {
        let layout = Self::new(format, rows, cols).layout;
        let mut words = vec![0u32; layout.file_bytes().div_ceil(4)];
        let file = &mut cast_slice_mut(&mut words)[..layout.file_bytes()];
        rng.fill(file);
        let mut float = || bell(rng) / 64.0;
        match layout {
            Layout::Block(layout) => with_block_codec!(layout.format, C => {
                let mut block = Block::EMPTY;
                for stored in cast_slice_mut::<_, C>(file) {
                    stored.unpack(&mut block);
                    block.scale = C::SPEC.scale.store(float());
                    block.minimum = f16::from_f32(float());
                    if C::SPEC.scale == Scale::PowerOfTwo {
                        block.scale[0] = block.scale[0].max(100);
                    }
                    *stored = C::pack(&block);
                }
            }),
            Layout::Codebook(layout) if layout.format.spec().block == 1 => {
                let spec = layout.format.spec();
                file.iter_mut()
                    .filter(|byte| !spec.is_finite(&[**byte]))
                    .for_each(|byte| *byte = 1);
            }
            Layout::Codebook(layout) => {
                let spec = layout.format.spec();
                // The top nibble of an f16 holds its sign and the top of its exponent.
                let top = spec.scale.at + 3 * spec.scale.strides.0;
                file.chunks_mut(spec.bytes)
                    .for_each(|block| block[top / 8] = block[top / 8] & 0x8f | 0x20);
            }
            Layout::Absmax(layout) => {
                let (codes, numbers) = file.split_at_mut(layout.file_code_bytes());
                codes
                    .iter_mut()
                    .filter(|code| **code & 0x7f == 0x7f)
                    .for_each(|code| *code ^= u8::from(layout.format.levels().bits() == 8));
                let skipped =
                    if layout.format.is_double() { layout.blocks().next_multiple_of(4) } else { 0 };
                for numbers in numbers.chunks_mut(layout.scale_bytes().max(1)) {
                    numbers[skipped..]
                        .as_chunks_mut()
                        .0
                        .iter_mut()
                        .for_each(|number| *number = float().to_le_bytes());
                }
            }
            Layout::Grouped(layout) => {
                let (rows, order) = file.split_at_mut(layout.rows * layout.file_row_bytes());
                let (mut row, top) = (GroupedRow::new(&layout), (1 << layout.format.bits()) - 1);
                for bytes in rows.chunks_mut(layout.file_row_bytes().max(1)) {
                    row.unpack(&layout, bytes);
                    for numbers in &mut row.numbers {
                        let (scale, zero) = (float(), (u16::from(numbers.zero) & top) as u8);
                        *numbers = Numbers { scale, zero, bias: float() };
                    }
                    if layout.format.codes() == Codes::E4M3 {
                        row.codes
                            .iter_mut()
                            .filter(|code| **code & 0x7f == 0x7f)
                            .for_each(|code| *code ^= 1);
                    }
                    row.pack(&layout, bytes);
                }
                let mut places = Vec::from_iter(0..order.len() as u32 / 4);
                rng.shuffle(&mut places);
                order.copy_from_slice(cast_slice(&places));
            }
            Layout::Rotated(_) => unreachable!("its tests encode it"),
            Layout::Plain(layout) => {
                let values: Vec<_> = (0..rows * cols).map(|_| float()).collect();
                with_plain_codec!(layout.format, C => C::encode(&values, cast_slice_mut(file)));
            }
            Layout::Scheme(layout) => {
                let spec = layout.spec();
                let finite = |code: &u8| spec.levels()[usize::from(*code)].is_finite();
                let codes = core::iter::repeat_with(|| rng.u8(..)).filter(finite).take(rows * cols);
                let codes: Vec<_> = codes.map(|code| spec.widen(spec.narrow(code as i8))).collect();
                let scales: Vec<_> = (0..layout.scales)
                    .map(|_| spec.scale.round_up(bell(rng).exp() / 64.0))
                    .collect();
                let global = spec.two_level.then_some(0.37);
                let data =
                    TensorData::quantized(codes, [rows, cols], layout.scheme, &scales, global);
                file.copy_from_slice(data.as_bytes());
            }
        }
        Self::from_file(format, rows, cols, file)
    }

    /// The same codes of a scheme with its axes swapped.
    pub fn transposed(&self) -> Self {
        let Layout::Scheme(layout) = &self.layout else {
            panic!("only a layout can be transposed")
        };
        Self { layout: Layout::Scheme(layout.swapped(0, 1).unwrap()), words: self.words.clone() }
    }

    pub fn multiply(&self, isa: AnyIsa, product: Product, input: &[f32]) -> Vec<f32> {
        let rows = input.len() / product.lengths(self.layout.matrix()).0;
        cpu::Matrix::new(&self.layout, self.bytes()).linear(isa, product, (rows, input))
    }
}

/// Activations as the integer kernel sees them, if none is an outlier.
fn rounded_to_int8(row: &[f32]) -> Vec<f64> {
    let rounded = row.chunks(32).flat_map(|step| {
        let peak = step.iter().map(|value| value.abs()).fold(1e-30, f32::max);
        step.iter().map(move |value| {
            f64::from((value * (127.0 / peak)).round_ties_even()) * f64::from(peak / 127.0)
        })
    });
    rounded.collect()
}

/// Each output with its Σ|w||x|.
pub struct Expected(Vec<(f64, f64)>);

impl Expected {
    pub fn new(weight: &Matrix, product: Product, input: &[f32]) -> Self {
        let [rows, cols] = weight.layout.matrix();
        let (inputs, outputs) = product.lengths([rows, cols]);
        let input: Vec<f64> = match (product.compute, &weight.layout) {
            (Compute::Exact | Compute::Fp8, _) | (_, Layout::Plain(_)) => {
                input.iter().copied().map(f64::from).collect()
            }
            (_, layout) => {
                // Inputs share a scale with their neighbours in the weight's order.
                let own = Vec::from_iter(0..inputs as u32);
                let order = layout.order(weight.bytes()).unwrap_or(&own);
                let rounded = |row: &[f32]| {
                    let mut stored = vec![0.0; inputs];
                    order.iter().zip(row).for_each(|(&place, &x)| stored[place as usize] = x);
                    let stored = rounded_to_int8(&stored);
                    order.iter().map(move |&place| stored[place as usize])
                };
                input.chunks(inputs).flat_map(rounded).collect()
            }
        };
        let mut expected = vec![(0.0, 0.0); input.len() / inputs * outputs];
        let mut decoded = vec![0.0; cols];
        let add = |(sum, size): (f64, f64), term: f64| (sum + term, size + term.abs());
        for row in 0..rows {
            cpu::decode(&weight.layout, weight.bytes(), Some(&[row]), &mut decoded);
            if let (true, Layout::Absmax(layout)) =
                (product.compute.allows_integers(), &weight.layout)
            {
                // The integer kernel's levels are multiples of 1/127.
                let scales = layout.numbers(&weight.bytes()[layout.scales_at()..]).0;
                for (col, value) in decoded.iter_mut().enumerate() {
                    let step = scales.get((row * cols + col) / layout.block()) / 127.0;
                    *value = if step == 0.0 { 0.0 } else { (*value / step).round() * step };
                }
            }
            for (x, out) in input.chunks(inputs).zip(expected.chunks_mut(outputs)) {
                if product.sums_rows {
                    for (out, &w) in out.iter_mut().zip(&decoded) {
                        *out = add(*out, f64::from(w) * x[row]);
                    }
                } else {
                    out[row] =
                        decoded.iter().zip(x).map(|(&w, x)| f64::from(w) * x).fold((0.0, 0.0), add);
                }
            }
        }
        Self(expected)
    }

    /// Checks the first rows of the product.
    pub fn check(&self, actual: &[f32]) -> Result<(), String> {
        if 2 * self.0.iter().filter(|(value, _)| *value == 0.0).count() > self.0.len() {
            return Err("most reference values are zero".to_owned());
        }
        for (index, (&actual, &(value, size))) in
            actual.iter().zip(&self.0[..actual.len()]).enumerate()
        {
            let error = (f64::from(actual) - value).abs();
            if error.is_nan() || error > TOLERANCE * size {
                return Err(format!(
                    "output {index} is {actual} for {value}, off by {:e} of Σ|w||x|",
                    error / size
                ));
            }
        }
        Ok(())
    }

    pub fn normalised_mse(&self, actual: &[f32]) -> f64 {
        let error: f64 =
            actual.iter().zip(&self.0).map(|(&a, (value, _))| (f64::from(a) - value).powi(2)).sum();
        error / self.0.iter().map(|(value, _)| value * value).sum::<f64>()
    }
}
