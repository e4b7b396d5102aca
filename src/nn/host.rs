//! A layer's packed weight as the CPU's integer kernel takes it.

use burn::tensor::Device;
use burn_flex::FlexTensor;

use super::QLinear;
use crate::cpu::{self, AnyIsa, Multiplier, Scaled};
use crate::format::{Layout, Product};
use crate::ops::as_bytes;

pub struct HostWeight<'a> {
    words: FlexTensor,
    layout: &'a Layout,
    scale: f32,
    product: Product,
}

impl<'a> HostWeight<'a> {
    /// The weight, if it is packed on `device`, which is the CPU, and is neither empty nor watched.
    pub fn of(layer: &'a QLinear, device: &Device) -> Option<Self> {
        let packed = layer.packed().filter(|packed| !packed.dims().contains(&0))?;
        let (words, layout) = packed.on_host(device).filter(|_| layer.weight.watcher.is_none())?;
        Some(Self {
            words,
            layout,
            scale: packed.scale(),
            product: Product::forward(layer.weight.compute),
        })
    }

    /// As [`cpu::multiplier`].
    pub fn multiplier(&self, isa: AnyIsa, rows: usize) -> Option<Box<dyn Multiplier + '_>> {
        let weight = cpu::multiplier(isa, self.layout, as_bytes(&self.words), self.product, rows)?;
        Some(if self.scale == 1.0 { weight } else { Box::new(Scaled(weight, self.scale)) })
    }
}
