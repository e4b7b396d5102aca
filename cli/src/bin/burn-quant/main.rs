//! The `burn-quant` program.

mod commands;
mod export;
mod llama;
mod text;

use std::process::ExitCode;

use crate::commands::{
    bench, dequantize, finetune, generate, inspect, perplexity, prompt, quantize, serve,
};

const AFTER_HELP: &str = "\
Examples:
  burn-quant generate \"Why is the sky blue?\"
  burn-quant quantize HuggingFaceTB/SmolLM2-135M-Instruct small.gguf --bits 5 --calibrate
  burn-quant generate --model small.gguf \"Why is the sky blue?\"

`inspect`, `dequantize` and `quantize` take any model. The other commands and `--calibrate` take
Llama, Mistral, Qwen2, Qwen3 and their mixtures of experts.

Downloads go to the cache of Hugging Face's tools, and heed HF_HOME, HF_TOKEN and HF_HUB_OFFLINE.
Figures come last on standard output, as key=value pairs. A refusal has exit status 1.";

/// Makes models smaller and faster by quantizing their weights, and runs language models.
#[derive(clap::Parser)]
#[command(name = "burn-quant", version, after_help = AFTER_HELP)]
enum Command {
    /// Lists each tensor's name, shape, format and bits a weight.
    Inspect(inspect::Inspect),
    /// Writes a quantized copy of a model, as a GGUF file, a safetensors file or a folder.
    Quantize(quantize::Quantize),
    /// Writes every tensor as f32, in a safetensors file.
    Dequantize(dequantize::Dequantize),
    /// Streams the model's answer to a prompt.
    Generate(generate::Generate),
    /// Prints, as JSON, the text and the tokens that `generate` gives the model for a prompt.
    Prompt(prompt::Prompt),
    /// Measures how well the model predicts a text, and how far it is from the float model.
    Perplexity(perplexity::Perplexity),
    /// Times reading 256 tokens and, apart from that, generating 64.
    Bench(bench::Bench),
    /// Trains LoRA adapters on a text, by default over NF4 weights.
    Finetune(finetune::Finetune),
    /// Offers a device to other processes, which name it in `--device`.
    Serve(serve::Serve),
}

fn main() -> ExitCode {
    burn_quant_cli::exit::run(|command| match command {
        Command::Inspect(command) => command.run(),
        Command::Quantize(command) => command.run(),
        Command::Dequantize(command) => command.run(),
        Command::Generate(command) => command.run(),
        Command::Prompt(command) => command.run(),
        Command::Perplexity(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Finetune(command) => command.run(),
        Command::Serve(command) => command.run(),
    })
}
