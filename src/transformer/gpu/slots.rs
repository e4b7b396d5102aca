//! The keys and values of one layer on a GPU, in buffers that new tokens are written into.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::{Overflow, gpu_of, matches_burn, sample};
use crate::cube::attention::Reach;
use crate::device::{from_member, to_member};
use crate::ops::StepOps;
use crate::transformer::window::{Run, Window};
use crate::{Error, Result};

/// The fewest tokens that buffers are made for. Their number doubles from there.
const FEWEST: usize = 256;

pub struct Slots {
    device: Device,
    /// `[batch, heads, slots, head_size]`. Clones share them until one writes.
    buffers: Arc<[Tensor<4>; 2]>,
    /// While a graph is recorded. The buffers then stay as they are.
    pub pinned: Option<Arc<Pin>>,
}

/// What the caches of a step share while it is recorded.
pub struct Pin {
    /// Where the positions are read from.
    pub starts: Tensor<4, Int>,
    /// Whether the step has cloned a cache, which a graph could not do again.
    pub is_cloned: AtomicBool,
    /// It is read once for each replay.
    pub overflow: Overflow,
    /// Whether any cache can set that.
    pub may_overflow: AtomicBool,
}

impl Clone for Slots {
    fn clone(&self) -> Self {
        if let Some(pin) = &self.pinned {
            pin.is_cloned.store(true, Relaxed);
        }
        Self { device: self.device.clone(), buffers: self.buffers.clone(), pinned: None }
    }
}

impl Slots {
    /// The caches that hold these buffers.
    pub fn holders(&self) -> usize {
        Arc::strong_count(&self.buffers)
    }

    /// Empty buffers, if the kernels take such a query.
    pub fn new(query: &Tensor<4>, kv_heads: usize, capacity: usize) -> Option<Self> {
        let ([batch, heads, _, size], gpu) = (query.dims(), gpu_of(query)?);
        let empty = |device: &Device, dtype, batch, capacity: usize| {
            let dtype = if gpu.supports_dtype(DType::F16) { DType::F16 } else { dtype };
            let dims = [batch, kv_heads, capacity.min(FEWEST), size];
            let buffers = Arc::new([(); 2].map(|()| Tensor::zeros(dims, (&gpu, dtype))));
            Self { device: device.clone(), buffers, pinned: None }
        };
        let check = |dtype, by_kernel: bool| {
            let (mut slots, mut past) = (empty(&gpu, dtype, 1, FEWEST), None);
            let mixed = [(0, 37), (37, 1)].map(|(before, tokens)| {
                let window = Window { before, capacity: FEWEST, scale: (size as f32).powf(-0.5) };
                let [query, key, value] =
                    [(heads, 1), (kv_heads, 2), (kv_heads, 3)].map(|(heads, seed)| {
                        sample([1, heads, tokens, size], seed + before as u64, &gpu, dtype)
                    });
                match by_kernel {
                    true => slots.attend(&[(window, tokens)], [query, key, value]),
                    false => window.composed(&mut past, query, [key, value]),
                }
            });
            Tensor::cat(mixed.into(), 2)
        };
        let (name, key) = (format_args!("attention with heads of {size}"), (heads, kv_heads, size));
        matches_burn((&gpu, query.dtype()), name, key, 1e-2, check)
            .then(|| empty(&query.device(), query.dtype(), batch, capacity))
    }

    /// Whether a query is where the cache is. One under autodiff is not, since no gradient would pass.
    pub fn takes(&self, query: &Tensor<4>) -> bool {
        query.device() == self.device && gpu_of(query).is_some()
    }

    /// Refuses what f16 cannot hold. While a graph is recorded, that is left to each replay.
    pub fn check_range(&self, runs: &[Run], operands: [&Tensor<4>; 3]) -> Result<()> {
        let Some(gpu) = Overflow::may_be_on(operands) else { return Ok(()) };
        if let Some(pin) = &self.pinned {
            pin.may_overflow.store(true, Relaxed);
            pin.overflow.note(runs, operands);
            return Ok(());
        }
        let overflow = Overflow::new(&gpu);
        overflow.note(runs, operands);
        match overflow.is_set() {
            true => Err(Error::InvalidData(
                "a query, key or value is too large for a GPU's cache, whose f16 ends at 65504"
                    .to_owned(),
            )),
            false => Ok(()),
        }
    }

