//! Every format, with its options and its name. What their bytes mean is in [`crate::format`].

mod absmax;
mod grouped;
mod list;
mod name;
mod trellis;

pub use absmax::{Absmax, FloatLevels};
pub use grouped::{Codes, Grouped, Offset, ScaleType};
pub use list::{
    BlockFormat, CodebookFormat, Family, Format, PlainFormat, with_block_codec,
    with_codebook_codec, with_plain_codec,
};
pub use name::{SCHEME_SCALES, SCHEME_VALUES};
pub use trellis::Trellis;
