//! The examples as users run them, on models of one small block.
//!
//! `cargo test` builds the examples. With `--test commands` alone it does not, so add `--examples`.

mod arithmetic;
mod endings;
mod hub;
mod mixtures;
mod models;
mod prompts;
mod quantizing;
mod run;
mod sampling;
