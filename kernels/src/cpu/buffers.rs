//! Memory for the values between a model's layers, which is used again and again.
//!
//! An allocator hands large blocks back to the system, and a fresh page costs more than filling it.

use core::ops::{Deref, DerefMut};
use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use crate::format::LANES;

/// The allocator keeps smaller ones itself.
const FEWEST_VALUES: usize = 16 * 1024;
/// The most that waits to be used again: 256 MiB.
const MOST_VALUES: usize = 64 << 20;
/// A buffer is freed once so many others have been asked for.
const PATIENCE: u64 = 256;

struct Shelf {
    /// The oldest first, each with the count of requests when it came.
    idle: VecDeque<(Vec<f32>, u64)>,
    values: usize,
    requests: u64,
}

static SHELF: Mutex<Shelf> = Mutex::new(Shelf { idle: VecDeque::new(), values: 0, requests: 0 });

/// Floats with any contents. A large run starts on a cache line.
pub struct Buffer {
    values: Vec<f32>,
    start: usize,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Self {
        if len < FEWEST_VALUES {
            return Self { values: vec![0.0; len], start: 0, len };
        }
        let values = take(len + LANES).unwrap_or_else(|| vec![0.0; len + LANES]);
        Self { start: values.as_ptr().addr().wrapping_neg() / 4 % LANES, values, len }
    }

    /// The memory, and where the values start in it.
    pub fn into_parts(mut self) -> (Vec<f32>, usize) {
        (core::mem::take(&mut self.values), self.start)
    }

    /// Whether [`Buffer::recycle`] would keep so many values.
    pub fn is_worth_keeping(len: usize) -> bool {
        (FEWEST_VALUES..=MOST_VALUES).contains(&len)
    }

    pub fn recycle(values: Vec<f32>) {
        if !Self::is_worth_keeping(values.len()) {
            return;
        }
        let mut shelf = SHELF.lock().unwrap_or_else(PoisonError::into_inner);
        let now = shelf.requests;
        shelf.values += values.len();
        shelf.idle.push_back((values, now));
        // Memory that came from elsewhere would pile up, so there is a limit on the count too.
        while shelf.values > MOST_VALUES
            || shelf.idle.len() > 32
            || now - shelf.idle[0].1 > PATIENCE
        {
            let (oldest, _) = shelf.idle.pop_front().expect("the newest is within all limits");
            shelf.values -= oldest.len();
        }
    }
}

/// A result may be kept for long, so it gets at most half as much again as it needs.
fn take(len: usize) -> Option<Vec<f32>> {
    let mut shelf = SHELF.lock().unwrap_or_else(PoisonError::into_inner);
    shelf.requests += 1;
    // The newest is the most likely to be in the cache.
    let index =
        shelf.idle.iter().rposition(|(idle, _)| (len..=len + len / 2).contains(&idle.len()))?;
    let (values, _) = shelf.idle.remove(index)?;
    shelf.values -= values.len();
    Some(values)
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.values[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..][..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        Self::recycle(core::mem::take(&mut self.values));
    }
}
