//! The histories of a cache's heads, in either type of number.

use core::ops::Range;

use half::f16;

use super::attend;
use super::history::History;
use crate::cpu::AnyIsa;

#[derive(Clone)]
pub struct Heads(Histories);

#[derive(Clone)]
enum Histories {
    F16(Vec<History<f16>>),
    Q8_0(Vec<History<i8>>),
}

macro_rules! with_histories {
    ($any:expr, $all:ident => $body:expr) => {
        match $any {
            Histories::F16($all) => $body,
            Histories::Q8_0($all) => $body,
        }
    };
}

impl Heads {
    pub fn in_f16(count: usize, size: usize) -> Self {
        Self(Histories::F16(vec![History::new(size); count]))
    }

    pub fn in_q8_0(count: usize, size: usize) -> Self {
        Self(Histories::Q8_0(vec![History::new(size); count]))
    }

    pub fn count(&self) -> usize {
        with_histories!(&self.0, all => all.len())
    }

    pub fn size_in_bytes(&self) -> usize {
        with_histories!(&self.0, all => all.iter().map(History::size_in_bytes).sum())
    }

    /// Puts a token in a head's slot, which is in use or the next.
    pub fn write(&mut self, head: usize, slot: usize, key: &[f32], value: &[f32]) {
        with_histories!(&mut self.0, all => all[head].write(slot, key, value))
    }

    /// Attends `[tokens, heads, size]` queries to the heads in `own`, which groups of theirs share.
    ///
    /// The first token sees `visible` slots, and each later one a slot more.
    pub fn attend(
        &self,
        isa: AnyIsa,
        own: Range<usize>,
        (queries, heads): (&[f32], usize),
        visible: usize,
        scale: f32,
        out: &mut [f32],
    ) {
        with_histories!(&self.0, all => attend(isa, &all[own], queries, heads, visible, scale, out))
    }
}
