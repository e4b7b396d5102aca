//! Rotates a tile's rows, gives each a scale, and has their chains searched.

use half::bf16;

use super::search::{Chain, search};
use super::unpack;
use crate::Result;
use crate::cpu::family::{CpuFamily, Floats};
use crate::cpu::float::Vector;
use crate::cpu::isa::{AnyIsa, with_isa};
use crate::cpu::rotated::{Importance, Rotation};
use crate::cpu::threads::map_jobs;
use crate::format::rotated::{LevelsLayout, blocks};
use crate::format::trellis::{column, places};
use crate::format::{
    LANES, Lanes, Line, RotatedLayout, STEP, TileMut, Trellis, TrellisLayout, lanes,
};

/// Encodes the rows of one matrix, under the rotation that it has found for them.
pub struct Encoder {
    isa: AnyIsa,
    layout: RotatedLayout,
    levels: TrellisLayout,
    pub rotation: Rotation,
    /// The column of each place along a chain, which may be padding.
    pub columns: Vec<usize>,
}

impl Encoder {
    /// The layout has trellis codes, and is not empty.
    pub fn new(
        isa: AnyIsa,
        (layout, taps): (&RotatedLayout, usize),
        values: Floats<'_>,
        importance: Option<Importance<'_>>,
    ) -> Result<Self> {
        let LevelsLayout::Trellis(levels) = layout.levels() else {
            unreachable!("its levels are bytes")
        };
        Ok(Self {
            isa,
            layout: *layout,
            levels,
            rotation: Rotation::find(layout, taps, values, importance)?,
            columns: places(layout.cols.div_ceil(STEP)).map(column).collect(),
        })
    }

    /// The chain in which no place gives way, given what each column's squared error costs.
    pub fn plain_chain(&self, cost: impl Fn(usize) -> f32) -> Chain {
        let (Rotation { taps, factors, .. }, mut costs) = (&self.rotation, Vec::new());
        for (tap, block) in
            (0..*taps).flat_map(|tap| blocks(factors.len()).map(move |block| (tap, block)))
        {
            let sum: f32 =
                block.clone().map(|at| cost(at * taps + tap) * factors[at].powi(2)).sum();
            costs.extend(block.map(|_| sum));
        }
        costs.resize(costs.len().next_multiple_of(STEP), 0.0);
        Chain { costs: self.columns.iter().map(|&col| costs[col]).collect(), parts: Vec::new() }
    }

    /// Gives the first `rows` of a tile as a file has them. The tile has a vector for each column.
    fn rows(&self, format: Trellis, tile: &[Lanes], rows: usize, chain: &Chain) -> Vec<Vec<u8>> {
        let rotated = self.rotation.to_levels(self.isa, tile);
        let value = |&col: &usize| Vector(rotated.get(col).copied().unwrap_or_default());
        let mut values = Vec::from_iter(self.columns.iter().map(value));
        let scales = scales(format, &mut values, chain);
        let codes = with_isa!(self.isa, isa => search(isa, format, &values, chain));
        let mut words = vec![[0u32; LANES]; self.levels.words(format)];
        for ([step, bit], codes) in places(values.len() / STEP).zip(codes) {
            for (plane, words) in
                words[step * format.bits()..][..format.bits()].iter_mut().enumerate()
            {
                words
                    .iter_mut()
                    .zip(codes)
                    .for_each(|(word, code)| *word |= (u32::from(code) >> plane & 1) << bit);
            }
        }
        let row = |lane: usize| {
            scales[lane]
                .to_le_bytes()
                .into_iter()
                .chain(words.iter().flat_map(|words| words[lane].to_le_bytes()))
                .collect()
        };
        (0..rows).map(row).collect()
    }

    /// The same for any of the matrix's `rows`, and it replaces each column by what it is rounded to.
    pub fn round_tile(&self, rows: &[usize], tile: &mut [Lanes], chain: &Chain) -> Vec<Vec<u8>> {
        let (given, mut bytes) = (tile.to_vec(), vec![Vec::new(); rows.len()]);
        // Rows that go by their importance may be of several grades.
        while let Some(first) = bytes.iter().position(Vec::is_empty) {
            let (format, mut rounded) = (self.levels.format_of(rows[first]), given.clone());
            let own =
                self.round_in(format, &mut rounded, rows.len(), chain).into_iter().enumerate();
            for (lane, own) in own.filter(|&(lane, _)| self.levels.format_of(rows[lane]) == format)
            {
                bytes[lane] = own;
                tile.iter_mut().zip(&rounded).for_each(|(column, own)| column[lane] = own[lane]);
            }
        }
        bytes
    }

