//! Rounds single values under the scales that the plain encoder would choose.

use super::encode::{Nearest, choose_numbers};
use crate::Result;
use crate::cpu::family::Subject;
use crate::cpu::family::rounder::Grid;
use crate::format::AbsmaxLayout;

pub struct AbsmaxGrid<'a> {
    layout: &'a AbsmaxLayout,
    stored: Vec<u8>,
    /// The scale and the zero point of each block.
    numbers: Vec<[f32; 2]>,
    nearest: Nearest,
}

impl<'a> AbsmaxGrid<'a> {
    pub fn new(layout: &'a AbsmaxLayout, subject: Subject<'_>) -> Result<Self> {
        let stored = choose_numbers(layout, &subject.values, Some(subject.importance))?;
        let (scales, zeros) = layout.numbers(&stored);
        let both = |block| [scales.get(block), zeros.map_or(0.0, |zeros| zeros.get(block))];
        let numbers = (0..layout.blocks()).map(both).collect();
        Ok(Self { layout, stored, numbers, nearest: Nearest::new(layout.format.levels) })
    }
}

impl Grid for AbsmaxGrid<'_> {
    fn cols(&self) -> usize {
        self.layout.cols
    }

    fn nearest(&self, row: usize, column: usize, target: f32) -> (u8, f32) {
        let [scale, zero] = self.numbers[(row * self.layout.cols + column) / self.layout.block()];
        let mut code = [0];
        self.nearest.encode(&[target - zero], scale, &mut code);
        (code[0], self.layout.format.levels.table()[usize::from(code[0])] * scale + zero)
    }

    fn codes_to_file(&self, mut codes: Vec<u8>) -> Vec<u8> {
        if self.layout.format.levels.bits() == 4 {
            codes = codes.chunks(2).map(|two| two[0] << 4 | two.get(1).unwrap_or(&0)).collect();
        }
        codes.extend(&self.stored);
        codes
    }
}
