//! Loading: turns chunks into tensors, for a module, a caller or another file.

mod convert;
mod encoded;
mod read;
mod receipt;
mod run;
mod sink;
mod write;

pub use receipt::Receipt;
pub use run::Loaded;
