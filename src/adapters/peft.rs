//! Adapters as the PEFT library saves them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use burn::module::Param;
use burn::tensor::{DType, Tensor};
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, Entry, Writer, write_whole};
use crate::nn::walk::join;
use crate::nn::{Adapter, FACTORS, Weight};
use crate::{Error, Format, Result};

const CONFIG: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";

fn names(path: &str) -> [String; 2] {
    FACTORS.map(|factor| format!("{}.{factor}.weight", join("base_model.model", path)))
}

pub fn save(weights: &[(String, Weight)], folder: &Path) -> Result<()> {
    let adapters: Vec<_> = weights
        .iter()
        .filter_map(|(path, weight)| Some((path, weight.adapter.as_ref()?)))
        .collect();
    let Some(&(_, first)) = adapters.first() else {
        return Err(Error::InvalidData("the module has no adapters to save".to_owned()));
    };
    let exceptions = |of: fn(&Adapter) -> Value| -> BTreeMap<_, _> {
        adapters
            .iter()
            .map(|(path, adapter)| (path, of(adapter)))
            .filter(|(_, value)| *value != of(first))
            .collect()
    };
    let config = json!({
        "peft_type": "LORA",
        "r": first.rank(),
        "lora_alpha": first.alpha,
        "rank_pattern": exceptions(|adapter| adapter.rank().into()),
        "alpha_pattern": exceptions(|adapter| adapter.alpha.into()),
        "target_modules": Vec::from_iter(adapters.iter().map(|(path, _)| path)),
    });

    let factors = || {
        adapters.iter().flat_map(|(path, adapter)| names(path).into_iter().zip(&adapter.factors))
    };
    let entries =
        factors().map(|(name, factor)| Entry::new(name, factor.lazy_shape().to_vec(), Format::F32));
    fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
    let mut writer = Writer::safetensors(folder.join(TENSORS), entries.collect())?;
    for (_, factor) in factors() {
        writer.write(factor.val().cast(DType::F32).into_data().as_bytes())?;
    }
    writer.finish()?;
    write_whole(&folder.join(CONFIG), format!("{config:#}\n").as_bytes())
}

pub struct Saved {
    config: Value,
    tensors: Checkpoint,
    left: BTreeSet<String>,
}

impl Saved {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        let text = fs::read_to_string(&path).map_err(|error| Error::file(&path, error))?;
        let config: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| Error::file(&path, error))?;
        if config["peft_type"] != "LORA"
            || config["use_dora"] == true
            || !config["lora_alpha"].is_number()
        {
            return Err(Error::file(&path, "it does not describe plain LoRA with a lora_alpha"));
        }
        let tensors = Checkpoint::open(folder.join(TENSORS))?;
        Ok(Self {
            config,
            left: tensors.tensors().iter().map(|info| info.name.clone()).collect(),
            tensors,
        })
    }

    /// The layer's adapter, if there is one.
    pub fn take(&mut self, path: &str, weight: &Weight) -> Result<Option<Adapter>> {
        let names = names(path);
        if !super::takes_adapter(weight) || !names.iter().any(|name| self.left.contains(name)) {
            return Ok(None);
        }
        let (a, b) = (self.tensors.read_floats(&names[0])?, self.tensors.read_floats(&names[1])?);
        let ([outputs, inputs], rank) = (weight.dims(), a.shape().first().copied().unwrap_or(0));
        if rank == 0 || a.shape()[..] != [rank, inputs] || b.shape()[..] != [outputs, rank] {
            return Err(Error::Checkpoint(format!(
                "its factors are {:?} and {:?}, and its weight is {:?}",
                &a.shape()[..],
                &b.shape()[..],
                weight.dims()
            )));
        }
        if ![&a, &b].iter().all(|factor| factor.iter::<f32>().all(f32::is_finite)) {
            return Err(Error::Checkpoint("its adapter holds a NaN or an infinity".to_owned()));
        }
        self.left.retain(|name| !names.contains(name));

        // PEFT matches each key as a pattern against the end of a path.
        let matches = |key: &str| {
            crate::policy::Pattern::new(&format!(r"(^|\.)({key})$"))
                .is_ok_and(|pattern| pattern.matches(path))
        };
        let exception = self.config["alpha_pattern"]
            .as_object()
            .and_then(|all| all.iter().find(|(key, _)| matches(key)));
        let alpha = exception.map_or(&self.config["lora_alpha"], |(_, alpha)| alpha);
        let alpha =
            alpha.as_f64().ok_or_else(|| Error::Checkpoint(format!("its alpha is {alpha}")))?;
        let stabilized = if self.config["use_rslora"] == true { (rank as f64).sqrt() } else { 1.0 };
        Ok(Some(Adapter {
            factors: [a, b]
                .map(|data| Param::from_tensor(Tensor::from_data(data, &weight.device()))),
            alpha: alpha * stabilized,
        }))
    }

    pub fn finish(self) -> Result<()> {
        match self.left.first() {
            Some(name) => Err(Error::Checkpoint(format!(
                "{name:?} fits no linear layer of the module, and would be dropped"
            ))),
            None => Ok(()),
        }
    }
}
