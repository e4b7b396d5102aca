use core::ops::Range;

use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_quant_kernels::cpu::{AnyIsa, elementwise};

use crate::device::{from_host, on_host};
use crate::ops::as_f32;
use crate::tensor::check_last_axis;
use crate::{Error, Result};

/// Which values of a head turn together. The wrong one gives looping text, and no error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// The first half with the second, as in Hugging Face's Llama weights.
    Halves,
    /// Neighbours, as in Burn's `RotaryEncoding` and GGUF's Llama files.
    Neighbours,
}

/// Rotary position encoding for a run of tokens. One serves the queries and keys of every layer.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// The cosines, and the sines negated for the first value of each pair. Each is
    /// `[sequences, 1, tokens, head_size]`, where one sequence stands for any batch.
    pub(super) tables: [Tensor<4>; 2],
    pub(super) pairing: Pairing,
}

impl Rotation {
    /// Each of a head's pairs turns by its frequency, in radians, from one position to the next.
    pub fn new(
        frequencies: &[f32],
        positions: Range<usize>,
        pairing: Pairing,
        device: &Device,
    ) -> Self {
        Self::for_batch(frequencies, &[positions.start], positions.len(), pairing, device)
    }

    /// As [`Rotation::new`] for `tokens` of each sequence in a batch, from its own first position on.
    /// [`KvCache::lengths`](super::KvCache::lengths) gives those.
    pub fn for_batch(
        frequencies: &[f32],
        starts: &[usize],
        tokens: usize,
        pairing: Pairing,
        device: &Device,
    ) -> Self {
        let (pairs, positions) =
            (frequencies.len(), starts.iter().flat_map(|&start| start..start + tokens));
        let [mut cos, mut sin] = [(); 2].map(|()| vec![0.0; starts.len() * tokens * 2 * pairs]);
        for (token, position) in positions.enumerate() {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let places = match pairing {
                    Pairing::Halves => [pair, pairs + pair],
                    Pairing::Neighbours => [2 * pair, 2 * pair + 1],
                };
                let [first, second] = places.map(|place| token * 2 * pairs + place);
                (sin[second], cos[second]) = (position as f32 * frequency).sin_cos();
                (sin[first], cos[first]) = (-sin[second], cos[second]);
            }
        }
        let tables = [cos, sin].map(|values| {
            Tensor::from_data(
                TensorData::new(values, [starts.len(), 1, tokens, 2 * pairs]),
                (device, DType::F32),
            )
        });
        Self { tables, pairing }
    }

    /// Turns `[batch, heads, tokens, head_size]` values.
    ///
    /// # Errors
    ///
    /// If the batch, the tokens or the head size are not the rotation's.
    pub fn apply(&self, input: Tensor<4>) -> Result<Tensor<4>> {
        let (dims @ [batch, heads, tokens, size], [cos, sin]) = (input.dims(), &self.tables);
        check_last_axis("input", &dims, cos.dims()[3])?;
        let [sequences, _, own_tokens, _] = cos.dims();
        if tokens != own_tokens || ![1, batch].contains(&sequences) {
            return Err(Error::invalid_shape(
                dims.to_vec(),
                "does not have the rotation's number of tokens and sequences",
            ));
        }
        if dims.contains(&0) {
            return Ok(input);
        }
        let neighbours = self.pairing == Pairing::Neighbours;
        if let [Some(values), Some(cos), Some(sin)] = [&input, cos, sin].map(on_host) {
            // Projections leave a token's heads side by side.
            let (values, mut out) = (values.transpose(1, 2), vec![0.0; dims.iter().product()]);
            elementwise::rotate(
                AnyIsa::selected(),
                &as_f32(&values),
                [sequences * tokens, heads, size],
                [&as_f32(&cos), &as_f32(&sin)],
                neighbours,
                &mut out,
            );
            return Ok(from_host(out, [batch, tokens, heads, size], &input).swap_dims(1, 2));
        }
        #[cfg(feature = "cubecl")]
        if let Some(output) = on_gpu(self, &input) {
            return Ok(output);
        }
        Ok(self.composed(input))
    }

    /// In Burn's own ops.
    fn composed(&self, input: Tensor<4>) -> Tensor<4> {
        let dims @ [batch, heads, tokens, size] = input.dims();
        let [cos, sin] = self.tables.clone().map(|table| table.cast(input.dtype()));
        let (pairs, axis) = if self.pairing == Pairing::Neighbours {
            ([batch, heads, tokens, size / 2, 2], 4)
        } else {
            ([batch, heads, tokens, 2, size / 2], 3)
        };
        let partners = input.clone().reshape(pairs).flip([axis]).reshape(dims);
        input * cos + partners * sin
    }
}

/// The kernel's result, if it takes the input.
#[cfg(feature = "cubecl")]
fn on_gpu(rotation: &Rotation, input: &Tensor<4>) -> Option<Tensor<4>> {
    use burn::backend::Dispatch;

    use super::gpu::{gpu_of, matches_burn, sample};
    use crate::device::{from_member, to_member};
    use crate::ops::StepOps;

    fn fused(rotation: &Rotation, input: Tensor<4>) -> Tensor<4> {
        let [cos, sin] = rotation.tables.clone().map(|table| to_member(table).into_dispatch());
        let (input, neighbours) =
            (input.swap_dims(1, 2).into_dispatch(), rotation.pairing == Pairing::Neighbours);
        Tensor::<4>::from_dispatch(Dispatch::step_rotate(input, cos, sin, neighbours))
            .swap_dims(1, 2)
    }

    let gpu = gpu_of(input).filter(|gpu| gpu_of(&rotation.tables[0]).as_ref() == Some(gpu))?;
    let check = |dtype, by_kernel| {
        let own = Rotation::for_batch(&[1.0, 0.3, 0.1], &[2, 7], 5, rotation.pairing, &gpu);
        let input = sample([2, 3, 5, 6], 1, &gpu, dtype);
        if by_kernel { fused(&own, input) } else { own.composed(input) }
    };
    let key = ("rotation", rotation.pairing == Pairing::Neighbours);
    matches_burn((&gpu, input.dtype()), format_args!("rotations"), key, 1e-4, check)
        .then(|| from_member(fused(rotation, to_member(input.clone())), &input.device()))
}
