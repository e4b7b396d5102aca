//! Rounds single values under the scales that the plain encoder would choose.

use core::convert::Infallible;

use super::encode::{Nearest, choose_numbers};
use super::file::fill_tiles;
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

    fn write(&self, codes: Vec<u8>, buffer: &mut [u8]) {
        let (layout, bits) = (self.layout, self.layout.format.levels.bits());
        buffer[layout.scales_at()..][..self.stored.len()].copy_from_slice(&self.stored);
        let Ok(()) = fill_tiles::<Infallible>(layout, buffer, |mut tile, rows| {
            for (lane, row) in rows.enumerate() {
                tile.write_codes(bits, lane, &codes[row * layout.cols..][..layout.cols]);
            }
            Ok(())
        });
    }
}