    /// The tokens that each sequence has room for.
    pub fn len(&self) -> usize {
        self.buffers[0].dims()[2]
    }

    pub fn size_in_bytes(&self) -> usize {
        2 * self.buffers[0].shape().num_elements() * self.buffers[0].dtype().size()
    }

    /// Makes the buffers this cache's own, with room for `tokens`.
    fn reserve(&mut self, tokens: usize, capacity: usize) {
        let len = tokens.next_power_of_two().min(capacity).max(self.len());
        if len > self.len() || Arc::get_mut(&mut self.buffers).is_none() {
            let larger = |old: &Tensor<4>| {
                let [batch, heads, _, size] = old.dims();
                let new = Tensor::zeros([batch, heads, len, size], (&old.device(), old.dtype()));
                overwrite(new, old.clone())
            };
            self.buffers = Arc::new(self.buffers.each_ref().map(larger));
        }
    }

    /// Appends each sequence's tokens and attends. All are `[batch, heads, tokens, head_size]`.
    pub fn attend(&mut self, runs: &[Run], operands: [Tensor<4>; 3]) -> Tensor<4> {
        let (dims @ [_, heads, tokens, size], dtype) = (operands[0].dims(), operands[0].dtype());
        let (operands, capacity) =
            (operands.map(|one| to_member(one).cast(dtype)), runs[0].0.capacity);
        if self.pinned.is_none() {
            let ends = runs.iter().map(|(window, count)| window.before + count);
            self.reserve(ends.max().unwrap_or(0), capacity);
        }
        let is_whole = |&(window, count): &Run| count == tokens && window.at_once(tokens) == tokens;
        if runs.iter().all(is_whole) {
            let windows = Vec::from_iter(runs.iter().map(|run| run.0));
            return from_member(self.launch(0, &windows, operands), &self.device);
        }
        let mut mixed = Tensor::zeros(dims, (&operands[0].device(), dtype));
        for (sequence, &(window, count)) in runs.iter().enumerate() {
            let mut first = 0;
            while first < count {
                let window = Window { before: window.before + first, ..window };
                let len = window.at_once(count - first);
                let own =
                    operands.clone().map(|all| all.narrow(0, sequence, 1).narrow(2, first, len));
                let place = [sequence..sequence + 1, 0..heads, first..first + len, 0..size];
                mixed = mixed.slice_assign(place, self.launch(sequence, &[window], own));
                first += len;
            }
        }
        from_member(mixed, &self.device)
    }

    fn launch(&self, first_sequence: usize, windows: &[Window], new: [Tensor<4>; 3]) -> Tensor<4> {
        let starts = self.pinned.as_ref().map(|pin| pin.starts.clone()).unwrap_or_else(|| {
            positions(windows.iter().map(|window| window.before), &new[0].device())
        });
        let Window { capacity, scale, .. } = windows[0];
        let reach = Reach { first_sequence, capacity: capacity.min(u32::MAX as usize), scale };
        let [query, key, value] = new.map(Tensor::into_dispatch);
        let [keys, values] = (*self.buffers).clone().map(Tensor::into_dispatch);
        let mixed =
            Dispatch::step_attend(query, key, value, keys, values, starts.into_dispatch(), reach);
        Tensor::<4>::from_dispatch(mixed).swap_dims(1, 2)
    }
}

/// The position of each sequence's next token, as the kernel reads them.
pub fn positions(each: impl Iterator<Item = usize>, gpu: &Device) -> Tensor<4, Int> {
    let narrow = |position| u32::try_from(position).expect("a sequence has under 2^32 tokens");
    let all = Vec::from_iter(each.map(narrow));
    let shape = [1, 1, 1, all.len()];
    Tensor::from_data(TensorData::new(all, shape), (gpu, DType::U32))
}

/// As [`StepOps::step_overwrite`].
pub fn overwrite(target: Tensor<4>, source: Tensor<4>) -> Tensor<4> {
    Tensor::from_dispatch(Dispatch::step_overwrite(target.into_dispatch(), source.into_dispatch()))
}
