//! The quantization config of a model's folder.

use std::path::Path;

use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::written::CONFIG_KEY;
use super::{Outcome, Refusal, damaged};
use crate::Result;
use crate::checkpoint::file::Metadata;
use crate::checkpoint::file::handle::Handle;

const MAX_BYTES: u64 = 100 << 20;

/// The files beside `config.json` in which tools keep theirs, each with the method that it implies.
const SIDE_FILES: [(&str, &str); 2] =
    [("quantize_config.json", "gptq"), ("hf_quant_config.json", "modelopt")];

/// A JSON object in which null counts as absent.
#[derive(Clone, Default, serde::Deserialize)]
pub struct Settings(Map<String, Value>);

fn read(path: &Path, files: &mut Vec<Handle>) -> Result<Option<Settings>> {
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    let file = Handle::open(path)?;
    if file.len > MAX_BYTES {
        let len = file.len;
        return Err(file.refuse(format!("it has {len} bytes, and a config's limit is {MAX_BYTES}")));
    }
    let text = String::from_utf8(file.read_some(0, file.len as usize)?);
    let text = text.map_err(|error| file.refuse(error))?;
    // Python writes numbers that JSON does not have.
    let endless = Regex::new(r"([:,\[]\s*)(-?Infinity|NaN)\b").expect("the pattern is valid");
    let text = endless.replace_all(text.trim_start_matches('\u{feff}'), "${1}null");
    let settings = serde_json::from_slice(text.as_bytes())
        .map_err(|error| file.refuse(format!("it is no JSON object: {error}")))?;
    files.push(file);
    Ok(Some(settings))
}

impl Settings {
    /// Those of a folder or else of a file's metadata, with the files that were read.
    pub fn find(folder: Option<&Path>, metadata: &Metadata) -> Result<(Self, Vec<Handle>)> {
        let mut files = Vec::new();
        let mut read =
            |name| folder.map_or(Ok(None), |folder| read(&folder.join(name), &mut files));
        let model = read("config.json")?.unwrap_or_default();
        // MLX leaves its source's config beside its own, and a model of two parts may nest one.
        let keys = ["quantization", "quantization_config", "compression_config"];
        let own = |model: &Self| keys.into_iter().find_map(|key| model.object(key));
        let mut settings = own(&model).or_else(|| own(&model.object("text_config")?));
        for (name, method) in SIDE_FILES {
            if settings.as_ref().is_none_or(|settings| settings.method() == method)
                && let Some(side) = read(name)?
            {
                let side = side.object("quantization").unwrap_or(side);
                let mut all = side.overridden_by(settings.unwrap_or_default());
                all.0.entry("quant_method").or_insert(method.into());
                settings = Some(all);
            }
        }
        let written =
            || serde_json::from_slice(metadata.get(CONFIG_KEY)?.as_str()?.as_bytes()).ok();
        Ok((settings.or_else(written).unwrap_or_default(), files))
    }

    /// In lower case. MLX names none, and nor did bitsandbytes at first.
    pub fn method(&self) -> String {
        match self.value("quant_method").and_then(Value::as_str) {
            Some(method) => method.to_ascii_lowercase(),
            None if self.value("load_in_8bit").is_some() => "bitsandbytes".to_owned(),
            None if self.value("quant_algo").is_some() => "modelopt".to_owned(),
            None if self.value("group_size").is_some() => "mlx".to_owned(),
            None => String::new(),
        }
    }

    pub fn overridden_by(mut self, other: Self) -> Self {
        self.0.extend(other.0.into_iter().filter(|(_, value)| !value.is_null()));
        self
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// The object under `key`, unless it is empty.
    pub fn object(&self, key: &str) -> Option<Self> {
        self.value(key)?.as_object().filter(|keys| !keys.is_empty()).cloned().map(Self)
    }

    /// The objects in the object under `key`, each with its own key.
    pub fn objects(&self, key: &str) -> impl Iterator<Item = (&str, Self)> {
        let all = self.value(key).and_then(Value::as_object).into_iter().flatten();
        all.filter_map(|(key, value)| Some((key.as_str(), Self(value.as_object()?.clone()))))
    }

    pub(super) fn optional<T: DeserializeOwned>(&self, key: &str) -> Outcome<Option<T>> {
        let parsed = self.value(key).map(T::deserialize).transpose();
        parsed.map_err(|error| damaged(format!("the config's {key} cannot be used: {error}")))
    }

    pub(super) fn required<T: DeserializeOwned>(&self, key: &str) -> Outcome<T> {
        self.optional(key)?.ok_or_else(|| damaged(format!("the config has no {key}")))
    }

    /// The text under `key` in lower case, if it is one of those that are read.
    pub(super) fn choice(&self, key: &str, known: &[&str]) -> Outcome<Option<String>> {
        match self.optional::<String>(key)? {
            Some(text) if !known.contains(&&*text.to_ascii_lowercase()) => {
                Err(Refusal::Unread(format!("the {key} {text:?}")))
            }
            text => Ok(text.map(|text| text.to_ascii_lowercase())),
        }
    }

    /// The inputs that share a scale, unless a whole row does.
    pub(super) fn group(&self) -> Outcome<Option<usize>> {
        match self.required::<i64>("group_size")? {
            -1 => Ok(None),
            len @ 2.. => Ok(usize::try_from(len).ok()),
            len => Err(damaged(format!("the config's group_size is {len}"))),
        }
    }
}

/// Whether a pattern matches from the start of a layer's path, as in Python's `re.match`.
pub(super) fn matches(pattern: &str, path: &str) -> Outcome<bool> {
    let unread = |_| Refusal::Unread(format!("the pattern {pattern:?}"));
    Ok(Regex::new(&format!("^(?:{pattern})")).map_err(unread)?.is_match(path))
}
