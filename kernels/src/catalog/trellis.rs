//! The trellis formats and their names.

use core::fmt;

use super::Format;

/// Two to six bits a weight in a trellis code, with scaled and rotated inputs.
///
/// These formats lose the least for their size. Only Burn runs them, so GGUF cannot hold them. As
/// text they are `trellis2` to `trellis6`, and `:graded` may follow.
///
/// ```
/// # use burn_quant_kernels as burn_quant;
/// use burn_quant::{Format, Trellis};
///
/// assert_eq!("trellis3".parse::<Format>()?, Format::TRELLIS3);
/// assert_eq!(Format::from(Trellis::ALL[2].graded()).to_string(), "trellis4:graded");
/// # Ok::<(), burn_quant::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Trellis {
    bits: u8,
    is_graded: bool,
}

impl Trellis {
    /// The formats of two to six bits.
    pub const ALL: [Self; 5] = [Self::of(2), Self::of(3), Self::of(4), Self::of(5), Self::of(6)];

    pub(crate) const fn of(bits: usize) -> Self {
        Self { bits: bits as u8, is_graded: false }
    }

    /// The same for a vocabulary, whose first rows are its most common tokens.
    ///
    /// The first eighth of the rows gets two bits more, the second eighth one bit more, and the last
    /// three eighths one bit less. No row has fewer than two bits, or more than six.
    #[must_use]
    pub const fn graded(self) -> Self {
        Self { is_graded: true, ..self }
    }

    /// The bits of a weight, unless its row is graded up or down.
    pub const fn bits(self) -> usize {
        self.bits as usize
    }

    /// Whether its rows are [graded](Trellis::graded).
    pub const fn is_graded(self) -> bool {
        self.is_graded
    }

    /// From a name without case or separators.
    pub(crate) fn parse(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .flat_map(|one| [one, one.graded()])
            .find(|one| one.to_string() == name)
    }
}

impl fmt::Display for Trellis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("trellis{}{}", self.bits, if self.is_graded { ":graded" } else { "" }))
    }
}

impl From<Trellis> for Format {
    fn from(format: Trellis) -> Self {
        Self::Trellis(format)
    }
}

impl Format {
    /// A [`Trellis`] of two bits.
    pub const TRELLIS2: Self = Self::Trellis(Trellis::of(2));
    /// A [`Trellis`] of three bits.
    pub const TRELLIS3: Self = Self::Trellis(Trellis::of(3));
    /// A [`Trellis`] of four bits.
    pub const TRELLIS4: Self = Self::Trellis(Trellis::of(4));
    /// A [`Trellis`] of five bits.
    pub const TRELLIS5: Self = Self::Trellis(Trellis::of(5));
    /// A [`Trellis`] of six bits.
    pub const TRELLIS6: Self = Self::Trellis(Trellis::of(6));
}
