//! Gives a checkpoint's tensors the names and shapes that a module's parameters have.

use std::collections::HashSet;

use super::route::Route;
use super::slots::Slot;
use super::{LeftOut, Loader, Transform};
use crate::checkpoint::file::Checkpoint;
use crate::nn::join;
use crate::policy::Pattern;
use crate::{Error, Result};

/// A tensor under its new name, on its way to a slot.
#[derive(Clone)]
pub struct Candidate {
    pub source: usize,
    pub name: String,
    pub transforms: Vec<Transform>,
    pub route: Route,
}

impl Candidate {
    /// Of a split it takes the `part` with this index.
    pub fn then(mut self, transform: &Transform, part: usize) -> Result<Self> {
        self.transforms.push(transform.clone());
        self.route.then(transform, part).map_err(|error| error.in_tensor(&self.name))?;
        Ok(self)
    }

    /// What a transform makes of it, which is several if that is a split.
    fn transformed(self, pattern: &Pattern, transform: &Transform) -> Result<Vec<Self>> {
        let renamed = |new: &String| pattern.0.replace(&self.name, new).into_owned();
        let names = match transform {
            Transform::SplitQueryGate { gate, .. } => vec![self.name.clone(), renamed(gate)],
            Transform::Split { parts, .. } if !parts.is_empty() => {
                parts.iter().map(|(name, _)| renamed(name)).collect()
            }
            _ => vec![self.name.clone()],
        };
        let part = |(part, name)| Ok(Self { name, ..self.clone().then(transform, part)? });
        names.into_iter().enumerate().map(part).collect()
    }

    /// Itself or, if the module has its values in a list of experts, what each of those takes.
    fn among_experts(self, slots: &HashSet<&str>) -> Result<Vec<Self>> {
        if slots.contains(&*self.name) {
            return Ok(vec![self]);
        }
        let mut words = Vec::from_iter(self.name.split('.'));
        if let [.., number, layer, _] = &mut words[..]
            && number.parse::<usize>().is_ok()
        {
            core::mem::swap(number, layer);
            if let Some(&name) = slots.get(&*words.join(".")) {
                return Ok(vec![Self { name: name.to_owned(), ..self }]);
            }
        }
        let (experts, part) = match self.route.shape()[..] {
            [experts, _, _] => (experts, "weight"),
            [experts, _] if self.name.ends_with("bias") => (experts, "bias"),
            _ => return Ok(vec![self]),
        };
        let path = self.name.strip_suffix(part).unwrap_or(&self.name).trim_end_matches(['.', '_']);
        let name = |expert: usize| join(path, &format!("{expert}.{part}"));
        match (0..).take_while(|&expert| slots.contains(&*name(expert))).count() {
            0 => Ok(vec![self]),
            wanted if wanted != experts => {
                let problem = format!("it has {experts} experts, and {path:?} takes {wanted}");
                Err(Error::InvalidData(problem).in_tensor(&self.name))
            }
            _ => {
                let one = |expert| self.clone().then(&Transform::Select(expert), 0);
                (0..experts).map(|expert| Ok(Self { name: name(expert), ..one(expert)? })).collect()
            }
        }
    }
}

impl Loader {
    /// Skips, renames and transforms.
    pub(super) fn candidates(
        &self,
        checkpoint: &Checkpoint,
        slots: &[Slot],
    ) -> Result<(Vec<Candidate>, Vec<LeftOut>)> {
        let compile = |rules: &[(String, String)]| {
            rules
                .iter()
                .map(|(pattern, text)| Ok((Pattern::new(pattern)?, text.clone())))
                .collect::<Result<Vec<_>>>()
        };
        let (skips, renames) = (compile(&self.skips)?, compile(&self.renames)?);
        let (mut candidates, mut left_out) = (Vec::new(), Vec::new());
        for (source, entry) in checkpoint.entries.iter().enumerate() {
            if let Some((_, reason)) =
                skips.iter().find(|(pattern, _)| pattern.matches(&entry.name))
            {
                left_out.push(LeftOut { name: entry.name.clone(), reason: reason.clone() });
                continue;
            }
            let name = renames.iter().fold(entry.name.clone(), |name, (pattern, new)| {
                pattern.0.replace_all(&name, new).into_owned()
            });
            candidates.push(Candidate {
                source,
                name,
                transforms: Vec::new(),
                route: Route::new(entry),
            });
        }
        for (pattern, transform) in &self.transforms {
            let pattern =
                Pattern::matching(pattern, candidates.iter().map(|one| one.name.as_str()))?;
            for candidate in core::mem::take(&mut candidates) {
                if !pattern.matches(&candidate.name) {
                    candidates.push(candidate);
                    continue;
                }
                // The shape of an unknown type is not bounded by the file's size.
                let entry = &checkpoint.entries[candidate.source];
                entry.stored.bytes(&entry.shape).map_err(|error| error.in_tensor(&entry.name))?;
                candidates.extend(candidate.transformed(&pattern, transform)?);
            }
        }
        let slots = HashSet::from_iter(slots.iter().map(|slot| slot.name.as_str()));
        let placed = candidates.into_iter().map(|candidate| candidate.among_experts(&slots));
        Ok((placed.collect::<Result<Vec<_>>>()?.concat(), left_out))
    }
}
