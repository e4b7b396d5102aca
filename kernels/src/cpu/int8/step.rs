//! The rounded activations that the integer kernel takes at a time.

use bytemuck::Zeroable;

use crate::cpu::unpack::QUADS;

/// 32 activations, within ±127 of a scale that they share.
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Step {
    pub quads: [u32; QUADS],
    pub scale: f32,
    /// For each group of the weight's step, the bits of its `Term`.
    pub terms: [u32; 2],
}

impl Step {
    #[inline(always)]
    pub fn two_quads(&self, index: usize) -> [u32; 2] {
        self.quads.as_chunks().0[index]
    }
}
