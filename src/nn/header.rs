//! The line of text that says what a saved layer's blocks are.

use burn::tensor::DType;
use serde::Deserialize;

use super::Role;
use crate::{Compute, Error, Format, Result};

/// The name of the header, below the weight's.
pub const HEADER: &str = "format";

/// What stands between a bare parameter's name and those two, if its blocks run along its own rows.
pub const AS_ROWS: &str = "rows";

pub const HEADER_BYTES: usize = 128;
const MAGIC: &str = "burn-quant";

/// What stands for a setting that the loading layer keeps as it is.
const ANY: &str = "any";

const FLOATS: [DType; 5] = [DType::F32, DType::F16, DType::BF16, DType::F64, DType::Flex32];

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub format: Format,
    pub dims: [usize; 2],
    pub scale: f32,
    /// Whether an adapter's alpha is saved too. A load cannot ask for a tensor that may be absent.
    pub has_alpha: bool,
    /// Versions before 3 do not have it.
    pub compute: Option<Compute>,
    /// The type that one of Burn's own layers sees its weight in, unless that is f32.
    pub float: Option<DType>,
}

impl Header {
    pub fn to_bytes(self) -> Vec<u8> {
        let Self { format, dims: [rows, cols], scale, has_alpha, compute, float } = self;
        let compute = compute.map_or(ANY.to_owned(), name_of);
        let float = float.map_or(ANY, |float| float.name());
        let text =
            format!("{MAGIC} 3 {format} {rows} {cols} {scale:e} {has_alpha} {compute} {float}");
        format!("{text:HEADER_BYTES$}").into_bytes()
    }

    pub fn starts(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC.as_bytes())
    }

    pub fn read(bytes: &[u8]) -> Result<Self> {
        let refuse = |problem: String| Err(Error::Checkpoint(problem));
        let text = String::from_utf8_lossy(bytes);
        let words: Vec<_> = text.split_ascii_whitespace().collect();
        let [format, rows, cols, scale, has_alpha, compute, float] = match words[..] {
            [MAGIC, "1", format, rows, cols] => [format, rows, cols, "1", "false", ANY, ANY],
            [MAGIC, "2", format, rows, cols, scale, has_alpha] => {
                [format, rows, cols, scale, has_alpha, ANY, ANY]
            }
            [MAGIC, "3", format, rows, cols, scale, has_alpha, compute, float] => {
                [format, rows, cols, scale, has_alpha, compute, float]
            }
            [MAGIC, version, ..] if !["1", "2", "3"].contains(&version) => {
                return refuse(format!(
                    "it has version {version:?}, and this release reads 1 to 3"
                ));
            }
            _ => return refuse("the format header is damaged".to_owned()),
        };
        let compute = setting(compute, "compute mode", |name| {
            Compute::deserialize(serde_json::Value::from(name)).ok()
        })?;
        let float =
            setting(float, "float type", |name| FLOATS.into_iter().find(|one| one.name() == name))?;
        match (rows.parse(), cols.parse(), scale.parse(), has_alpha.parse()) {
            (Ok(rows), Ok(cols), Ok(scale), Ok(has_alpha)) if f32::is_finite(scale) => Ok(Self {
                format: format.parse()?,
                dims: [rows, cols],
                scale,
                has_alpha,
                compute,
                float,
            }),
            _ => refuse("the shape or the scale in the format header is damaged".to_owned()),
        }
    }
}

fn name_of(compute: Compute) -> String {
    let name = serde_json::to_value(compute).expect("a mode has a name");
    name.as_str().expect("it is a word").to_owned()
}

fn setting<T>(word: &str, what: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let unknown =
        || Error::Checkpoint(format!("its {what} {word:?} is not one that this release knows"));
    (word != ANY).then(|| parse(word).ok_or_else(unknown)).transpose()
}

/// A packed weight that a store has, and that a load is to put in a layer.
#[derive(Clone, Copy, Debug)]
pub struct Awaited {
    pub header: Header,
    pub role: Role,
}
