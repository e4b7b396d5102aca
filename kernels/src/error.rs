use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn_std::quantization::QuantScheme;

use crate::Format;

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// Why a call refused its input.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name that no [`Format`] has.
    #[error("unknown format {name:?}; the valid formats are {}", Format::valid_names())]
    #[non_exhaustive]
    UnknownFormat {
        /// The name as given.
        name: String,
    },

    /// A format that can be read but not encoded.
    #[error("{format} can be read but not encoded")]
    #[non_exhaustive]
    NoEncoder {
        /// The format asked for.
        format: Format,
    },

    /// A scheme that the tensor cannot have.
    #[error("the scheme {} cannot be used: {problem}", Format::Scheme(*scheme))]
    #[non_exhaustive]
    InvalidScheme {
        /// The scheme given.
        scheme: QuantScheme,
        /// What is wrong with it.
        problem: String,
    },

    /// Quantization parameters or codes that do not fit their scheme.
    #[error("{0}")]
    InvalidData(String),

    /// A conversion between this crate and Burn's quantized tensors, of something in no scheme.
    #[error(
        "only a tensor in a QuantScheme converts to and from Burn's quantized tensors, and this one is {0}"
    )]
    NotAScheme(String),

    /// A server that cannot start or be reached.
    #[error("{0}")]
    Remote(String),

    /// A NaN or an infinity, which no packed format can hold.
    #[error(
        "the value at {position:?} is {value}, and only finite values can be quantized or saved"
    )]
    #[non_exhaustive]
    NotFinite {
        /// Where the first such value stands.
        position: Vec<usize>,
        /// The value itself.
        value: f32,
    },

    /// A value too large for the format's scales.
    #[error(
        "the value {value:e} at {position:?} is beyond {limit:e}, the most that {format} reaches with {scale_type}"
    )]
    #[non_exhaustive]
    TooLarge {
        /// Where the first such value stands.
        position: Vec<usize>,
        /// The value itself.
        value: f32,
        /// The largest magnitude that the format holds.
        limit: f32,
        /// The format asked for.
        format: Format,
        /// The number type that sets the limit.
        scale_type: &'static str,
    },

    /// Stored bytes that decode to NaN or an infinity.
    #[error("the {format} data holds a NaN or an infinity in row {row}")]
    #[non_exhaustive]
    NotFiniteData {
        /// The format of the data.
        format: Format,
        /// The first such row.
        row: usize,
    },

    /// Bytes of the wrong length for their shape and format.
    #[error("{format} data of shape {shape:?} takes {expected} bytes, but there are {found}")]
    #[non_exhaustive]
    ByteLength {
        /// The format of the data.
        format: Format,
        /// The shape of the tensor.
        shape: Vec<usize>,
        /// The length that they call for.
        expected: usize,
        /// The length given.
        found: usize,
    },

    /// A shape that cannot be packed.
    #[error("the shape {shape:?} {problem}")]
    #[non_exhaustive]
    InvalidShape {
        /// The shape given.
        shape: Vec<usize>,
        /// What is wrong with it.
        problem: &'static str,
    },

    /// An operand whose last axis does not fit the weight.
    #[error(
        "the {operand} has shape {shape:?}, but its last axis must be {expected} to fit the weight"
    )]
    #[non_exhaustive]
    ShapeMismatch {
        /// Which operand it is.
        operand: &'static str,
        /// The operand's shape.
        shape: Vec<usize>,
        /// The length that the weight calls for.
        expected: usize,
    },

    /// A row that the table does not have.
    #[error("index {index} is out of range for a table of {rows} rows")]
    #[non_exhaustive]
    IndexOutOfRange {
        /// The first such index.
        index: i128,
        /// The number of rows.
        rows: usize,
    },

    /// More tokens than a `KvCache` holds.
    #[error("{tokens} tokens are more than the cache's capacity of {capacity}")]
    #[non_exhaustive]
    CacheFull {
        /// The tokens that it would have to hold.
        tokens: usize,
        /// The tokens that it can hold.
        capacity: usize,
    },

    /// A device that has no kernels in this build, or operands on two devices.
    #[error("{0}")]
    Device(String),

    /// A checkpoint that cannot be read, or that does not fit the module.
    #[error("cannot load the checkpoint: {0}")]
    Checkpoint(String),

    /// A file that cannot be read or written, or is not what it should be.
    #[error("{path:?}: {problem}")]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
        /// The system's error, unless the fault is in the file's contents. See [`Error::io_error`].
        source: Option<IoError>,
    },

    /// An error in one tensor of a file.
    #[error("tensor {name:?}: {cause}")]
    #[non_exhaustive]
    Tensor {
        /// The tensor's name.
        name: String,
        /// What went wrong there.
        #[source]
        cause: Box<Error>,
    },

    /// Bytes whose SHA-256 digest is not the one given.
    #[error("its SHA-256 digest is {found}, and should be {expected}")]
    #[non_exhaustive]
    Digest {
        /// The digest given.
        expected: String,
        /// The digest of what was read.
        found: String,
    },

    /// A load that needs more than a limit or the memory allows.
    #[error("the load needs {needed} {what}, and there is room for {available}")]
    #[non_exhaustive]
    Limit {
        /// What is counted, such as `bytes on the host`.
        what: String,
        /// How many the load needs.
        needed: u64,
        /// How many there are.
        available: u64,
    },

    /// A buffer that the system or the caller refused.
    #[error("a buffer of {bytes} bytes was refused")]
    #[non_exhaustive]
    Allocation {
        /// Its size.
        bytes: usize,
    },

    /// A pattern that is no regular expression, or that matches nothing.
    #[error("the pattern {pattern:?} {problem}")]
    #[non_exhaustive]
    Pattern {
        /// The pattern as given.
        pattern: String,
        /// What is wrong with it.
        problem: String,
    },

    /// A name that no `Mode` has.
    #[error(
        "unknown mode {name:?}; the valid ones are none, auto, int8, fp8, fp8_dynamic, nvfp4 and the formats {}",
        Format::valid_names()
    )]
    #[non_exhaustive]
    UnknownMode {
        /// The name as given.
        name: String,
    },

    /// A policy that cannot be read, or cannot be followed.
    #[error("{0}")]
    Policy(String),

    /// A calibration that cannot go on, or statistics that are damaged or do not fit the model.
    #[error("{0}")]
    Statistics(String),

    /// A mode whose trial product on a device did not match the reference.
    #[error("{mode} fails its trial on {device}: {problem}")]
    #[non_exhaustive]
    Probe {
        /// The mode's name.
        mode: String,
        /// The device.
        device: String,
        /// What happened.
        problem: String,
    },

    /// A module with nothing to quantize.
    #[error(
        "the module has no layer that can be packed; make it on burn_quant::device(), or put QLinear and QEmbedding where Linear and Embedding stand"
    )]
    NoLayers,

    /// An error in one layer of a module.
    #[error("layer {path:?}: {cause}")]
    #[non_exhaustive]
    Layer {
        /// The layer's path in the module, such as `blocks.0.up`.
        path: String,
        /// What went wrong there.
        #[source]
        cause: Box<Error>,
    },

    /// A store that could not take a module.
    #[error("cannot save the checkpoint: {0}")]
    Save(String),
}

