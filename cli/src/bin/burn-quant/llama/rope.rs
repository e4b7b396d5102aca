//! The frequencies of the rotary encoding.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use burn_quant::checkpoint;
use serde_json::Value;

#[derive(Clone, Debug, Default)]
pub struct Rope {
    theta: f32,
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug, Default)]
enum Scaling {
    #[default]
    None,
    Linear {
        factor: f32,
    },
    /// Pairs that turn less than `low` times in the first `context` are slowed, and those over `high` are not.
    Llama3 {
        factor: f32,
        low: f32,
        high: f32,
        context: f32,
    },
}

impl Rope {
    /// Reads a `config.json` as transformers does.
    pub fn of(config: &Value, context: usize) -> Result<Self> {
        let is_given =
            |value: &&Value| value.as_object().map_or(!value.is_null(), |keys| !keys.is_empty());
        let own =
            Some(&config["rope_scaling"]).filter(is_given).unwrap_or(&config["rope_parameters"]);
        ensure!(
            own.as_object().map_or(own.is_null(), |keys| !keys.values().any(Value::is_object)),
            "its rope_scaling or rope_parameters is not one set of settings for all layers"
        );
        let positive = |key: &str, places: &[&Value]| {
            let value = places.iter().map(|place| &place[key]).find(|value| !value.is_null());
            let number = |value: &Value| {
                value
                    .as_f64()
                    .map(|number| number as f32)
                    .filter(|number| number.is_normal() && *number > 0.0)
            };
            value
                .map(|value| {
                    number(value).with_context(|| {
                        format!("its RoPE setting {key} is {value}, which is no positive number")
                    })
                })
                .transpose()
        };
        let needed =
            |key| positive(key, &[own])?.with_context(|| format!("its RoPE scaling has no {key}"));

        if let Some(part) =
            positive("partial_rotary_factor", &[own, config])?.filter(|&part| part != 1.0)
        {
            bail!("its partial_rotary_factor is {part}, and burn-quant turns whole heads");
        }
        let scaling = match own["rope_type"].as_str().or(own["type"].as_str()).unwrap_or("default")
        {
            "default" => Scaling::None,
            "linear" => Scaling::Linear { factor: needed("factor")? },
            "llama3" => {
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                ensure!(low <= high, "its low_freq_factor is above its high_freq_factor");
                let first = positive("original_max_position_embeddings", &[config, own])?;
                Scaling::Llama3 {
                    factor: needed("factor")?,
                    low,
                    high,
                    context: first.unwrap_or(context as f32),
                }
            }
            other => bail!("it asks for {other} RoPE scaling, which burn-quant lacks"),
        };
        Ok(Self { theta: positive("rope_theta", &[own, config])?.unwrap_or(10_000.0), scaling })
    }

    /// What a GGUF file says of it, by keys below the architecture's name.
    pub fn metadata(&self) -> Vec<(&'static str, checkpoint::Value)> {
        let mut keys = vec![("rope.freq_base", checkpoint::Value::F32(self.theta))];
        if let Scaling::Linear { factor } = self.scaling {
            keys.push(("rope.scaling.type", checkpoint::Value::String("linear".to_owned())));
            keys.push(("rope.scaling.factor", checkpoint::Value::F32(factor)));
        }
        keys
    }

    /// What each pair's frequency is divided by, for a scaling that GGUF holds as a tensor.
    pub fn divisors(&self, pairs: usize) -> Option<Vec<f32>> {
        matches!(self.scaling, Scaling::Llama3 { .. }).then(|| {
            let plain = Self { scaling: Scaling::None, ..*self }.frequencies(pairs);
            plain
                .iter()
                .zip(self.frequencies(pairs))
                .map(|(plain, scaled)| plain / scaled)
                .collect()
        })
    }

    /// The angle by which each pair of a head turns from one position to the next.
    pub fn frequencies(&self, pairs: usize) -> Vec<f32> {
        let scaled = |frequency: f32| match self.scaling {
            Scaling::None => frequency,
            Scaling::Linear { factor } => frequency / factor,
            Scaling::Llama3 { factor, low, high, context } => {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        };
        (0..pairs).map(|pair| scaled(self.theta.powf(-(pair as f32) / pairs as f32))).collect()
    }
}
