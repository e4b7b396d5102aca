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
    #[error("the value at {position:?} is {value}, and only finite values can be quantized")]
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

    /// A device that has no kernels in this build, or operands on two devices.
    #[error("{0}")]
    Device(String),

    /// A checkpoint that cannot be read, or that does not fit the module.
    #[error("cannot load the checkpoint: {0}")]
    Checkpoint(String),

    /// A module with nothing to quantize.
    #[error("the module has no QLinear or QEmbedding; put them where Linear and Embedding stand")]
    NoLayers,

    /// An error in one layer of a module.
    #[error("layer {path:?}: {cause}")]
    #[non_exhaustive]
    Layer {
        /// The layer's path in the module, such as `blocks.0.up`.
        path: String,
        /// What went wrong there.
        cause: Box<Error>,
    },
}

impl Error {
    /// A layer that is the whole module has no path to add.
    pub(crate) fn in_layer(self, path: &str) -> Self {
        match path {
            "" => self,
            _ => Self::Layer { path: path.to_owned(), cause: Box::new(self) },
        }
    }
}

/// For the calls that follow Burn's own in having no error to return.
#[track_caller]
pub(crate) fn or_panic<T>(result: Result<T>, operation: &str) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{operation}: {error}"),
    }
}
