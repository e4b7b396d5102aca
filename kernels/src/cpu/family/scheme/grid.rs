//! Rounds single values under the scales that Burn's rule gives, whichever way the blocks run.

use bytemuck::cast_vec;

use super::encode::{Scales, choose_scales, write_parts};
use crate::Result;
use crate::cpu::family::Subject;
use crate::cpu::family::rounder::Grid;
use crate::format::SchemeLayout;
use crate::format::scheme::{Axis, Parts, Place, SchemeSpec};

pub struct SchemeGrid<'a> {
    layout: &'a SchemeLayout,
    spec: SchemeSpec,
    turned: bool,
    outputs: Axis,
    inputs: Axis,
    scales: Vec<f32>,
    global: f32,
}

fn transposed<T: Copy>(values: &[T], cols: usize) -> Vec<T> {
    (0..cols).flat_map(|col| values[col..].iter().step_by(cols).copied()).collect()
}

impl<'a> SchemeGrid<'a> {
    pub fn new(layout: &'a SchemeLayout, subject: Subject<'_>) -> Result<Self> {
        let turned = subject.turned;
        let [outputs, inputs] = [turned, !turned].map(|axis| layout.axes[usize::from(axis)]);
        let mut values = (subject.values)(0..outputs.len)?;
        if turned {
            values = transposed(&values, inputs.len);
        }
        let (scales, global) = choose_scales(layout, &values, Scales::Dynamic);
        Ok(Self { layout, spec: layout.spec(), turned, outputs, inputs, scales, global })
    }
}

impl Grid for SchemeGrid<'_> {
    fn cols(&self) -> usize {
        self.inputs.len
    }

    fn nearest(&self, row: usize, column: usize, target: f32) -> (u8, f32) {
        let place = Place::default().along(&self.outputs, row).along(&self.inputs, column);
        let (scale, mut code) = (self.global * self.scales[place.scale], [0]);
        self.spec.encode(&[target], scale, &mut code);
        (code[0], self.spec.levels()[usize::from(code[0])] * scale)
    }

    fn write(&self, codes: Vec<u8>, buffer: &mut [u8]) {
        let codes = if self.turned { transposed(&codes, self.inputs.len) } else { codes };
        let parts =
            Parts { codes: cast_vec(codes), scales: self.scales.clone(), global: self.global };
        write_parts(self.layout, &parts, buffer);
    }
}
