//! The line of text that says what a saved layer's blocks are.

use super::Role;
use crate::{Error, Format, Result};

/// The name of the header, below the weight's.
pub const HEADER: &str = "format";

/// What stands between a bare parameter's name and those two, if its blocks run along its own rows.
pub const AS_ROWS: &str = "rows";

pub const HEADER_BYTES: usize = 128;
const MAGIC: &str = "burn-quant";

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub format: Format,
    pub dims: [usize; 2],
    pub scale: f32,
    /// Whether an adapter's alpha is saved too. A load cannot ask for a tensor that may be absent.
    pub has_alpha: bool,
}

impl Header {
    pub fn to_bytes(self) -> Vec<u8> {
        let Self { format, dims: [rows, cols], scale, has_alpha } = self;
        let text = format!("{MAGIC} 2 {format} {rows} {cols} {scale:e} {has_alpha}");
        format!("{text:HEADER_BYTES$}").into_bytes()
    }

    pub fn starts(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC.as_bytes())
    }

    pub fn read(bytes: &[u8]) -> Result<Self> {
        let refuse = |problem: String| Err(Error::Checkpoint(problem));
        let text = String::from_utf8_lossy(bytes);
        let words: Vec<_> = text.split_ascii_whitespace().collect();
        let [format, rows, cols, scale, has_alpha] = match words[..] {
            [MAGIC, "1", format, rows, cols] => [format, rows, cols, "1", "false"],
            [MAGIC, "2", format, rows, cols, scale, has_alpha] => {
                [format, rows, cols, scale, has_alpha]
            }
            [MAGIC, version, ..] if !["1", "2"].contains(&version) => {
                return refuse(format!(
                    "it has version {version:?}, and this release reads 1 and 2"
                ));
            }
            _ => return refuse("the format header is damaged".to_owned()),
        };
        match (rows.parse(), cols.parse(), scale.parse(), has_alpha.parse()) {
            (Ok(rows), Ok(cols), Ok(scale), Ok(has_alpha)) if f32::is_finite(scale) => {
                Ok(Self { format: format.parse()?, dims: [rows, cols], scale, has_alpha })
            }
            _ => refuse("the shape or the scale in the format header is damaged".to_owned()),
        }
    }
}

/// A packed weight that a store has, and that a load is to put in a layer.
#[derive(Clone, Copy, Debug)]
pub struct Awaited {
    pub header: Header,
    pub role: Role,
}
