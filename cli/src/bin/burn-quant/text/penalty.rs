//! What `generation_config.json` does to the logits beside ending an answer, as transformers has it.

use anyhow::{Context, Result, bail};
use burn::tensor::{Bool, DType, Tensor, TensorData};
use burn_quant_cli::files::ModelFiles;
use serde_json::{Value, json};

/// Makes the tokens of the prompt and the answer less likely to come again.
pub struct Penalty {
    factor: f64,
    seen: Vec<bool>,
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
    pub fn read(files: &ModelFiles, vocabulary: usize) -> Result<Self> {
        let settings = match files.gguf() {
            Some(_) => Value::Null,
            None => files.optional_json("generation_config.json")?,
        };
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
        Ok(Self { factor, seen: vec![false; if factor == 1.0 { 0 } else { vocabulary }] })
    }

    pub fn note(&mut self, token: u32) {
        self.seen.get_mut(token as usize).into_iter().for_each(|seen| *seen = true);
    }

    /// For `[1, vocab_size]` logits.
    pub fn apply(&self, logits: Tensor<2>) -> Tensor<2> {
        if self.seen.is_empty() {
            return logits;
        }
        let logits = logits.cast(DType::F32);
        let seen = TensorData::new(self.seen.clone(), logits.dims());
        let seen = Tensor::<2, Bool>::from_data(seen, &logits.device());
        let is_negative = logits.clone().lower_elem(0.0);
        let lowered =
            (logits.clone() / self.factor).mask_where(is_negative, logits.clone() * self.factor);
        logits.mask_where(seen, lowered)
    }
}
