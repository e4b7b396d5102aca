//! Describes a copy of codes and scales from one buffer into a part of another.
//!
//! Along each axis, a slice, a flip, a repetition and a selection all take a list of the source's
//! positions. So one description serves them all, and the CPU and the GPU both follow it.

use core::ops::Range;

use super::layout::{Axis, SchemeLayout};

/// The positions that are taken along one axis.
///
/// The `k`th is `first + step * k`, which starts again at the source's length. If they are
/// `listed`, that number is a place in a list of positions instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Picks {
    pub len: usize,
    pub first: usize,
    pub step: isize,
    pub listed: bool,
}

impl Picks {
    pub fn in_order(len: usize) -> Self {
        Self { len, first: 0, step: 1, listed: false }
    }

    #[inline]
    fn number(&self, k: usize) -> usize {
        self.first.wrapping_add_signed(self.step * k as isize)
    }

    pub fn part(&self, range: Range<usize>) -> Self {
        Self { len: range.len(), first: self.number(range.start), ..*self }
    }

    /// Whether each run of `block` picks comes from one block of the source. Listed picks that
    /// come without their list may come from anywhere.
    pub fn keep_blocks(&self, source: &Axis, block: usize, list: Option<&[usize]>) -> bool {
        if source.blocks() <= 1 || block == 1 || self.len <= 1 {
            return true;
        }
        let mut runs = (0..self.len).step_by(block).map(|k| k..self.len.min(k + block));
        if self.listed {
            let Some(list) = list else { return false };
            let block_of = |k| list[self.number(k)] / source.block;
            return runs.all(|run| run.clone().all(|k| block_of(k) == block_of(run.start)));
        }
        let block_of =
            |k| (self.number(k) / source.len, self.number(k) % source.len / source.block);
        // The runs' places within the source's blocks repeat, unless a short block comes between.
        let repeats = source.len.is_multiple_of(source.block) || block_of(self.len - 1).0 == 0;
        let telling = if repeats { source.block } else { usize::MAX };
        runs.take(telling).all(|run| block_of(run.start) == block_of(run.end - 1))
    }
}

/// Fills a box of a new buffer. Each block that starts in the box takes the scale of its first value.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Transfer {
    pub from: SchemeLayout,
    /// For each axis. None of them is empty.
    pub picks: Vec<Picks>,
    pub to: SchemeLayout,
    /// Where the box starts along each axis.
    pub at: Vec<usize>,
}

impl Transfer {
    /// All of a view, in row-major order.
    pub fn of_all(from: SchemeLayout) -> Self {
        let (dims, blocks): (Vec<_>, Vec<_>) =
            from.axes.iter().map(|axis| (axis.len, axis.block)).unzip();
        let to = SchemeLayout::with_blocks(&from.scheme, &dims, Some(&blocks));
        let picks = dims.iter().map(|&len| Picks::in_order(len)).collect();
        Self { from, picks, to, at: vec![0; dims.len()] }
    }

    /// The length of the axis whose picks are listed, if there is one.
    pub fn listed_len(&self) -> Option<usize> {
        self.picks.iter().position(|picks| picks.listed).map(|axis| self.from.axes[axis].len)
    }

    /// The copy of the codes, into lines that are `pitch` codes apart.
    pub fn codes(&self, pitch: usize) -> Gather {
        let walk = |index: usize| {
            let (from, is_last) = (self.from.axes[index], index + 1 == self.picks.len());
            Walk {
                extent: if is_last { pitch } else { self.to.axes[index].len },
                start: self.at[index],
                picks: self.picks[index],
                source_len: from.len,
                block: 1,
                stride: from.code_stride,
            }
        };
        Gather::new(self.from.origin.code, (0..self.picks.len()).map(walk).collect())
    }

    /// The copy of the scales, unless no block starts in the box.
    pub fn scales(&self) -> Option<Gather> {
        let walk = |index: usize| {
            let (from, to) = (self.from.axes[index], self.to.axes[index]);
            let (at, picks) = (self.at[index], self.picks[index]);
            let blocks = at.div_ceil(to.block)..(at + picks.len).div_ceil(to.block);
            let step = if blocks.len() > 1 { picks.step * to.block as isize } else { 0 };
            let first = picks.number(blocks.start * to.block - at);
            let walk = Walk {
                extent: to.blocks(),
                start: blocks.start,
                picks: Picks { len: blocks.len(), first, step, listed: picks.listed },
                source_len: from.len,
                block: from.block,
                stride: from.scale_stride,
            };
            (!blocks.is_empty()).then(|| walk.in_blocks())
        };
        let walks = (0..self.picks.len()).map(walk).collect::<Option<_>>()?;
        Some(Gather::new(self.from.origin.scale, walks))
    }
}

/// One axis of a [`Gather`]. Its items are codes or scales.
#[derive(Clone, Copy, Debug)]
pub struct Walk {
    /// The items that the result has along it, and the first that is filled.
    pub extent: usize,
    pub start: usize,
    pub picks: Picks,
    pub source_len: usize,
    /// The source's positions that share an item, and the distance from one item to the next.
    pub block: usize,
    pub stride: usize,
}

impl Walk {
    /// What the `k`th pick adds to an index into the source.
    #[inline]
    pub fn offset(&self, k: usize, list: &[usize]) -> usize {
        let position = match self.picks.number(k) {
            place if self.picks.listed => list[place],
            position if position < self.source_len => position,
            beyond => beyond % self.source_len,
        };
        (if self.block == 1 { position } else { position / self.block }) * self.stride
    }

    /// Its step, if it goes from item to item of a source that has them side by side.
    pub fn contiguous_step(&self) -> Option<isize> {
        (!self.picks.listed && (self.block, self.stride) == (1, 1)).then_some(self.picks.step)
    }

    /// The same with whole blocks as its positions where that can be, which spares a division.
    fn in_blocks(self) -> Self {
        let Self { picks, source_len, block, .. } = self;
        if picks.listed || picks.step % block as isize != 0 || !source_len.is_multiple_of(block) {
            return self;
        }
        let picks =
            Picks { first: picks.first / block, step: picks.step / block as isize, ..picks };
        Self { picks, source_len: source_len / block, block: 1, ..self }
    }
}

/// Says for each item of a row-major array which item of the source it takes, if any.
#[derive(Clone, Debug)]
pub struct Gather {
    /// The index of the source's first item.
    pub origin: usize,
    /// There is at least one.
    pub walks: Vec<Walk>,
}

impl Gather {
    fn new(origin: usize, mut walks: Vec<Walk>) -> Self {
        if walks.is_empty() {
            let picks = Picks::in_order(1);
            walks.push(Walk { extent: 1, start: 0, picks, source_len: 1, block: 1, stride: 0 });
        }
        Self { origin, walks }
    }

    /// The leading axes and the last one.
    pub fn lines(&self) -> (&[Walk], &Walk) {
        let (last, leading) = self.walks.split_last().expect("there is an axis");
        (leading, last)
    }

    /// From the first item that is filled to the last.
    pub fn span(&self) -> Range<usize> {
        let index = |position: fn(&Walk) -> usize| {
            self.walks.iter().fold(0, |index, walk| index * walk.extent + position(walk))
        };
        index(|walk| walk.start)..index(|walk| walk.start + walk.picks.len - 1) + 1
    }
}
