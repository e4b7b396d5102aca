//! Matches a checkpoint's tensors with a module's parameters.

use std::collections::{BTreeSet, HashMap, HashSet};

use burn::module::Module;
use burn::tensor::{DType, Device};

use super::candidates::Candidate;
use super::slots::{Slot, SlotKind, slots};
use super::target::{Method, Target, matrix};
use super::{Loader, Output, Plan, Source, Transform};
use crate::checkpoint::file::{Checkpoint, Entry};
use crate::device::{member_of, members_of};
use crate::nn::{Role, refuse_dropped};
use crate::policy::{Destination, Layer};
use crate::tensor::check_device;
use crate::{Error, Format, Kept, Report, Result};

impl Checkpoint {
    fn refuse_unloadable(&self, Entry { name, .. }: &Entry) -> Result<()> {
        self.refuse_saved_layer(name)?;
        self.refuse_foreign(name).map_err(|error| error.in_tensor(name))
    }
}

impl Loader {
    /// Plans the load of `module`, and checks it against the limits and the memory available.
    ///
    /// It reads no tensor, unless a policy's budget needs a few rows of each.
    ///
    /// # Errors
    ///
    /// If a parameter is missing, a shape or type does not fit, a rule is wrong, an adapter would be
    /// dropped, or there is not enough memory.
    pub fn plan(&self, checkpoint: &Checkpoint, module: &impl Module) -> Result<Plan> {
        let slots = slots(module);
        let (candidates, left_out) = self.candidates(checkpoint, &slots)?;
        let mut by_name = HashMap::new();
        for candidate in candidates {
            if let Some(Candidate { name, source, .. }) =
                by_name.insert(candidate.name.clone(), candidate)
            {
                let [first, second] =
                    [source, by_name[&name].source].map(|index| &checkpoint.entries[index].name);
                return Err(Error::Checkpoint(format!(
                    "both {first:?} and {second:?} come to the name {name:?}"
                )));
            }
        }
        let (mut matched, mut missing) = (Vec::new(), Vec::new());
        for slot in &slots {
            match by_name.remove(&slot.name).or_else(|| by_name.remove(slot.alias.as_ref()?)) {
                Some(candidate) => {
                    let entry = &checkpoint.entries[candidate.source];
                    if slot.kind != SlotKind::Int {
                        checkpoint.refuse_unloadable(entry)?;
                    }
                    matched.push((
                        slot,
                        self.fit(candidate, (entry, checkpoint.filter_shape(entry)?), slot)
                            .map_err(|error| error.in_tensor(&entry.name))?,
                    ));
                }
                None => missing.push(slot.name.clone()),
            }
        }
        // The codes of a missing weight may be there under another name.
        let layer = |name: &str| name.rsplit_once('.').map_or("", |(layer, _)| layer).to_owned();
        let lacking: HashSet<_> = missing.iter().map(|name| layer(name)).collect();
        let is_wanted = |one: &&Candidate| {
            lacking.contains(&layer(&one.name)) || !(lacking.is_empty() || self.allow_partial)
        };
        for source in BTreeSet::from_iter(by_name.values().filter(is_wanted).map(|one| one.source))
        {
            checkpoint.refuse_unloadable(&checkpoint.entries[source])?;
        }
        let mut unused: Vec<_> = by_name.into_keys().collect();
        unused.sort();
        refuse_dropped(&unused)?;
        let ties = self.settle_ties(&slots, &mut missing)?;
        if !missing.is_empty() && !self.allow_partial {
            return Err(Error::Checkpoint(format!(
                "it lacks {}; it has {} that the module does not",
                some_of(&missing),
                some_of(&unused)
            )));
        }

        let mut outputs: Vec<_> = matched
            .iter()
            .map(|(slot, candidate)| {
                Ok((candidate.source, self.output(checkpoint, candidate, slot)?))
            })
            .collect::<Result<_>>()?;
        let report = self.apply_policy(checkpoint, &matched, &mut outputs)?;
        outputs.sort_by_key(|&(source, _)| source);
        let (mut sources, mut scratch_bytes) = (Vec::new(), 0);
        for group in outputs.chunk_by(|a, b| a.0 == b.0) {
            let source = Source {
                entry: checkpoint.entries[group[0].0].clone(),
                outputs: group.iter().map(|(_, output)| output.clone()).collect(),
            };
            self.check_source(&source).map_err(|error| error.in_tensor(&source.entry.name))?;
            scratch_bytes = scratch_bytes.max(scratch(checkpoint, &source));
            sources.push(source);
        }
        let headers = checkpoint.files.iter().map(|file| file.header_digest().to_owned()).collect();
        let plan = Plan {
            sources,
            left_out,
            ties,
            missing,
            unused,
            report,
            scratch_bytes,
            loader: self.clone(),
            headers,
            slots,
        };
        plan.check_limits().map(|()| plan)
    }

