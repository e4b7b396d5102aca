//! The Llama family of models, and how their files are loaded.

pub mod block;
pub mod config;
pub mod load;
pub mod mixture;
pub mod model;
pub mod names;
pub mod rope;
