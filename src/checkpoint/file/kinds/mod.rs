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
mod mlx;
mod modelopt;
mod parts;
mod reader;
mod settings;
pub mod written;

use indexmap::IndexMap;

use self::parts::Parts;
pub use self::reader::Reader;
use self::settings::Settings;
use super::assembly::{Assembly, Outcome, Refusal, damaged};
use super::foreign::may_be_codes;
use super::{Checkpoint, Entry};
use crate::Result;

const KINDS: [Kind; 8] = [
    gptq::KIND,
    awq::KIND,
    compressed::KIND,
    fp8::KIND,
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
    read: fn(&Settings, &mut Parts<'_>) -> Outcome<Assembly>,
}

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
        self.side_files.extend(files);
        let method = settings.method();
        let Some(kind) = KINDS.iter().find(|kind| kind.methods.contains(&&*method)) else {
            return Ok(());
        };
        let mut layers: IndexMap<_, Vec<_>> = IndexMap::new();
        for entry in &self.entries {
            if let Some(weight) = kind.weight_of(entry) {
                layers.entry(weight).or_default().push(entry.name.clone());
            }
        }
        let mut companions = Vec::new();
        for (name, marks) in layers {
            let mut parts = Parts::new(self, &name);
            match (kind.read)(&settings, &mut parts).and_then(|found| parts.finish(found)) {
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
