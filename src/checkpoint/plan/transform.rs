//! The changes that a load can make to a tensor.

use core::fmt;
use core::ops::Range;

use burn::tensor::{DType, FloatDType};

use crate::checkpoint::file::Stored;
use crate::transformer::Pairing;

/// A change to a tensor on its way into a module. They compose, in the order given.
///
/// Moves keep every bit, and a packed weight stays packed while its rows stay whole. Anything else
/// decodes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transform {
    /// Rounds to a float type, which the result then has.
    Cast(FloatDType),
    /// Swaps the last two axes.
    Transpose,
    /// Drops this axis, which must have length one.
    Squeeze(usize),
    /// `x + 1`, in f32.
    AddOne,
    /// `-e^x`, in f32.
    NegatedExp,
    /// Takes heads that stand group by group, and puts the first of each group first, then the
    /// second of each, and so on. Swapping the two counts undoes it.
    RegroupHeads {
        /// Where the heads are.
        along: Along,
        /// The number of groups.
        groups: usize,
        /// The heads in each.
        per_group: usize,
    },
    /// Reorders each head's rows from the other pairing of rotary encoding to this one.
    Rope {
        /// The heads on the first axis.
        heads: usize,
        /// The pairing that the model uses.
        to: Pairing,
    },
    /// Splits rows that hold each head's query and then its gate. The query keeps the name.
    SplitQueryGate {
        /// The heads on the first axis.
        heads: usize,
        /// The gate's name, as a replacement for what the rule's pattern matched.
        gate: String,
    },
    /// Keeps one position of the first axis, and drops that axis. A plan takes each expert so.
    Select(usize),
    /// Splits the outputs of a fused weight or bias. [`Loader::split_rows`](super::Loader::split_rows) has the usual case.
    Split {
        /// The axis of the outputs: the first, or the second in a stack of experts.
        axis: usize,
        /// Each part's name, as a replacement for what the rule's pattern matched, and its length.
        parts: Vec<(String, usize)>,
        /// How often the parts take their turns: once, or for each head or pair in an interleaved weight.
        turns: usize,
    },
}

/// Where the heads of a tensor are.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Along {
    /// All of the first axis.
    Rows,
    /// Part of the first axis.
    RowRange(Range<usize>),
    /// The last axis, within each row.
    Columns,
}

/// As a receipt has it.
impl fmt::Display for Transform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cast(dtype) => {
                write!(f, "cast({})", Stored::from(DType::from(*dtype)))
            }
            Self::Transpose => f.write_str("transpose"),
            Self::Squeeze(axis) => write!(f, "squeeze({axis})"),
            Self::AddOne => f.write_str("add_one"),
            Self::NegatedExp => f.write_str("negated_exp"),
            Self::RegroupHeads { along, groups, per_group } => {
                let along = match along {
                    Along::Rows => "rows".to_owned(),
                    Along::RowRange(Range { start, end }) => format!("rows {start}..{end}"),
                    Along::Columns => "columns".to_owned(),
                };
                write!(f, "regroup_heads({along}, {groups}, {per_group})")
            }
            Self::Rope { heads, to: Pairing::Halves } => write!(f, "rope({heads}, halves)"),
            Self::Rope { heads, to: Pairing::Neighbours } => write!(f, "rope({heads}, neighbours)"),
            Self::SplitQueryGate { heads, .. } => write!(f, "split_query_gate({heads})"),
            Self::Select(position) => write!(f, "select({position})"),
            Self::Split { axis, parts, turns } => {
                let lengths = Vec::from_iter(parts.iter().map(|(_, len)| len));
                write!(f, "split({axis}, {lengths:?}, {turns})")
            }
        }
    }
}
