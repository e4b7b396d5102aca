//! Appends one run of tokens to what a cache holds, and attends to that.

use core::ops::Range;

use burn::tensor::activation::softmax;
use burn::tensor::{Bool, DType, Tensor, TensorData};
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::attention::Heads;

/// The keys and values of the last tokens, if there are any.
pub type Past = Option<[Tensor<4>; 2]>;

/// What new tokens can see: each the last `capacity`, of which `before` were read earlier.
#[derive(Clone, Copy)]
pub struct Window {
    pub before: usize,
    pub capacity: usize,
    /// What scores are multiplied by.
    pub scale: f32,
}

impl Window {
    /// How many of `tokens` can be written before any attends. Once the slots are a ring, a token
    /// replaces one that the token before it still sees.
    pub fn at_once(self, tokens: usize) -> usize {
        self.capacity.saturating_sub(self.before).clamp(1, tokens)
    }

    /// For one sequence. The operands are `[tokens, heads, head_size]`, and so is `out`.
    pub fn on_cpu(
        self,
        (stored, own): (&mut Heads, Range<usize>),
        [heads, size]: [usize; 2],
        [query, key, value]: [&[f32]; 3],
        out: &mut [f32],
    ) {
        let (kv_heads, tokens, mut first) = (own.len(), query.len() / (heads * size), 0);
        while first < tokens {
            let position = self.before + first;
            let count = Self { before: position, ..self }.at_once(tokens - first);
            for head in 0..kv_heads {
                for token in 0..count {
                    let at = ((first + token) * kv_heads + head) * size;
                    stored.write(
                        own.start + head,
                        (position + token) % self.capacity,
                        &key[at..][..size],
                        &value[at..][..size],
                    );
                }
            }
            let part = first * heads * size..(first + count) * heads * size;
            let (isa, visible) = (AnyIsa::selected(), self.capacity.min(position + 1));
            let query = (&query[part.clone()], heads);
            stored.attend(isa, own.clone(), query, visible, self.scale, &mut out[part]);
            first += count;
        }
    }

    /// For sequences of one length, in Burn's own ops.
    pub fn composed(self, past: &mut Past, query: Tensor<4>, new: [Tensor<4>; 2]) -> Tensor<4> {
        let (dims @ [batch, heads, tokens, size], dtype) = (query.dims(), query.dtype());
        let [key, value] = match past.take() {
            None => new,
            Some(past) => [0, 1].map(|which| {
                Tensor::cat(
                    vec![past[which].clone(), new[which].clone().cast(past[which].dtype())],
                    2,
                )
            }),
        };
        let [_, kv_heads, seen, _] = key.dims();
        let kept = seen.min(self.capacity);
        *past = Some([&key, &value].map(|all| all.clone().narrow(2, seen - kept, kept)));

        // The heads of a group pass as rows of one head.
        let rows = heads / kv_heads * tokens;
        let grouped = query.reshape([batch, kv_heads, rows, size]) * self.scale;
        let mut scores = grouped.matmul(key.cast(dtype).swap_dims(2, 3)).cast(DType::F32);
        if tokens > 1 || seen > kept {
            let ends = (0..rows).map(|row| seen - tokens + row % tokens + 1);
            let hidden = ends.flat_map(|end| {
                (0..seen).map(move |slot| slot >= end || end - slot > self.capacity)
            });
            let hidden = Tensor::<4, Bool>::from_data(
                TensorData::new(hidden.collect(), [1, 1, rows, seen]),
                &scores.device(),
            );
            scores =
                scores.mask_fill(hidden.expand([batch, kv_heads, rows, seen]), f32::NEG_INFINITY);
        }
        softmax(scores, 3).cast(dtype).matmul(value.cast(dtype)).reshape(dims)
    }
}

/// Gives each of a batch's sequences a past of its own.
pub fn separate(pasts: &mut Vec<Past>, batch: usize) {
    if pasts.len() < batch {
        let own =
            |sequence| pasts[0].clone().map(|both| both.map(|all| all.narrow(0, sequence, 1)));
        *pasts = (0..batch).map(own).collect();
    }
}

/// A sequence's window, and the tokens that it has before any padding.
pub type Run = (Window, usize);

/// The operands are `[batch, tokens, heads, head_size]`, and so is the result.
pub fn each_on_cpu(
    runs: &[Run],
    stored: &mut Heads,
    [batch, heads, tokens, size]: [usize; 4],
    operands: [&[f32]; 3],
) -> Vec<f32> {
    let (kv_heads, mut out) = (stored.count() / batch, vec![0.0; operands[0].len()]);
    let each = runs.iter().zip(out.chunks_mut(tokens * heads * size));
    for (sequence, (&(window, count), out)) in each.enumerate() {
        let own = operands.map(|all| {
            &all[sequence * (all.len() / batch)..][..count * (all.len() / batch / tokens)]
        });
        let histories = (&mut *stored, sequence * kv_heads..(sequence + 1) * kv_heads);
        window.on_cpu(histories, [heads, size], own, out);
    }
    out
}

pub fn each_composed(runs: &[Run], pasts: &mut Vec<Past>, operands: [Tensor<4>; 3]) -> Tensor<4> {
    let ([batch, heads, tokens, size], device) = (operands[0].dims(), operands[0].device());
    if pasts.len() == 1 && runs.iter().all(|&(_, count)| count == tokens) {
        let [query, key, value] = operands;
        return runs[0].0.composed(&mut pasts[0], query, [key, value]);
    }
    separate(pasts, batch);
    let each = runs.iter().zip(pasts).enumerate().map(|(sequence, (&(window, count), past))| {
        let own = |all: &Tensor<4>| all.clone().narrow(0, sequence, 1).narrow(2, 0, count);
        let mixed = (count > 0)
            .then(|| window.composed(past, own(&operands[0]), [1, 2].map(|at| own(&operands[at]))));
        let padding = [1, heads, tokens - count, size];
        let padding =
            (count < tokens).then(|| Tensor::zeros(padding, (&device, operands[0].dtype())));
        Tensor::cat(mixed.into_iter().chain(padding).collect(), 2)
    });
    Tensor::cat(each.collect(), 0)
}
