use core::fmt;

use burn::tensor::{Device, Tensor};
use burn_quant_kernels::cpu::attention::Heads;
use burn_quant_kernels::hadamard::Hadamard;

#[cfg(feature = "cubecl")]
use super::gpu::Slots;
use super::window::{Past, Window, each_composed, each_on_cpu, separate};
use crate::device::{from_host, on_host};
use crate::ops::as_f32;
use crate::{Error, Format, Result};

/// How a [`KvCache`] stores keys and values on the CPU.
///
/// A GPU stores f16 if it has that. Under autodiff, and on a server, they keep their type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(non_camel_case_types)]
#[non_exhaustive]
pub enum KvFormat {
    /// Half precision.
    #[default]
    F16,
    /// Eight bits, with an f16 scale for each 32 values of a head. Each head is rotated first, so that
    /// one large channel does not drown the others.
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
/// Memory grows with the tokens up to the capacity, on a GPU by doubling. A clone goes on from the same tokens.
#[derive(Clone)]
pub struct KvCache {
    capacity: usize,
    format: KvFormat,
    sliding: bool,
    scale: Option<f32>,
    /// For each sequence, once there is a batch.
    lengths: Vec<usize>,
    /// What each length was when a token was last written. A sliding cache has dropped tokens by that.
    written: Vec<usize>,
    /// The batch, the heads and the head size, with what is stored in that shape.
    stored: Option<([usize; 3], Contents)>,
}

#[derive(Clone)]
enum Contents {
    /// On the CPU, sequence by sequence.
    Heads(Heads),
    /// One for the whole batch, until its sequences part ways. Then one for each.
    Tensors(Device, Vec<Past>),
    #[cfg(feature = "cubecl")]
    Slots(Box<Slots>),
}

impl KvCache {
    /// An empty cache that refuses more than `capacity` tokens in a sequence.
    pub fn new(capacity: usize, format: KvFormat) -> Self {
        let (lengths, written) = (Vec::new(), Vec::new());
        Self { capacity, format, sliding: false, scale: None, lengths, written, stored: None }
    }

    /// Lets a full cache drop its oldest tokens, so that each sees the last `capacity` with itself.
    #[must_use]
    pub fn sliding(self) -> Self {
        Self { sliding: true, ..self }
    }

    /// Multiplies scores by `scale`, in place of dividing them by the root of the head size.
    #[must_use]
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// The tokens read so far in the longest sequence, which is the position of its next one. Dropped ones count.
    pub fn len(&self) -> usize {
        self.lengths.iter().copied().max().unwrap_or(0)
    }

    /// As [`KvCache::len`] for each sequence. There are none until the first tokens are read.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// Whether no token has been read.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The memory that the keys and values take.
    pub fn size_in_bytes(&self) -> usize {
        match self.stored.as_ref().map(|(_, stored)| stored) {
            None => 0,
            Some(Contents::Heads(heads)) => heads.size_in_bytes(),
            #[cfg(feature = "cubecl")]
            Some(Contents::Slots(slots)) => slots.size_in_bytes(),
            Some(Contents::Tensors(_, pasts)) => {
                let all = pasts.iter().flatten().flatten();
                all.map(|one| one.shape().num_elements() * one.dtype().size()).sum()
            }
        }
    }

    /// Forgets all tokens and frees their memory. The next may have any shape and device.
    pub fn clear(&mut self) {
        (self.lengths, self.written, self.stored) = (Vec::new(), Vec::new(), None);
    }

    /// Forgets all but the first `len` tokens of every sequence, as if no more had been read.
    ///
    /// # Errors
    ///
    /// If a sliding cache has dropped a token that the next would see. It is then unchanged.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        self.shorten_to(self.lengths.iter().map(|&own| own.min(len)).collect())
    }

    /// As [`KvCache::truncate`] for one sequence. With a `len` of zero, another text can take its place.
    ///
    /// # Errors
    ///
    /// As [`KvCache::truncate`], or if there is no such sequence.
    pub fn truncate_sequence(&mut self, sequence: usize, len: usize) -> Result<()> {
        let (mut lengths, rows) = (self.lengths.clone(), self.lengths.len());
        let own = lengths.get_mut(sequence);
        let own = own.ok_or(Error::index_out_of_range(sequence as i128, rows))?;
        *own = len.min(*own);
        self.shorten_to(lengths)
    }

