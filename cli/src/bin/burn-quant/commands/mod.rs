//! One file for each command.

pub mod bench;
pub mod dequantize;
pub mod finetune;
pub mod generate;
pub mod inspect;
pub mod options;
pub mod perplexity;
pub mod prompt;
pub mod quantize;
pub mod serve;
