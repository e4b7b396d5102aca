//! PEFT's `adapter_config.json`.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::nn::Adapter;
use crate::policy::Pattern;
use crate::{Error, Result};

/// Options that only bear on training, or whose effect is a tensor, which is then judged by itself.
const HARMLESS: &str = "peft_version task_type auto_mapping base_model_name_or_path revision \
    inference_mode runtime_config lora_dropout fan_in_fan_out bias modules_to_save ensure_weight_tying \
    layers_pattern megatron_core qalora_group_size velora_config loftq_config eva_config corda_config \
    astra_config lora_ga_config";

/// The others, such as PiSSA, take something out of the base weight whenever PEFT loads them.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "nora", "mica"];

#[derive(Deserialize)]
struct Written {
    peft_type: String,
    r: Option<f64>,
    lora_alpha: f64,
    rank_pattern: Option<IndexMap<String, f64>>,
    alpha_pattern: Option<IndexMap<String, f64>>,
    use_rslora: Option<bool>,
    target_modules: Option<OneOrMany<String>>,
    exclude_modules: Option<OneOrMany<String>>,
    layers_to_transform: Option<OneOrMany<usize>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, bound = "T: Deserialize<'de> + Eq + core::hash::Hash")]
enum OneOrMany<T> {
    One(T),
    Many(HashSet<T>),
}

/// Layers, by the ends of their paths or by a pattern for the whole.
enum Layers {
    Ends(HashSet<String>),
    Pattern(Pattern),
}

impl Layers {
    /// `None` where only the tensors can tell, as for a pattern with Python's look-around.
    fn new(written: OneOrMany<String>) -> Option<Self> {
        match written {
            OneOrMany::Many(ends) => Some(Self::Ends(ends)),
            OneOrMany::One(pattern) if pattern.is_empty() || pattern == "all-linear" => None,
            OneOrMany::One(pattern) => {
                Pattern::new(&format!("^(?:{pattern})$")).ok().map(Self::Pattern)
            }
        }
    }

    fn has(&self, path: &str) -> bool {
        let mut ends = path.match_indices('.').map(|(at, _)| &path[at + 1..]).chain([path]);
        match self {
            Self::Ends(known) => ends.any(|end| known.contains(end)),
            Self::Pattern(pattern) => pattern.matches(path),
        }
    }
}

/// A `rank_pattern` or an `alpha_pattern`: numbers by keys, of which the first that matches counts.
#[derive(Default)]
struct Exceptions {
    /// With each key's place in the file.
    whole_paths: HashMap<String, (usize, f64)>,
    patterns: Vec<(usize, Pattern, f64)>,
}

/// The key that PEFT matches with this path and no other.
fn key_for(path: &str) -> String {
    format!("^{}", regex::escape(path))
}

impl Exceptions {
    fn new(written: Option<IndexMap<String, f64>>, keys_are_paths: bool) -> Result<Self> {
        let mut this = Self::default();
        for (place, (key, number)) in written.into_iter().flatten().enumerate() {
            let path = key.replace(['^', '\\'], "");
            if keys_are_paths || key == key_for(&path) {
                this.whole_paths.insert(path, (place, number));
            } else {
                // Alone first, so that an error shows the key as it was written.
                Pattern::new(&key)?;
                this.patterns.push((place, Pattern::new(&format!(r"(?:^|\.)(?:{key})$"))?, number));
            }
        }
        Ok(this)
    }

    fn get(&self, path: &str) -> Option<f64> {
        let whole = self.whole_paths.get(path);
        let earlier =
            self.patterns.iter().take_while(|one| whole.is_none_or(|whole| one.0 < whole.0));
        let mut matching = earlier.filter(|(_, pattern, _)| pattern.matches(path));
        matching.next().map(|one| one.2).or(whole.map(|whole| whole.1))
    }
}

pub struct Options {
    rank: Option<f64>,
    alpha: f64,
    ranks: Exceptions,
    alphas: Exceptions,
    stabilized: bool,
    targets: Option<Layers>,
    excluded: Option<Layers>,
    blocks: HashSet<usize>,
}

fn changes_nothing(key: &str, value: &Value) -> bool {
    let is_off = [json!(null), json!(false), json!([]), json!({})].contains(value);
    let is_plain = |value: &Value| value == true || PLAIN_STARTS.iter().any(|start| value == start);
    is_off
        || key == "init_lora_weights" && is_plain(value)
        || HARMLESS.split(' ').any(|known| known == key)
}

