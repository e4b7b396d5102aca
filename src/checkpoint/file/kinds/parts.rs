//! Finds the tensors of one layer, and holds each to its type and shape.

use std::collections::BTreeSet;

use crate::Result;
use crate::checkpoint::file::assembly::{Assembly, Outcome, Part, Refusal, damaged};
use crate::checkpoint::file::foreign::beside;
use crate::checkpoint::file::{Checkpoint, Entry};

pub const FLOATS: &[&str] = &["F16", "BF16", "F32"];

/// What only says how a tool rounds the activations, which the layer's `Compute` decides here.
const FOR_ACTIVATIONS: [&str; 9] = [
    ".qscale_act",
    ".input_scale",
    ".input_zero_point",
    ".input_global_scale",
    ".input_scale_ub",
    ".activation_scale",
    ".output_scale",
    "_input_scale",
    "_activation_scale",
];

impl Part {
    pub fn bytes(&self, checkpoint: &Checkpoint) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        checkpoint.read_extent(self.extent, &mut bytes).map(|()| bytes)
    }
}

pub struct Parts<'a> {
    pub checkpoint: &'a Checkpoint,
    /// That of the float weight.
    name: &'a str,
    taken: Vec<usize>,
}

impl<'a> Parts<'a> {
    pub fn new(checkpoint: &'a Checkpoint, name: &'a str) -> Self {
        Self { checkpoint, name, taken: Vec::new() }
    }

    /// The layer's path.
    pub fn path(&self) -> &'a str {
        self.name.strip_suffix(".weight").unwrap_or(self.name)
    }

    /// An ending with a dot follows the layer's path, and any other the weight's name.
    fn name_of(&self, ending: &str) -> String {
        format!("{}{ending}", if ending.starts_with('.') { self.path() } else { self.name })
    }

    pub fn has(&self, ending: &str) -> bool {
        self.checkpoint.tensor(&self.name_of(ending)).is_some()
    }

    /// The first part that is taken holds the codes.
    pub(super) fn take(&mut self, ending: &str, dtypes: &[&str]) -> Outcome<Part> {
        let name = self.name_of(ending);
        let missing = |_| damaged(format!("its part {name:?} is missing"));
        let index = self.checkpoint.index(&name).map_err(missing)?;
        let entry = self.checkpoint.entries[index].clone();
        let part = Part { entry, extent: self.checkpoint.extents[index][0] };
        if !dtypes.iter().any(|dtype| part.is(dtype)) {
            return Err(part.misfit(dtypes.join(" or ")));
        }
        if part.entry.values() == 0 {
            return Err(part.misfit("not empty"));
        }
        self.taken.push(index);
        Ok(part)
    }

    /// Refuses a layer with a tensor that would change its product.
    pub(super) fn refuse(&self, ending: &str, meaning: &str) -> Outcome<()> {
        match self.has(ending) {
            true => Err(Refusal::Unread(format!("{meaning} ({:?})", self.name_of(ending)))),
            false => Ok(()),
        }
    }

    /// A scale for the whole of a weight of this shape, or one for each of its experts.
    pub(super) fn tensor_scales(&mut self, ending: &str, shape: &[usize]) -> Outcome<Vec<f32>> {
        let part = self.take(ending, FLOATS)?;
        if part.entry.values() != 1 && !(shape.len() == 3 && part.entry.values() == shape[0]) {
            return Err(part.misfit("one number, or one for each expert"));
        }
        let scales = self.checkpoint.values(&part.entry.name)?;
        match scales.iter().all(|scale| scale.is_finite()) {
            true => Ok(scales),
            false => Err(part.misfit("finite")),
        }
    }

    /// The layer's entry, and the indices of those that it replaces.
    pub(super) fn finish(
        mut self,
        assembly: Assembly,
        names: &BTreeSet<String>,
    ) -> Outcome<(Assembly, Entry, Vec<usize>)> {
        let index = |name: &str| self.checkpoint.index(name).ok();
        if index(self.name).is_some_and(|float| !self.taken.contains(&float)) {
            return Err(damaged("it is there both packed and not".to_owned()));
        }
        let unused = FOR_ACTIVATIONS.map(|ending| index(&self.name_of(ending)));
        self.taken.extend(unused.into_iter().flatten());
        let is_explained = |name: &str| {
            name.ends_with("bias") || index(name).is_some_and(|own| self.taken.contains(&own))
        };
        if let Some(other) = beside(names, self.name).find(|name| !is_explained(name)) {
            return Err(Refusal::Unread(format!("the tensor {other:?}")));
        }
        let mut entry = Entry::new(self.name, assembly.shape.clone(), assembly.format);
        entry.set_scales(&assembly.tensor_scales);
        entry.stored.bytes(&entry.shape)?;
        let entry = if assembly.is_listed_turned { entry.listed_turned() } else { entry };
        Ok((assembly, entry, self.taken))
    }
}
