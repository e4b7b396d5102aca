//! Input vectors that are kept out of a layer's moments, so that an encoding can be judged on them.

use super::store::{Room, Store};
use crate::Result;

/// Their gaps grow, so this many span 50,000 vectors.
const MOST: usize = 40;

pub struct HeldOut {
    /// Room for `count` vectors or more.
    pub vectors: Store,
    pub count: usize,
    /// The vectors that have been offered, and the index of the next to take.
    offered: usize,
    next: usize,
}

impl Default for HeldOut {
    fn default() -> Self {
        Self::new(Store::Memory(Vec::new()), 0)
    }
}

impl HeldOut {
    pub fn new(vectors: Store, count: usize) -> Self {
        Self { vectors, count, offered: 0, next: 3 }
    }

    /// Copies some of these vectors of `len` values, and gives their indices.
    pub fn take(&mut self, vectors: &[f32], len: usize, room: &mut Room) -> Result<Vec<usize>> {
        let (first, mut taken) = (self.offered, Vec::new());
        self.offered += vectors.len() / len;
        while self.next < self.offered && self.count + taken.len() < MOST {
            taken.push(self.next - first);
            self.next += (self.next / 4).max(4);
        }
        if taken.is_empty() {
            return Ok(taken);
        }
        if self.count == 0 {
            self.vectors = room.zeros(MOST * len)?;
        }
        room.update(&mut self.vectors, |all| {
            for (place, index) in all[self.count * len..].chunks_mut(len).zip(&taken) {
                place.copy_from_slice(&vectors[index * len..][..len]);
            }
        })?;
        self.count += taken.len();
        Ok(taken)
    }

    pub fn read(&self, len: usize) -> Result<Vec<f32>> {
        Ok(self.vectors.read()?[..self.count * len].to_vec())
    }
}