impl Options {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(|error| Error::io(path, error))?;
        let refuse =
            |problem| Error::file(path, format!("it does not describe plain LoRA: {problem}"));
        let written: Written =
            serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
                .map_err(|error| refuse(error.to_string()))?;
        if written.peft_type != "LORA" {
            return Err(refuse(format!("its peft_type is {:?}", written.peft_type)));
        }
        if let Some((key, value)) =
            written.others.iter().find(|(key, value)| !changes_nothing(key, value))
        {
            return Err(refuse(format!("its {} is {value}", key.escape_debug())));
        }
        // Release 0.1.0 wrote these keys and no others, with whole paths where PEFT sees patterns.
        let keys_are_paths = match &written {
            Written {
                rank_pattern: Some(ranks),
                alpha_pattern: Some(alphas),
                target_modules: Some(OneOrMany::Many(paths)),
                use_rslora: None,
                others,
                ..
            } => {
                others.is_empty()
                    && ranks.keys().chain(alphas.keys()).all(|key| paths.contains(key))
            }
            _ => false,
        };
        Self::of(written, keys_are_paths, path)
    }

    fn of(written: Written, keys_are_paths: bool, path: &Path) -> Result<Self> {
        let exceptions = |name: &str, written| {
            Exceptions::new(written, keys_are_paths)
                .map_err(|error| Error::file(path, format!("in its {name}, {error}")))
        };
        Ok(Self {
            rank: written.r,
            alpha: written.lora_alpha,
            ranks: exceptions("rank_pattern", written.rank_pattern)?,
            alphas: exceptions("alpha_pattern", written.alpha_pattern)?,
            stabilized: written.use_rslora == Some(true),
            targets: written.target_modules.and_then(Layers::new),
            excluded: written.exclude_modules.and_then(Layers::new),
            blocks: match written.layers_to_transform {
                Some(OneOrMany::One(block)) => [block].into(),
                Some(OneOrMany::Many(blocks)) => blocks,
                None => HashSet::new(),
            },
        })
    }

    /// The alpha of a layer whose factors have this rank, unless the options contradict them.
    pub fn alpha(&self, path: &str, rank: usize) -> Result<f64> {
        let refuse = |problem: String| Err(Error::Checkpoint(problem));
        let mut numbers = path.split('.').filter_map(|part| part.parse().ok()).peekable();
        let in_blocks = self.blocks.is_empty()
            || numbers.peek().is_none()
            || numbers.any(|block| self.blocks.contains(&block));
        if !in_blocks
            || self.targets.as_ref().is_some_and(|layers| !layers.has(path))
            || self.excluded.as_ref().is_some_and(|layers| layers.has(path))
        {
            let keys = "target_modules, exclude_modules or layers_to_transform";
            return refuse(format!("it has factors, but {keys} leaves it out"));
        }
        if let Some(stated) =
            self.ranks.get(path).or(self.rank).filter(|&stated| stated != rank as f64)
        {
            return refuse(format!(
                "its factors have rank {rank}, but r or rank_pattern says {stated}"
            ));
        }
        let alpha = self.alphas.get(path).unwrap_or(self.alpha);
        Ok(if self.stabilized { alpha * (rank as f64).sqrt() } else { alpha })
    }

    /// The file for these adapters, of which there is at least one.
    pub fn text_for(adapters: &[(&str, &Adapter)]) -> String {
        let first = adapters[0].1;
        let exceptions = |of: fn(&Adapter) -> Value| -> Map<_, _> {
            let differing = adapters.iter().filter(|(_, adapter)| of(adapter) != of(first));
            differing.map(|(path, adapter)| (key_for(path), of(adapter))).collect()
        };
        let options = json!({
            "peft_type": "LORA",
            "r": first.rank(),
            "lora_alpha": first.alpha,
            "rank_pattern": exceptions(|adapter| adapter.rank().into()),
            "alpha_pattern": exceptions(|adapter| adapter.alpha.into()),
            "target_modules": Vec::from_iter(adapters.iter().map(|(path, _)| path)),
        });
        format!("{options:#}\n")
    }
}
