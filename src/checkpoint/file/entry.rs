//! What a file says of one tensor.

use core::fmt;
use std::borrow::Cow;

use burn::tensor::DType;
use burn_quant_kernels::format::Layout;
use serde::{Serialize, Serializer};

use crate::{Error, Format, Result};

/// How a file stores a tensor's values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stored {
    /// In one of this crate's formats, which include F32, F16 and BF16.
    Format(Format),
    /// As integers, booleans or f64.
    Other(DType),
    /// In a type that this release cannot read, by the file's name or number for it.
    Unknown(String),
}

impl From<Format> for Stored {
    fn from(format: Format) -> Self {
        Self::Format(format)
    }
}

impl From<DType> for Stored {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::Flex32 => Format::F32.into(),
            DType::F16 => Format::F16.into(),
            DType::BF16 => Format::BF16.into(),
            DType::QFloat(scheme) => Format::Scheme(scheme).into(),
            other => Self::Other(other),
        }
    }
}

impl Stored {
    /// The type of each value, if they are stored one by one.
    pub(crate) fn dtype(&self) -> Option<DType> {
        match self {
            Self::Format(Format::F32) => Some(DType::F32),
            Self::Format(Format::F16) => Some(DType::F16),
            Self::Format(Format::BF16) => Some(DType::BF16),
            Self::Other(dtype) => Some(*dtype),
            Self::Format(_) | Self::Unknown(_) => None,
        }
    }

    pub(crate) fn format(&self) -> Option<Format> {
        if let Self::Format(format) = self { Some(*format) } else { None }
    }

    pub(crate) fn is_float(&self) -> bool {
        matches!(self, Self::Format(_) | Self::Other(DType::F64))
    }

    /// The bytes of a tensor in a file.
    pub(crate) fn bytes(&self, shape: &[usize]) -> Result<usize> {
        let shape = if shape.is_empty() { &[1] } else { shape };
        // An empty axis must not hide others that are too long to multiply.
        Layout::new(Format::F32, &Vec::from_iter(shape.iter().map(|&len| len.max(1))))
            .map_err(|_| Error::invalid_shape(shape.to_vec(), "is too large"))?;
        match self {
            Self::Format(format) => Ok(Layout::new(*format, shape)?.file_bytes()),
            Self::Other(dtype) => Ok(shape.iter().product::<usize>() * dtype.size()),
            Self::Unknown(name) => Err(Error::InvalidData(format!(
                "its type is {name:?}, which this release cannot read"
            ))),
        }
    }
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Format(format) => format.fmt(f),
            Self::Other(DType::Bool(_)) => f.pad("BOOL"),
            Self::Other(dtype) => f.pad(&format!("{dtype:?}")),
            Self::Unknown(name) => f.pad(&format!("unknown ({})", name.escape_debug())),
        }
    }
}

impl Serialize for Stored {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A tensor in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its name, which may hold any characters.
    pub name: String,
    /// Its shape, outermost axis first, in GGUF files too.
    pub shape: Vec<usize>,
    /// How it is stored.
    pub stored: Stored,
    /// The bits of [`Entry::scales`], which unlike floats can be `Eq`.
    scales: Vec<u32>,
    /// Whether its bytes have the last two axes the other way round.
    is_turned: bool,
}

impl Entry {
    /// An entry for a [`Writer`](super::Writer).
    pub fn new(name: impl Into<String>, shape: Vec<usize>, stored: impl Into<Stored>) -> Self {
        Self {
            name: name.into(),
            shape,
            stored: stored.into(),
            scales: Vec::new(),
            is_turned: false,
        }
    }

    /// What its stored values are multiplied by: nothing, one scale, or one for each position of
    /// its first axis. GGUF has them as `NAME.scale` beside `NAME.weight`.
    pub fn scales(&self) -> &[f32] {
        bytemuck::cast_slice(&self.scales)
    }

    pub(crate) fn set_scales(&mut self, scales: &[f32]) {
        self.scales = bytemuck::cast_slice(scales).to_vec();
    }

    /// The type of each value, if the file has them one by one and as they are.
    pub(crate) fn dtype(&self) -> Option<DType> {
        self.stored.dtype().filter(|_| self.scales.is_empty())
    }

    pub(crate) fn without_scales(&self) -> Self {
        Self { scales: Vec::new(), ..self.clone() }
    }

    /// The same bytes, listed with the last two axes swapped.
    pub(crate) fn listed_turned(&self) -> Self {
        let (mut shape, rank) = (self.shape.clone(), self.shape.len());
        shape.swap(rank - 2, rank - 1);
        Self { shape, is_turned: !self.is_turned, ..self.clone() }
    }

    pub(crate) fn is_turned(&self) -> bool {
        self.is_turned
    }

    /// In the shape that its bytes have.
    pub(crate) fn as_stored(&self) -> Cow<'_, Self> {
        if self.is_turned { Cow::Owned(self.listed_turned()) } else { Cow::Borrowed(self) }
    }

    /// Whether some of its rows can be read without the others.
    pub(crate) fn has_separate_rows(&self) -> bool {
        self.stored.format().is_none_or(|format| format.row_block().is_some())
    }

    /// The bytes of its values and scales, unless its type is unknown.
    pub fn bytes(&self) -> Option<usize> {
        self.stored.bytes(&self.as_stored().shape).ok()
    }

    /// Refuses a shape whose size cannot be counted, whatever the type.
    pub(crate) fn check_shape(&self) -> Result<()> {
        Stored::from(Format::F32)
            .bytes(&self.shape)
            .map(drop)
            .map_err(|error| error.in_tensor(&self.name))
    }

    pub(crate) fn values(&self) -> usize {
        self.shape.iter().product()
    }

    /// The rows and columns of its bytes. Leading axes all count as rows.
    pub(crate) fn matrix(&self) -> [usize; 2] {
        self.as_stored()
            .shape
            .split_last()
            .map_or([1, 1], |(&cols, leading)| [leading.iter().product(), cols])
    }
}

/// A run of bytes in one of a checkpoint's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Extent {
    pub file: usize,
    pub offset: u64,
    pub len: usize,
}