    /// Turns a linear weight as its slot has it, and checks the type and the shape.
    fn fit(
        &self,
        mut candidate: Candidate,
        (entry, filters): (&Entry, Option<Vec<usize>>),
        slot: &Slot,
    ) -> Result<Candidate> {
        entry.stored.bytes(&entry.shape)?;
        let turned = match slot.kind {
            SlotKind::Linear => !self.burn_layout,
            SlotKind::Weight(Role::RowLinear) => self.burn_layout,
            _ => false,
        };
        // A model may also take filters as the matrix that they are stored as.
        candidate.route.filters =
            filters.filter(|_| slot.shape.len() > 2 && candidate.route.shape() == entry.shape);
        let shape = candidate.route.filters.clone().unwrap_or_else(|| candidate.route.shape());
        let mut wanted = slot.shape.clone();
        if turned {
            wanted.reverse();
        }
        let fits = match (slot.kind, entry.stored.dtype()) {
            (SlotKind::Int, Some(dtype)) => {
                (dtype.is_int() || dtype.is_uint()) && candidate.route.dtype().is_none()
            }
            (SlotKind::Bool, Some(dtype)) => dtype.is_bool() && candidate.route.dtype().is_none(),
            (SlotKind::Int | SlotKind::Bool, None) => false,
            _ => entry.stored.is_float(),
        };
        if !fits {
            return Err(Error::InvalidData(format!(
                "it is {}, which the parameter {:?} cannot take",
                entry.stored, slot.name
            )));
        }
        if shape != wanted {
            return Err(Error::InvalidData(format!(
                "its shape is {shape:?}, and {:?} takes {wanted:?}",
                slot.name
            )));
        }
        if turned { candidate.then(&Transform::Transpose, 0) } else { Ok(candidate) }
    }

    fn settle_ties(
        &self,
        slots: &[Slot],
        missing: &mut Vec<String>,
    ) -> Result<Vec<(String, String)>> {
        let weight = |name: &String| {
            slots
                .iter()
                .find(|slot| slot.name == *name && matches!(slot.kind, SlotKind::Weight(_)))
                .map(|slot| (&slot.shape, &slot.device))
        };
        let absent: HashSet<_> = missing.iter().cloned().collect();
        let mut ties = Vec::new();
        for (name, to) in &self.ties {
            if weight(name).is_none() || weight(name) != weight(to) {
                return Err(Error::Checkpoint(format!(
                    "{name:?} and {to:?} cannot be tied: they are not weights of one shape and \
                     device, in linear layers or embeddings that can be packed"
                )));
            }
            if absent.contains(name) && !absent.contains(to) {
                missing.retain(|other| other != name);
                ties.push((name.clone(), to.clone()));
            }
        }
        Ok(ties)
    }

    /// The output as it is without a policy.
    fn output(
        &self,
        checkpoint: &Checkpoint,
        candidate: &Candidate,
        slot: &Slot,
    ) -> Result<Output> {
        let (entry, route) = (&checkpoint.entries[candidate.source], &candidate.route);
        let own = entry.dtype();
        let stays_packed = |format: &Format| {
            !self.unpack
                && !matches!(format, Format::Scheme(_))
                && own.is_none_or(|dtype| checkpoint.is_gguf() && dtype != DType::F32)
        };
        let cast =
            candidate.transforms.iter().any(|transform| matches!(transform, Transform::Cast(_)));
        let asked = self.float_dtype.filter(|_| entry.stored.is_float() && !cast).map(DType::from);
        let layer = slot.layer.as_ref().filter(|layer| layer.fixed.is_none());
        let has_whole_blocks = |format: Format| {
            let cols = entry.matrix()[1];
            route.shape().len() == 2
                || format.row_block().is_none_or(|block| cols.is_multiple_of(block))
        };
        let target = match (
            layer.map(|layer| layer.role),
            Method::kept_format(entry, route).filter(stays_packed),
        ) {
            // A file's blocks run along its rows, whichever way the model uses the parameter.
            (Some(_), Some(format)) if slot.is_bare && own.is_none() => {
                Target::Packed(format, Role::Rows)
            }
            (Some(role), Some(format))
                if role != Role::Columns && !slot.is_bare && has_whole_blocks(format) =>
            {
                Target::Packed(format, role)
            }
            _ => Target::Dense(
                asked
                    .or(route.dtype())
                    .or(own)
                    .unwrap_or_else(|| slot.device.settings().float_dtype.into()),
            ),
        };
        let mut output = Output {
            name: slot.name.clone(),
            transforms: candidate.transforms.clone(),
            shape: route.shape(),
            stored: entry.stored.clone(),
            bytes: 0,
            device: slot.device.clone(),
            route: route.clone(),
            target,
            compute: None,
            statistics: None,
        };
        output.aim_at(target).map(|()| output)
    }