    fn shorten_to(&mut self, lengths: Vec<usize>) -> Result<()> {
        for (&len, &written) in lengths.iter().zip(&self.written) {
            if written > self.capacity && len > 0 && len < written - 1 {
                return Err(Error::InvalidData(format!(
                    "a sliding cache of {} tokens that has read {written} cannot go back to {len}",
                    self.capacity
                )));
            }
        }
        if let Some((_, Contents::Tensors(_, pasts))) = &mut self.stored {
            if lengths.iter().any(|&len| len != lengths[0]) {
                separate(pasts, lengths.len());
            }
            for (past, (old, new)) in pasts.iter_mut().zip(self.lengths.iter().zip(&lengths)) {
                let kept =
                    past.as_ref().map_or(0, |[key, _]| key.dims()[2].saturating_sub(old - new));
                *past = past
                    .take()
                    .filter(|_| kept > 0)
                    .map(|both| both.map(|all| all.narrow(2, 0, kept)));
            }
        }
        self.lengths = lengths;
        Ok(())
    }

    /// Appends the tokens' keys and values, and lets each query attend to its token and all before.
    ///
    /// All are `[batch, heads, tokens, head_size]`. The query may have a multiple of the others'
    /// heads, and scores are divided by the root of the head size. The result is shaped as the query.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit each other or the earlier tokens, the device has changed, the cache
    /// is full, or a key or value is beyond its format's range. A GPU holds queries to that range too. The cache is then unchanged.
    ///
    /// To know the range of values that are not in f16, it waits for a GPU. A [`Replay`](super::Replay) waits only once for all layers.
    pub fn attend(
        &mut self,
        query: Tensor<4>,
        key: Tensor<4>,
        value: Tensor<4>,
    ) -> Result<Tensor<4>> {
        let [batch, _, tokens, _] = query.dims();
        self.attend_padded(query, key, value, &vec![tokens; batch])
    }

    /// As [`KvCache::attend`], where each sequence has as many tokens as `counts` says, and then padding.
    ///
    /// Padding is neither stored nor seen, and its part of the result is zero. A count may be zero.
    ///
    /// ```
    /// use burn::prelude::*;
    /// use burn_quant::transformer::{KvCache, KvFormat};
    ///
    /// let ones = |tokens| Tensor::<4>::ones([2, 4, tokens, 32], &Device::flex());
    /// let mut cache = KvCache::new(2048, KvFormat::F16);
    /// cache.attend_padded(ones(7), ones(7), ones(7), &[7, 3])?;
    /// cache.attend(ones(1), ones(1), ones(1))?;
    /// assert_eq!(cache.lengths(), [8, 4]);
    /// # Ok::<(), burn_quant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`KvCache::attend`], or if there is not a count of at most `tokens` for each sequence.
    pub fn attend_padded(
        &mut self,
        query: Tensor<4>,
        key: Tensor<4>,
        value: Tensor<4>,
        counts: &[usize],
    ) -> Result<Tensor<4>> {
        let (dims @ [batch, heads, tokens, size], kv_heads) = (query.dims(), key.dims()[1]);
        self.check_shapes([&query, &key, &value], counts)?;
        if dims.contains(&0) {
            return Ok(query);
        }
        let (capacity, scale) = (self.capacity, self.scale.unwrap_or((size as f32).powf(-0.5)));
        let window = |sequence| Window {
            before: *self.lengths.get(sequence).unwrap_or(&0),
            capacity,
            scale,
        };
        let runs = Vec::from_iter((0..batch).map(window).zip(counts.iter().copied()));
        let lengths = Vec::from_iter(runs.iter().map(|(window, count)| window.before + count));
        if let Some(&tokens) =
            lengths.iter().find(|&&len| capacity == 0 || !self.sliding && len > capacity)
        {
            return Err(Error::cache_full(tokens, capacity));
        }
        if key.device() != query.device() || value.device() != query.device() {
            return Err(Error::Device(
                "the query, key and value are on different devices".to_owned(),
            ));
        }

        let on_cpu = match [&query, &key, &value].map(on_host) {
            [Some(query), Some(key), Some(value)] => {
                Some([query, key, value].map(|one| one.transpose(1, 2)))
            }
            _ => None,
        };
        let mut values = on_cpu.as_ref().map(|all| all.each_ref().map(as_f32));
        let hadamard = (self.format == KvFormat::Q8_0).then(|| Hadamard::for_rows(size));
        if let (Some(hadamard), Some(all)) = (&hadamard, &mut values) {
            all.iter_mut().for_each(|values| hadamard.apply(values.to_mut()));
        }
        for values in values.iter().flat_map(|all| &all[1..]) {
            for (own, count) in values.chunks(values.len() / batch).zip(counts) {
                self.format.check(&own[..count * kv_heads * size], &[tokens, kv_heads, size])?;
            }
        }
        let fresh = || {
            #[cfg(feature = "cubecl")]
            if let Some(slots) = Slots::new(&query, kv_heads, capacity) {
                return Contents::Slots(slots.into());
            }
            match self.format {
                _ if on_cpu.is_none() => Contents::Tensors(query.device(), vec![None]),
                KvFormat::F16 => Contents::Heads(Heads::in_f16(batch * kv_heads, size)),
                KvFormat::Q8_0 => Contents::Heads(Heads::in_q8_0(batch * kv_heads, size)),
            }
        };
        let (_, stored) = self.stored.get_or_insert_with(|| ([batch, kv_heads, size], fresh()));
        let by_token = |out| from_host(out, [batch, tokens, heads, size], &query).swap_dims(1, 2);
        let mixed = match (stored, &values) {
            (Contents::Heads(heads), Some([q, k, v])) => {
                let mut out = each_on_cpu(&runs, heads, dims, [q, k, v]);
                hadamard.inspect(|hadamard| hadamard.undo(&mut out));
                by_token(out)
            }
            #[cfg(feature = "cubecl")]
            (Contents::Slots(slots), None) if slots.takes(&query) => {
                if let Err(error) = slots.check_range(&runs, [&query, &key, &value]) {
                    self.stored.take_if(|_| self.lengths.is_empty());
                    return Err(error);
                }
                slots.attend(&runs, [query, key, value])
            }
            (Contents::Tensors(device, pasts), None) if *device == query.device() => {
                each_composed(&runs, pasts, [query, key, value])
            }
            _ => {
                return Err(Error::Device("the cache holds tokens from another device".to_owned()));
            }
        };
        self.written.resize(batch, 0);
        for sequence in (0..batch).filter(|&sequence| counts[sequence] > 0) {
            self.written[sequence] = lengths[sequence];
        }
        self.lengths = lengths;
        Ok(mixed)
    }

