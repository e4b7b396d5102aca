//! Files: the containers, the kinds of quantized tensors in them, and their bytes.

mod assembly;
mod bitsandbytes;
mod burnpack;
mod chunk;
mod entry;
pub(crate) mod filters;
mod foreign;
mod gguf;
mod handle;
mod header;
mod kinds;
mod listing;
mod open;
mod output;
pub(crate) mod own;
mod reading;
mod recognize;
pub mod runtimes;
mod safetensors;
mod saved_layers;
mod tensor_scales;
mod value;
mod writer;

pub use chunk::{Chunk, words_for, zeroed};
pub use entry::{Entry, Stored};
pub use handle::hex;
pub use kinds::written::CONFIG_KEY;
pub use listing::Checkpoint;
pub use output::OutputFile;
pub use value::{Array, Metadata, Value};
pub use writer::Writer;
