//! What `quantize` needs to write a model for another runtime.

pub mod calibrate;
pub mod convert;
pub mod distill;
mod draft;
pub mod folder;
pub mod paths;
mod refit;
mod samples;
mod vocabulary;
