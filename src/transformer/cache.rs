use core::fmt;

use burn::tensor::activation::softmax;
use burn::tensor::{Bool, DType, Tensor, TensorData};
use half::f16;

use crate::cpu::AnyIsa;
use crate::cpu::attention::{self, History, Number};
use crate::device::{from_host, on_host};
use crate::ops::as_f32;
use crate::{Error, Format, Result};

const LARGEST: f32 = f16::MAX.to_f32_const();

/// How a [`KvCache`] stores keys and values on the CPU.
///
/// A GPU stores f16 if it has that, and clamps them to its range. Under autodiff they keep their type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(non_camel_case_types)]
#[non_exhaustive]
pub enum KvFormat {
    /// Half precision.
    #[default]
    F16,
    /// Eight bits, with an f16 scale for each 32 values of a head.
    Q8_0,
}

impl KvFormat {
    /// Refuses a finite value that would be stored as an infinity.
    fn check(self, values: &[f32], shape: &[usize]) -> Result<()> {
        let format = if self == Self::F16 { Format::F16 } else { Format::Q8_0 };
        match format.check_values(values, 0, shape) {
            Err(error @ Error::TooLarge { .. }) => Err(error.in_tensor("keys or values")),
            _ => Ok(()),
        }
    }
}

/// The keys and values of one attention layer, and causal attention over them.
///
/// Memory grows with the tokens up to the capacity. A clone goes on from the same tokens.
#[derive(Clone)]
pub struct KvCache {
    capacity: usize,
    format: KvFormat,
    sliding: bool,
    len: usize,
    /// The batch, the heads and the head size, with what is stored in that shape.
    stored: Option<([usize; 3], Contents)>,
}

#[derive(Clone)]
enum Contents {
    /// For each sequence, a history for each head.
    F16(Vec<History<f16>>),
    Q8_0(Vec<History<i8>>),
    Tensors(Box<[Tensor<4>; 2]>),
}

impl KvCache {
    /// An empty cache that refuses more than `capacity` tokens.
    pub fn new(capacity: usize, format: KvFormat) -> Self {
        Self { capacity, format, sliding: false, len: 0, stored: None }
    }

    /// Lets a full cache drop its oldest tokens, so that each sees the last `capacity` with itself.
    #[must_use]
    pub fn sliding(self) -> Self {
        Self { sliding: true, ..self }
    }

    /// The tokens read so far, which is the position of the next one. Dropped ones count.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token has been read.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The memory that the keys and values take.
    pub fn size_in_bytes(&self) -> usize {
        match self.stored.as_ref().map(|(_, stored)| stored) {
            None => 0,
            Some(Contents::F16(heads)) => heads.iter().map(History::size_in_bytes).sum(),
            Some(Contents::Q8_0(heads)) => heads.iter().map(History::size_in_bytes).sum(),
            Some(Contents::Tensors(both)) => {
                both.iter().map(|one| one.shape().num_elements() * one.dtype().size()).sum()
            }
        }
    }

