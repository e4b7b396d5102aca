//! From a prompt to tokens, and from logits to an answer.

mod added;
pub mod answer;
pub mod chat;
pub mod ends;
mod jinja;
pub mod penalty;
pub mod sampler;
pub mod stops;
pub mod tokenizer;
