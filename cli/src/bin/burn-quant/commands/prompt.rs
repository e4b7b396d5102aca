//! Shows what a prompt becomes before the model reads it.

use std::io::{Write, stdout};

use anyhow::Result;
use burn_quant_cli::files::ModelFiles;

use super::options::USUAL_MODEL;
use crate::text::chat::{Question, ask};
use crate::text::tokenizer;

#[derive(clap::Args)]
pub struct Prompt {
    /// As for `generate`. Its weights are not read.
    #[arg(long, default_value = USUAL_MODEL)]
    model: String,
    #[command(flatten)]
    question: Question,
}

impl Prompt {
    pub fn run(self) -> Result<()> {
        let files = ModelFiles::find(&self.model)?;
        let prompt = ask(&files, &tokenizer::load(&files)?, &self.question)?;
        Ok(writeln!(stdout(), "{}", serde_json::to_string(&prompt)?)?)
    }
}