    /// Appends the tokens' keys and values, and lets each query attend to its token and all before.
    ///
    /// All are `[batch, heads, tokens, head_size]`. The query may have a multiple of the others'
    /// heads, and scores are divided by the root of the head size. The result is shaped as the query.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit each other or the earlier tokens, the device has changed, the cache
    /// is full, or on the CPU a key or value is beyond its format's range. The cache is then unchanged.
    pub fn attend(
        &mut self,
        query: Tensor<4>,
        key: Tensor<4>,
        value: Tensor<4>,
    ) -> Result<Tensor<4>> {
        let (dims @ [batch, heads, tokens, size], kv_heads) = (query.dims(), key.dims()[1]);
        let shape = [batch, kv_heads, size];
        for dims in [key.dims(), value.dims()] {
            let problem = match dims {
                _ if dims != [batch, kv_heads, tokens, size]
                    || kv_heads == 0
                    || !heads.is_multiple_of(kv_heads) =>
                {
                    "of a key or value does not fit the query's"
                }
                _ if self.stored.as_ref().is_some_and(|(stored, _)| *stored != shape) => {
                    "of a key or value does not fit those in the cache"
                }
                _ => continue,
            };
            return Err(Error::InvalidShape { shape: dims.to_vec(), problem });
        }
        if dims.contains(&0) {
            return Ok(query);
        }
        if self.capacity == 0 || !self.sliding && tokens > self.capacity - self.len {
            return Err(Error::CacheFull { tokens: self.len + tokens, capacity: self.capacity });
        }
        if key.device() != query.device() || value.device() != query.device() {
            return Err(Error::Device(
                "the query, key and value are on different devices".to_owned(),
            ));
        }

        let window = Window { before: self.len, capacity: self.capacity };
        let on_cpu = match [&query, &key, &value].map(on_host) {
            [Some(query), Some(key), Some(value)] => {
                Some([query, key, value].map(|one| one.transpose(1, 2)))
            }
            _ => None,
        };
        let values = on_cpu.as_ref().map(|all| all.each_ref().map(as_f32));
        for values in values.iter().flat_map(|all| &all[1..]) {
            self.format.check(values, &[batch, tokens, kv_heads, size])?;
        }
        let fresh = || match self.format {
            _ if on_cpu.is_none() => Contents::Tensors([&key, &value].map(Tensor::clone).into()),
            KvFormat::F16 => Contents::F16(vec![History::new(size); batch * kv_heads]),
            KvFormat::Q8_0 => Contents::Q8_0(vec![History::new(size); batch * kv_heads]),
        };
        let (_, stored) = self.stored.get_or_insert_with(|| (shape, fresh()));
        let by_token = |out| from_host(out, [batch, tokens, heads, size], &query).swap_dims(1, 2);
        let mixed = match (stored, &values) {
            (Contents::F16(histories), Some([q, k, v])) => {
                by_token(window.on_cpu(histories, dims, [q, k, v]))
            }
            (Contents::Q8_0(histories), Some([q, k, v])) => {
                by_token(window.on_cpu(histories, dims, [q, k, v]))
            }
            (Contents::Tensors(past), None) if past[0].device() == query.device() => {
                window.composed(past, query, [key, value])
            }
            _ => {
                return Err(Error::Device("the cache holds tokens from another device".to_owned()));
            }
        };
        self.len += tokens;
        Ok(mixed)
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache")
            .field("len", &self.len)
            .field("capacity", &self.capacity)
            .field("format", &self.format)
            .finish_non_exhaustive()
    }
}

/// What new tokens can see: each the last `capacity`, of which `before` were read earlier.
struct Window {
    before: usize,
    capacity: usize,
}

impl Window {
    /// The operands are `[batch, tokens, heads, head_size]`, and so is the result.
    fn on_cpu<N: Number>(
        &self,
        histories: &mut [History<N>],
        [batch, heads, tokens, size]: [usize; 4],
        [query, key, value]: [&[f32]; 3],
    ) -> Vec<f32> {
        let (kv_heads, mut out) = (histories.len() / batch, vec![0.0; query.len()]);
        for (sequence, histories) in histories.chunks_mut(kv_heads).enumerate() {
            let mut done = 0;
            while done < tokens {
                // Once the slots are a ring, a token replaces one that the token before it still sees.
                let position = self.before + done;
                let count = self.capacity.saturating_sub(position).clamp(1, tokens - done);
                let first = sequence * tokens + done;
                for (head, history) in histories.iter_mut().enumerate() {
                    for token in 0..count {
                        let at = ((first + token) * kv_heads + head) * size;
                        history.write(
                            (position + token) % self.capacity,
                            &key[at..][..size],
                            &value[at..][..size],
                        );
                    }
                }
                let part = first * heads * size..(first + count) * heads * size;
                let visible = self.capacity.min(position + 1);
                attention::attend(
                    AnyIsa::selected(),
                    histories,
                    &query[part.clone()],
                    heads,
                    visible,
                    (size as f32).powf(-0.5),
                    &mut out[part],
                );
                done += count;
            }
        }
        out
    }

    fn composed(
        &self,
        past: &mut [Tensor<4>; 2],
        query: Tensor<4>,
        new: [Tensor<4>; 2],
    ) -> Tensor<4> {
        let (dims @ [batch, heads, tokens, size], dtype) = (query.dims(), query.dtype());
        let new = new.map(|one| {
            // A cast would round the gradients too.
            match one.device().supports_dtype(DType::F16) && !one.device().is_autodiff() {
                true if one.dtype() != DType::F16 => {
                    one.cast(DType::F32).clamp(-LARGEST, LARGEST).cast(DType::F16)
                }
                _ => one,
            }
        });
        let [key, value] = match self.before {
            0 => new,
            _ => [0, 1].map(|which| {
                Tensor::cat(
                    vec![past[which].clone(), new[which].clone().cast(past[which].dtype())],
                    2,
                )
            }),
        };
        let [_, kv_heads, seen, _] = key.dims();
        let kept = seen.min(self.capacity);
        *past = [&key, &value].map(|all| all.clone().narrow(2, seen - kept, kept));

        // The heads of a group pass as rows of one head.
        let rows = heads / kv_heads * tokens;
        let grouped = query.reshape([batch, kv_heads, rows, size]) * (size as f32).powf(-0.5);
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
