//! Layouts that come from another process. Kernels trust a layout, so each is checked first.

use super::scheme::{self, Axis, CODES_PADDED_TO, Picks, Transfer};
use super::{Format, Layout, SchemeLayout};
use crate::{Error, Result};

/// Far beyond any buffer, and small enough that no size overflows.
const MOST_VALUES: usize = usize::MAX >> (usize::BITS / 4);
const MOST_AXES: usize = 16;

/// A [`Layout`] on its way.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum SentLayout {
    /// The buffer's rows and columns, and the first of the rows that it shows and their count.
    Matrix(Format, [usize; 2], [usize; 2]),
    Scheme(SchemeLayout),
}

fn require(holds: bool, problem: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::InvalidData(format!("a layout {problem}"))) }
}

impl From<Layout> for SentLayout {
    fn from(layout: Layout) -> Self {
        macro_rules! sent {
            ($($family:ident)*) => {
                match layout {
                    $(Layout::$family(own) => {
                        Self::Matrix(own.format(), [own.stored_rows, own.cols], [own.first_row, own.rows])
                    })*
                    Layout::Scheme(own) => Self::Scheme(own),
                }
            };
        }
        sent!(Block Codebook Absmax Grouped Rotated Plain)
    }
}

impl SentLayout {
    /// The layout, if it lies within a buffer of [`Layout::words`].
    pub fn checked(self) -> Result<Layout> {
        match self {
            Self::Matrix(format, dims, [first, count]) => {
                require(dims[0].saturating_mul(dims[1]) <= MOST_VALUES, "is too large")?;
                let window = Layout::new(format, &dims)?.rows(first..first.saturating_add(count));
                require(window.is_some(), "shows rows that its buffer does not have")?;
                Ok(window.expect("it is there"))
            }
            Self::Scheme(layout) => layout.check_view().map(|()| layout.into()),
        }
    }
}

impl SchemeLayout {
    /// Refuses a view that reaches beyond its codes or its scales.
    pub fn check_view(&self) -> Result<()> {
        scheme::check(&self.scheme, None)?;
        let values = self.axes.iter().fold(1usize, |all, axis| all.saturating_mul(axis.len.max(1)));
        let largest = values.max(self.codes).max(self.scales);
        require(largest <= MOST_VALUES && self.axes.len() <= MOST_AXES, "is too large")?;
        let has_blocks = self.axes.iter().all(|axis| (1..=MOST_VALUES).contains(&axis.block));
        require(has_blocks && self.codes.is_multiple_of(CODES_PADDED_TO), "is malformed")?;
        if self.axes.iter().any(|axis| axis.len == 0) {
            return Ok(());
        }
        let last = |first: usize, span: fn(&Axis) -> usize| {
            self.axes.iter().map(span).fold(first, usize::saturating_add)
        };
        let code = last(self.origin.code, |axis| axis.code_stride.saturating_mul(axis.len - 1));
        let scale =
            last(self.origin.scale, |axis| axis.scale_stride.saturating_mul(axis.blocks() - 1));
        require(code < self.codes && scale < self.scales, "reaches beyond its buffer")
    }

    /// Refuses any layout but that of a new buffer, which is all that can be written to.
    pub fn check_new(&self) -> Result<()> {
        self.check_view()?;
        let blocks = Vec::from_iter(self.axes.iter().map(|axis| axis.block));
        let is_new = |blocks| *self == Self::with_blocks(&self.scheme, &self.dims(), blocks);
        require(is_new(Some(&blocks)) || is_new(None), "to write to is not that of a new buffer")
    }
}

impl Transfer {
    /// Refuses one that leaves either of its layouts, or a list of `listed` positions.
    pub fn check(&self, listed: usize) -> Result<()> {
        let Self { from, picks, to, at } = self;
        from.check_view()?;
        to.check_new()?;
        let is_alike = [from.axes.len(), picks.len(), at.len()] == [to.axes.len(); 3]
            && from.spec() == to.spec();
        require(is_alike, "to copy from is unlike the one to copy to")?;
        let fits = |(axis, &Picks { len, first, step, listed: is_listed }): (usize, &Picks)| {
            let end = if is_listed { listed } else { MOST_VALUES };
            let span = step.checked_mul(len.wrapping_sub(1) as isize);
            from.axes[axis].len > 0
                && (1..=to.axes[axis].len.saturating_sub(at[axis])).contains(&len)
                && first < end
                && span
                    .and_then(|span| first.checked_add_signed(span))
                    .is_some_and(|last| last < end)
        };
        require(picks.iter().enumerate().all(fits), "does not hold all that is to be copied")
    }
}
