//! Other tools' quantized layers, each of which is several tensors and a folder's config.
//!
//! A [`Kind`] finds a layer's tensors, checks them, and describes them as an [`Assembly`]. One
//! [`Reader`] then gives any of them in a format of this crate, with every code and scale kept.

mod awq;
mod compressed;
mod fp8;
mod gpt_oss;
mod gptq;
mod int8;
mod keys;
mod mlx;
mod modelopt;
mod parts;
mod reader;
mod rules;
mod settings;
pub mod written;

use std::collections::BTreeSet;

use indexmap::IndexMap;

use self::parts::Parts;
pub use self::reader::Reader;
use self::rules::Rules;
use self::settings::Settings;
use super::assembly::{Assembly, Outcome, Refusal, damaged};
use super::foreign::may_be_codes;
use super::{Checkpoint, Entry};
use crate::Result;

const KINDS: [Kind; 9] = [
    gptq::KIND,
    awq::KIND,
    compressed::KIND,
    fp8::KIND,
    fp8::MISTRAL,
    modelopt::KIND,
    int8::KIND,
    mlx::KIND,
    gpt_oss::KIND,
];

struct Kind {
    /// What a config's `quant_method` calls it.
    methods: &'static [&'static str],
    /// The tensors that show a layer to be of this kind: how a name ends, how that of the float
    /// weight ends instead, and the type that it must have, if any.
    marks: &'static [(&'static str, &'static str, Option<&'static str>)],
    /// Checks the config once, and gives what finds the settings of each layer.
    prepare: fn(&Settings) -> Outcome<Config>,
    read: fn(&Settings, &mut Parts<'_>) -> Outcome<Assembly>,
}

/// Gives the settings of the layer at a path.
type Config = Box<dyn Fn(&str) -> Outcome<Settings>>;

/// The first rule for a layer changes the `usual` settings.
fn overriding(usual: Settings, rules: Rules<Settings>) -> Config {
    Box::new(move |path| {
        Ok(usual.clone().overridden_by(rules.first(path)?.cloned().unwrap_or_default()))
    })
}

/// For a config with these keys, which are the same for all layers.
fn uniform(settings: &Settings, keys: &[&str]) -> Outcome<Config> {
    settings.check_keys(keys)?;
    let settings = settings.clone();
    Ok(Box::new(move |_| Ok(settings.clone())))
}

/// How a tool rounds the KV cache and attention, which [`KvFormat`](crate::transformer::KvFormat) decides here.
const FOR_ATTENTION: [&str; 9] = [
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
    ".q_zero_point",
    ".kv_fake_quantizer.qscale_act",
];

impl Kind {
    fn weight_of(&self, entry: &Entry) -> Option<String> {
        self.marks.iter().find_map(|(ending, float_ending, dtype)| {
            let stem = entry.name.strip_suffix(ending)?;
            let is_of_type = |name| entry.stored.to_string() == name && may_be_codes(entry);
            dtype.is_none_or(is_of_type).then(|| format!("{stem}{float_ending}"))
        })
    }
}

impl Checkpoint {
    /// Lists each layer that the config of `folder` describes as one entry, under its float name.
    pub(super) fn join_kinds(&mut self, folder: Option<&std::path::Path>) -> Result<()> {
        if !self.entries.iter().any(may_be_codes) {
            return Ok(());
        }
        let (settings, files) = Settings::find(folder, self.metadata())?;
        self.side_files.extend(files.into_iter().map(Into::into));
        let method = settings.method();
        for kind in KINDS.iter().filter(|kind| kind.methods.contains(&&*method)) {
            self.join_kind(kind, &settings, &method)?;
        }
        Ok(())
    }

    fn join_kind(&mut self, kind: &Kind, settings: &Settings, method: &str) -> Result<()> {
        let mut layers: IndexMap<_, Vec<_>> = IndexMap::new();
        for entry in &self.entries {
            if let Some(weight) = kind.weight_of(entry) {
                layers.entry(weight).or_default().push(entry.name.clone());
            }
        }
        if layers.is_empty() {
            return Ok(());
        }
        let is_for_attention =
            |name: &str| FOR_ATTENTION.iter().any(|ending| name.ends_with(ending));
        let all = || self.entries.iter().map(|entry| &entry.name).enumerate();
        let mut companions = Vec::from_iter(
            all().filter(|(_, name)| is_for_attention(name)).map(|(index, _)| index),
        );
        let names = BTreeSet::from_iter(
            all().map(|(_, name)| name.clone()).filter(|name| !is_for_attention(name)),
        );
        let config = (kind.prepare)(settings);
        for (name, marks) in layers {
            let mut parts = Parts::new(self, &name);
            let own =
                config.as_ref().map_err(Refusal::clone).and_then(|config| config(parts.path()));
            let found = own.and_then(|own| (kind.read)(&own, &mut parts));
            match found.and_then(|found| parts.finish(found, &names)) {
                Ok((assembly, entry, indices)) => {
                    self.entries[indices[0]] = entry;
                    self.assemblies.insert(name, assembly);
                    companions.extend(&indices[1..]);
                }
                Err(Refusal::Unread(variant)) => {
                    let why = format!("{method} with {variant}, which this release cannot read");
                    let names = marks.into_iter().chain([name]);
                    self.foreign.extend(names.map(|name| (name, why.clone())));
                }
                Err(Refusal::Damaged(error)) => return Err(error.in_tensor(&name)),
            }
        }
        self.forget(&companions);
        Ok(())
    }
}
