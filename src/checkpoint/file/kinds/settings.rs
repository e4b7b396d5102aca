//! The quantization config of a model's folder.

use std::path::Path;

use ciborium::Value;
use indexmap::IndexMap;
use regex::Regex;
use serde::de::DeserializeOwned;

use super::keys::is_harmless;
use super::written::CONFIG_KEY;
use super::{Outcome, Refusal, damaged};
use crate::Result;
use crate::checkpoint::file::Metadata;
use crate::checkpoint::file::handle::Handle;

const MAX_BYTES: u64 = 100 << 20;

/// The files beside `config.json` in which tools keep theirs, each with the method that it implies.
const SIDE_FILES: [(&str, &str); 3] = [
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
    ("hf_quant_config.json", "modelopt"),
];

/// A JSON object in which null counts as absent. Unlike serde_json's, these values keep the order of their keys.
#[derive(Clone, Default, serde::Deserialize)]
pub struct Settings(IndexMap<String, Value>);

/// AutoAWQ's names for two keys.
const ALIASES: [(&str, &str); 2] = [("w_bit", "bits"), ("q_group_size", "group_size")];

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
                let mut all = side.with_usual_names().overridden_by(settings.unwrap_or_default());
                all.0.entry("quant_method".to_owned()).or_insert(method.into());
                settings = Some(all);
            }
        }
        let written =
            || serde_json::from_slice(metadata.get(CONFIG_KEY)?.as_str()?.as_bytes()).ok();
        Ok((settings.or_else(written).unwrap_or_default().with_usual_names(), files))
    }

    fn with_usual_names(mut self) -> Self {
        for (alias, name) in ALIASES {
            if let Some(value) = self.0.shift_remove(alias) {
                self.0.entry(name.to_owned()).or_insert(value);
            }
        }
        self
    }

    /// In lower case. MLX names none, and nor did bitsandbytes at first.
    pub fn method(&self) -> String {
        let text = |key| self.value(key).and_then(Value::as_text);
        match text("quant_method") {
            // It writes another tool's layout.
            Some(method) if method.replace('_', "-").contains("auto-round") => {
                let layout = text("packing_format").or(text("backend")).unwrap_or_default();
                if layout.contains("awq") { "awq" } else { "gptq" }.to_owned()
            }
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

    pub fn without(mut self, keys: &[&str]) -> Self {
        self.0.retain(|key, _| !keys.contains(&key.as_str()));
        self
    }

    pub fn only(&self, key: &str) -> Self {
        Self(self.value(key).map(|value| (key.to_owned(), value.clone())).into_iter().collect())
    }

    /// Refuses a key that is turned on, unless it is one of those that are `read`, or harmless.
    pub(super) fn check_keys(&self, read: &[&str]) -> Outcome<()> {
        let is_on = |value: &Value| match value {
            Value::Null | Value::Bool(false) => false,
            Value::Array(all) => !all.is_empty(),
            Value::Map(all) => !all.is_empty(),
            _ => true,
        };
        let is_unknown = |key: &str| !read.contains(&key) && !is_harmless(key);
        match self.0.iter().find(|(key, value)| is_on(value) && is_unknown(key)) {
            Some((key, _)) => Err(Refusal::Unread(format!("the setting {key:?}"))),
            None => Ok(()),
        }
    }

    /// The same without what stands under the names of layers, which is objects or `true`.
    pub fn without_layers(&self) -> Self {
        let own = self.0.iter().filter(|(_, value)| !value.is_map() && !value.is_bool());
        Self(own.map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// The object under `key`, unless it is empty.
    pub fn object(&self, key: &str) -> Option<Self> {
        self.value(key)?.deserialized::<Self>().ok().filter(|object| !object.0.is_empty())
    }

    /// The objects in the object under `key`, each with its own key, in the file's order.
    pub fn objects(&self, key: &str) -> impl Iterator<Item = (&str, Self)> {
        let all = self.value(key).and_then(Value::as_map).into_iter().flatten();
        all.filter_map(|(key, value)| Some((key.as_text()?, value.deserialized().ok()?)))
    }

    pub(super) fn optional<T: DeserializeOwned>(&self, key: &str) -> Outcome<Option<T>> {
        self.value(key).map(Value::deserialized).transpose().map_err(|error| {
            let ciborium::value::Error::Custom(error) = error;
            damaged(format!("the config's {key} cannot be used: {error}"))
        })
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