    fn check_shapes(&self, [query, key, value]: [&Tensor<4>; 3], counts: &[usize]) -> Result<()> {
        let ([batch, heads, tokens, size], kv_heads) = (query.dims(), key.dims()[1]);
        for dims in [key.dims(), value.dims()] {
            let problem = match dims {
                _ if dims != [batch, kv_heads, tokens, size]
                    || kv_heads == 0
                    || !heads.is_multiple_of(kv_heads) =>
                {
                    "of a key or value does not fit the query's"
                }
                _ if self
                    .stored
                    .as_ref()
                    .is_some_and(|(stored, _)| *stored != [batch, kv_heads, size]) =>
                {
                    "of a key or value does not fit those in the cache"
                }
                _ if counts.len() != batch || counts.iter().any(|&count| count > tokens) => {
                    "of a key or value does not fit the counts of tokens"
                }
                _ => continue,
            };
            return Err(Error::invalid_shape(dims.to_vec(), problem));
        }
        Ok(())
    }
}

/// What a graph of a step needs, which writes its tokens past [`KvCache::attend`].
#[cfg(feature = "cubecl")]
impl KvCache {
    pub(super) fn slots_mut(&mut self) -> Option<&mut Slots> {
        match &mut self.stored {
            Some((_, Contents::Slots(slots))) => Some(slots),
            _ => None,
        }
    }

    /// Whether every sequence's next token fits the buffers as they are, which only so many caches hold.
    pub(super) fn has_a_slot(&self, holders: usize) -> bool {
        let Some((_, Contents::Slots(slots))) = &self.stored else { return false };
        let has_room = self.len() < slots.len() || self.sliding && slots.len() == self.capacity;
        has_room && slots.holders() == holders
    }

    /// A graph has written a token. One that is not `kept` may still have replaced the oldest.
    pub(super) fn count_a_token(&mut self, kept: bool) {
        self.written = self.lengths.iter().map(|len| len + 1).collect();
        if kept {
            self.lengths.clone_from(&self.written);
        }
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache")
            .field("len", &self.len())
            .field("capacity", &self.capacity)
            .field("format", &self.format)
            .finish_non_exhaustive()
    }
}