    fn apply_policy(
        &self,
        checkpoint: &Checkpoint,
        matched: &[(&Slot, Candidate)],
        outputs: &mut [(usize, Output)],
    ) -> Result<Report> {
        let layer = |((slot, _), (source, output)): (&(&Slot, Candidate), &(usize, Output))| {
            let mut layer = Layer { bytes: output.bytes, ..slot.layer.clone()? };
            if let Target::Packed(format, role) = output.target {
                (layer.format, layer.role, layer.dims) =
                    (Some(format), role, matrix(role, &output.shape));
            }
            Some((*source, layer))
        };
        let found = matched
            .iter()
            .zip(&*outputs)
            .enumerate()
            .filter_map(|(index, both)| Some((index, layer(both)?)));
        let (indices, (sources, layers)): (Vec<_>, (Vec<_>, Vec<_>)) = found.unzip();
        let mut report = match &self.policy {
            Some(_) if layers.iter().all(|layer| layer.fixed.is_some()) => {
                return Err(Error::NoLayers);
            }
            Some(policy) => {
                policy.choose(&layers, Destination::Memory, [0, 0], &|index, rows| {
                    let route = &outputs[indices[index]].1.route;
                    checkpoint.sample_as(sources[index], (route, layers[index].role), rows)
                })?
            }
            None => Report::of(layers.iter().map(|layer| layer.unchanged(Kept::NoMode)).collect()),
        };
        for (((index, source), layer), choice) in
            indices.into_iter().zip(sources).zip(&layers).zip(&mut report.layers)
        {
            let entry = &checkpoint.entries[source];
            let share = choice.weights as f64 / entry.values().max(1) as f64;
            choice.bytes_before =
                (share * entry.bytes().unwrap_or_default() as f64).round() as usize;
            if let (None, Some(format)) = (&choice.kept, choice.format) {
                outputs[index].1.compute = choice.compute;
                let statistics = self
                    .policy
                    .as_ref()
                    .and_then(|policy| policy.statistics_for(&layer.path, format));
                outputs[index].1.statistics = statistics.cloned();
                outputs[index].1.aim_at(Target::Packed(format, layer.role))?;
            }
        }
        Ok(report)
    }

    fn check_source(&self, source: &Source) -> Result<()> {
        if self.digests.as_ref().is_some_and(|digests| !digests.contains_key(&source.entry.name)) {
            return Err(Error::InvalidData("no digest was given for it".to_owned()));
        }
        source.outputs.iter().try_for_each(|output| match output.target {
            Target::Packed(format, role) => {
                check_device(&output.device, &role.layout(format, matrix(role, &output.shape))?)
            }
            Target::Dense(_) => Ok(()),
        })
    }
}

impl Output {
    fn aim_at(&mut self, target: Target) -> Result<()> {
        (self.stored, self.bytes) = match target {
            Target::Dense(dtype) => {
                (dtype.into(), self.shape.iter().product::<usize>() * dtype.size())
            }
            Target::Packed(format, role) => {
                (format.into(), 4 * role.layout(format, matrix(role, &self.shape))?.words())
            }
        };
        self.target = target;
        Ok(())
    }
}

fn scratch(checkpoint: &Checkpoint, source: &Source) -> u64 {
    let (entry, chunk_rows) = (&source.entry, source.entry.chunk_rows());
    let chunk_bytes = entry.bytes().unwrap_or_default() / entry.matrix()[0].max(1) * chunk_rows;
    let method = |output: &Output| {
        Method::of(entry, &output.route, output.target, output.statistics.is_some())
    };
    let held = |output: &Output| {
        let stays =
            member_of(&output.device) == Device::flex() && members_of(&output.device).is_none();
        let staged = if stays { 0 } else { output.bytes };
        match (method(output), output.target) {
            (Method::Gather(dtype), Target::Packed(..)) => {
                staged + output.shape.iter().product::<usize>() * dtype.size()
            }
            _ => staged,
        }
    };
    // A chunk may be decoded, changed, encoded and decoded again.
    let decodes = source.outputs.iter().any(|output| method(output) != Method::Keep);
    let floats = if decodes { 16 * chunk_rows * entry.matrix()[1] } else { 0 };
    let outputs: usize = source.outputs.iter().map(held).sum();
    (checkpoint.held_while_reading(entry) + chunk_bytes + floats + outputs) as u64
}

fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 5;
    match names.len() {
        0 => "nothing".to_owned(),
        1..=SHOWN => format!("{names:?}"),
        len => format!("{:?} and {} more", &names[..SHOWN], len - SHOWN),
    }
}
