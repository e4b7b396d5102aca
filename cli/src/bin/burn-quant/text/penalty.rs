//! What `generation_config.json` does to the logits beside ending an answer, as transformers has it.
//! A GGUF file has a penalty alone.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor, TensorData};
use burn_quant_cli::files::ModelFiles;
use serde_json::{Value, json};

/// Makes the tokens of the prompt and the answer less likely to come again.
pub struct Penalty {
    factor: f64,
    seen: Vec<u32>,
    /// The last tokens that count.
    reach: usize,
}

/// The other settings that change which token is the most likely, each with the value that turns it off.
fn unsupported() -> [(&'static str, Value); 12] {
    [
        ("bad_words_ids", json!([])),
        ("begin_suppress_tokens", json!([])),
        ("encoder_repetition_penalty", json!(1)),
        ("exponential_decay_length_penalty", json!([])),
        ("forced_bos_token_id", Value::Null),
        ("forced_eos_token_id", Value::Null),
        ("guidance_scale", json!(1)),
        ("min_length", json!(0)),
        ("min_new_tokens", json!(0)),
        ("no_repeat_ngram_size", json!(0)),
        ("num_beams", json!(1)),
        ("sequence_bias", json!([])),
    ]
}

impl Penalty {
    /// Refuses a setting that burn-quant would not follow.
    pub fn read(files: &ModelFiles) -> Result<Self> {
        if let Some(metadata) = files.gguf() {
            let number = |key| metadata.get(&format!("general.sampling.{key}"))?.as_f64();
            let factor = number("penalty_repeat").filter(|&factor| factor > 0.0).unwrap_or(1.0);
            // These are llama.cpp's default, and its way to say all.
            let reach = number("penalty_last_n").unwrap_or(64.0);
            let reach = if reach < 0.0 { usize::MAX } else { reach as usize };
            return Ok(Self { factor, seen: Vec::new(), reach });
        }
        let settings = files.optional_json("generation_config.json")?;
        for (key, off) in unsupported() {
            let value = &settings[key];
            let is_same_number = value.is_number() && value.as_f64() == off.as_f64();
            if !value.is_null() && *value != off && !is_same_number {
                bail!("generation_config.json has a {key} of {value}, which burn-quant lacks");
            }
        }
        let factor = match &settings["repetition_penalty"] {
            Value::Null => 1.0,
            value => (value.as_f64().filter(|&factor| factor > 0.0)).with_context(|| {
                format!("the model's repetition_penalty is {value}, and must be above 0")
            })?,
        };
        Ok(Self { factor, seen: Vec::new(), reach: usize::MAX })
    }

    pub fn note(&mut self, token: u32) {
        self.seen.push(token);
    }

    /// For `[1, vocab_size]` logits.
    pub fn apply(&self, logits: Tensor<2>) -> Tensor<2> {
        if self.factor == 1.0 || self.seen.is_empty() || self.reach == 0 {
            return logits;
        }
        let seen = BTreeSet::from_iter(self.seen.iter().rev().take(self.reach).copied());
        let seen = TensorData::from(&Vec::from_iter(seen)[..]);
        let (seen, logits) =
            (Tensor::<1, Int>::from_data(seen, &logits.device()), logits.cast(DType::F32));
        let own = logits.clone().select(1, seen.clone());
        let lowered =
            (own.clone() / self.factor).mask_where(own.clone().lower_elem(0.0), own * self.factor);
        logits.select_assign(1, seen, lowered, IndexingUpdateOp::Assign)
    }
}
