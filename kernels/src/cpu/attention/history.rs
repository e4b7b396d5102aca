//! The keys and values of one head, laid out for the attention kernel.

use bytemuck::{Pod, Zeroable};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::cpu::isa::Isa;
use crate::format::block::search::low_byte;
use crate::format::{LANES, STEP};

/// The type of a stored key or value.
pub trait Number: Pod + Send + Sync {
    /// Whether each 32 share an f16 scale.
    const SCALED: bool;

    /// Stores up to 32 values, and gives their scale.
    fn store(values: &[f32], out: &mut [Self]) -> f16;
    fn load<I: Isa>(isa: I, stored: &[Self; LANES]) -> I::Float;
}

impl Number for f16 {
    const SCALED: bool = false;

    fn store(values: &[f32], out: &mut [Self]) -> f16 {
        out.convert_from_f32_slice(values);
        f16::ONE
    }

    #[inline(always)]
    fn load<I: Isa>(isa: I, stored: &[Self; LANES]) -> I::Float {
        isa.load_f16(bytemuck::cast_ref(stored))
    }
}

/// Q8_0.
impl Number for i8 {
    const SCALED: bool = true;

    fn store(values: &[f32], out: &mut [Self]) -> f16 {
        // Compared as integers, a NaN is the largest magnitude and so reaches the scale.
        let peak =
            f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max));
        let inverse = if peak > 1e-30 { 127.0 / peak } else { 0.0 };
        out.iter_mut().zip(values).for_each(|(out, value)| *out = low_byte(value * inverse) as i8);
        f16::from_f32(peak / 127.0)
    }

    #[inline(always)]
    fn load<I: Isa>(isa: I, stored: &[Self; LANES]) -> I::Float {
        isa.to_float(isa.load_i8(bytemuck::cast_ref(stored)))
    }
}

/// The tokens that memory grows by, and that the kernel scores at once at most.
pub const PAGE: usize = 4 * LANES;

/// In a key's vector a lane is a token, and in a value's it is one of the head's values, so that
/// neither product sums across lanes.
#[derive(Clone)]
pub struct History<N> {
    pub(super) size: usize,
    /// For each 16 tokens, a vector for each value of the head.
    pub(super) keys: Vec<[N; LANES]>,
    pub(super) key_scales: Vec<[f16; LANES]>,
    /// For each token, its values padded to whole steps.
    pub(super) values: Vec<[N; LANES]>,
    pub(super) value_scales: Vec<f16>,
}

impl<N: Number> History<N> {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            keys: Vec::new(),
            key_scales: Vec::new(),
            values: Vec::new(),
            value_scales: Vec::new(),
        }
    }

    pub(super) fn steps(&self) -> usize {
        self.size.div_ceil(STEP)
    }

    pub fn size_in_bytes(&self) -> usize {
        size_of_val(&self.keys[..])
            + size_of_val(&self.key_scales[..])
            + size_of_val(&self.values[..])
            + size_of_val(&self.value_scales[..])
    }

    /// Puts a token in its slot, which is in use or the next.
    pub fn write(&mut self, slot: usize, key: &[f32], value: &[f32]) {
        let (size, steps, slots) = (self.size, self.steps(), (slot + 1).next_multiple_of(PAGE));
        if self.keys.len() < slots / LANES * size {
            self.keys.resize(slots / LANES * size, Zeroable::zeroed());
            self.values.resize(slots * 2 * steps, Zeroable::zeroed());
            if N::SCALED {
                self.key_scales.resize(slots / LANES * steps, Zeroable::zeroed());
                self.value_scales.resize(slots * steps, f16::ZERO);
            }
        }
        let (block, lane) = (slot / LANES, slot % LANES);
        for (step, (key, value)) in key.chunks(STEP).zip(value.chunks(STEP)).enumerate() {
            let stored = &mut [N::zeroed(); STEP][..key.len()];
            let key_scale = N::store(key, stored);
            for (vector, stored) in self.keys[block * size + step * STEP..].iter_mut().zip(stored) {
                vector[lane] = *stored;
            }
            let value_scale = N::store(
                value,
                &mut self.values[2 * (slot * steps + step)..].as_flattened_mut()[..value.len()],
            );
            if N::SCALED {
                self.key_scales[block * steps + step][lane] = key_scale;
                self.value_scales[slot * steps + step] = value_scale;
            }
        }
    }
}