    fn round_in(
        &self,
        format: Trellis,
        tile: &mut [Lanes],
        rows: usize,
        chain: &Chain,
    ) -> Vec<Vec<u8>> {
        let (rows, steps) = (self.rows(format, tile, rows, chain), tile.len().div_ceil(STEP));
        let (mut lines, mut headers) = (vec![[0; 64]; self.levels.words(format)], [0; 2 * LANES]);
        for (lane, row) in rows.iter().enumerate() {
            TrellisLayout::write_row(
                &mut TileMut { lines: &mut lines, headers: &mut headers },
                lane,
                row,
            );
        }
        let mut bytes: Vec<Line> = vec![[0; 64]; steps * STEP / 4];
        with_isa!(self.isa, isa => unpack::steps(isa, format, &lines, 0..steps, &mut bytes));
        let scales = bytemuck::cast::<_, [bf16; LANES]>(headers).map(bf16::to_f32);
        let levels = |col: usize| lanes!(i => (f32::from(bytes[col / 4][4 * i + col % 4]) - 128.0) * scales[i]);
        self.rotation.to_weights(self.isa, (0..tile.len()).map(levels).collect(), tile);
        rows
    }

    /// Encodes so many rows with no statistics, as a file has them.
    pub fn plain_rows(&self, rows: usize, values: Floats<'_>) -> Result<Vec<u8>> {
        let (chain, cols) = (self.plain_chain(|_| 1.0), self.layout.cols);
        let tiles = map_jobs(crate::cpu::cut(0..rows, LANES), |_, rows| {
            let mut tile = vec![[0.0; LANES]; cols];
            for (lane, row) in values(rows.clone())?.chunks_exact(cols).enumerate() {
                tile.iter_mut().zip(row).for_each(|(column, &value)| column[lane] = value);
            }
            Ok(self.rows(self.levels.format_of(rows.start), &tile, rows.len(), &chain).concat())
        });
        Ok(tiles.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// Fills a buffer of zeros, from the bytes of all rows in order.
    pub fn fill(&self, rows: &[u8], buffer: &mut [u8]) {
        self.layout.write_rotation(self.rotation.taps, &self.rotation.factors, buffer);
        self.levels.read_file(self.levels.rows, rows, buffer).expect("any codes are valid");
    }
}

/// Divides each row by the scale that it gives for it.
fn scales(format: Trellis, values: &mut [Vector], Chain { costs, parts }: &Chain) -> [bf16; LANES] {
    let ([spread, loss], top) = (format.fit(), -f32::from(format.levels()[0]));
    let peaks =
        values.iter().fold([0f32; LANES], |peaks, x| lanes!(i => peaks[i].max(x.0[i].abs())));
    let units = lanes!(i => if peaks[i] > 1e-35 { peaks[i].recip() } else { 0.0 });
    let total = costs.iter().sum::<f32>().max(f32::MIN_POSITIVE);
    let mean = |term: &dyn Fn(Lanes) -> Lanes| {
        values.iter().zip(costs).fold([0.0; LANES], |sums, (x, cost)| {
            let terms = term(lanes!(i => x.0[i].abs() * units[i]));
            lanes!(i => sums[i] + terms[i] * (cost / total))
        })
    };
    let squares = mean(&|x| lanes!(i => x[i] * x[i]));
    // Feedback makes up for some clipping.
    let clipping = if parts.is_empty() { 1.0 } else { 0.96 };
    // Over a row's peak. An outlier may need more than the spread does: there the slopes of the two errors cancel.
    let mut scales = lanes!(i => clipping * squares[i].sqrt() / spread);
    for _ in 0..8 {
        let beyond = mean(&|x| lanes!(i => if x[i] > top * scales[i] { x[i] } else { 0.0 }));
        let share = mean(&|x| lanes!(i => f32::from(x[i] > top * scales[i])));
        let larger = lanes!(i => scales[i].max(top * beyond[i] / (loss * spread * spread + top * top * share[i])));
        if core::mem::replace(&mut scales, larger) == larger {
            break;
        }
    }
    let scales = lanes!(i => scales[i] * peaks[i]).map(bf16::from_f32);
    let inverses =
        lanes!(i => if scales[i].is_normal() { scales[i].to_f32().recip() } else { 0.0 });
    values.iter_mut().for_each(|x| x.0 = lanes!(i => x.0[i] * inverses[i]));
    scales
}