/// An [`io::Error`] that can be cloned, and that equals any other of its kind.
#[derive(Clone, Debug)]
pub struct IoError(Arc<io::Error>);

// It is no `Error` itself, so that `source` gives the one inside.
impl core::ops::Deref for IoError {
    type Target = io::Error;

    fn deref(&self) -> &io::Error {
        &self.0
    }
}

impl PartialEq for IoError {
    fn eq(&self, other: &Self) -> bool {
        self.kind() == other.kind()
    }
}

impl Error {
    /// The system's error behind this one. A file that is there but damaged has none.
    pub fn io_error(&self) -> Option<&io::Error> {
        match self {
            Self::File { source, .. } => source.as_deref(),
            Self::Tensor { cause, .. } | Self::Layer { cause, .. } => cause.io_error(),
            _ => None,
        }
    }
}

macro_rules! constructors {
    ($($name:ident: $variant:ident { $($field:ident: $type:ty),* },)*) => {$(
        pub fn $name($($field: $type),*) -> Self {
            Self::$variant { $($field),* }
        }
    )*};
}

/// For burn-quant, which cannot write out a variant that may grow.
#[doc(hidden)]
impl Error {
    constructors! {
        allocation: Allocation { bytes: usize },
        byte_length: ByteLength { format: Format, shape: Vec<usize>, expected: usize, found: usize },
        cache_full: CacheFull { tokens: usize, capacity: usize },
        digest: Digest { expected: String, found: String },
        index_out_of_range: IndexOutOfRange { index: i128, rows: usize },
        invalid_shape: InvalidShape { shape: Vec<usize>, problem: &'static str },
        limit: Limit { what: String, needed: u64, available: u64 },
        not_finite_data: NotFiniteData { format: Format, row: usize },
        pattern: Pattern { pattern: String, problem: String },
        probe: Probe { mode: String, device: String, problem: String },
        shape_mismatch: ShapeMismatch { operand: &'static str, shape: Vec<usize>, expected: usize },
        unknown_mode: UnknownMode { name: String },
    }

    pub fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string(), source: None }
    }

    pub fn io(path: &Path, error: io::Error) -> Self {
        let problem = error.to_string();
        Self::File { path: path.to_owned(), problem, source: Some(IoError(error.into())) }
    }

    pub fn in_tensor(self, name: &str) -> Self {
        Self::Tensor { name: name.to_owned(), cause: Box::new(self) }
    }

    /// A layer that is the whole module has no path to add.
    pub fn in_layer(self, path: &str) -> Self {
        match path {
            "" => self,
            _ => Self::Layer { path: path.to_owned(), cause: Box::new(self) },
        }
    }
}
