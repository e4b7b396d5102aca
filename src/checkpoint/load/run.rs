//! Carries out a plan.

use std::collections::HashMap;

use burn::module::Module;
use sha2::{Digest, Sha256};

use super::Receipt;
use super::sink::Sink;
use crate::checkpoint::file::{Checkpoint, hex};
use crate::checkpoint::plan::{Filling, Made, Plan, Source, fill, slots};
use crate::nn::join;
use crate::nn::walk::Weights;
use crate::policy::{Progress, quantize};
use crate::{Error, Report, Result};

/// What a load did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// What became of each layer.
    pub report: Report,
    /// If the loader asked for one.
    pub receipt: Option<Receipt>,
}

impl Plan {
    /// Reads the tensors and, once all are there, puts them in the module.
    ///
    /// # Errors
    ///
    /// If the checkpoint or the module is no longer the one that was planned for, memory has run
    /// short, a digest differs, or a weight is not finite. The module is then unchanged.
    pub fn load(&self, checkpoint: &Checkpoint, module: &mut impl Module) -> Result<Loaded> {
        self.load_with(checkpoint, module, |_| true)
    }

    /// As [`Plan::load`], asking `allow` before each output is allocated.
    ///
    /// # Errors
    ///
    /// As [`Plan::load`], or if `allow` gives false.
    pub fn load_with(
        &self,
        checkpoint: &Checkpoint,
        module: &mut impl Module,
        mut allow: impl FnMut(Progress<'_>) -> bool,
    ) -> Result<Loaded> {
        checkpoint.files.iter().try_for_each(|file| file.check_unchanged())?;
        let same_tensor =
            |source: &Source| checkpoint.tensor(&source.entry.name) == Some(&source.entry);
        if !checkpoint.files.iter().map(|file| file.header_digest()).eq(&self.headers)
            || !self.sources.iter().all(same_tensor)
        {
            return Err(
                checkpoint.files[0].refuse("it is not the checkpoint that the plan was made for")
            );
        }
        if slots(module) != self.slots {
            return Err(Error::Checkpoint(
                "the module is not the one that the plan was made for".to_owned(),
            ));
        }
        self.check_limits()?;

        let (mut fillings, mut digests, mut done, total) =
            (HashMap::new(), Vec::new(), 0, self.total_bytes());
        for source in &self.sources {
            let mut allow = |name: &str, bytes: usize| {
                let allowed = allow(Progress { name, bytes, done, total });
                done += bytes as u64;
                allowed.then_some(()).ok_or(Error::allocation(bytes))
            };
            digests.push(
                self.read(checkpoint, source, &mut allow, &mut fillings)
                    .map_err(|error| error.in_tensor(&source.entry.name))?,
            );
        }

        let mut report = self.report.clone();
        for layer in &mut report.layers {
            let filling = fillings.get(&join(&layer.path, "weight")).or(fillings.get(&layer.path));
            if let Some(Filling { made: Made::Packed(_, errors), .. }) = filling {
                layer.set_errors(*errors);
            }
        }
        *module = fill(module, fillings);
        self.tie(module);
        Ok(Loaded { report, receipt: self.loader.receipt.then(|| Receipt::new(self, &digests)) })
    }

    /// Makes a source's outputs, and gives its digest if that is wanted.
    fn read(
        &self,
        checkpoint: &Checkpoint,
        source: &Source,
        allow: &mut dyn FnMut(&str, usize) -> Result<()>,
        fillings: &mut HashMap<String, Filling>,
    ) -> Result<String> {
        let Source { entry, outputs } = source;
        let sinks = outputs.iter().map(|output| {
            allow(&output.name, output.bytes)?;
            Sink::new(
                entry,
                &output.route,
                output.target,
                output.statistics.as_deref(),
                &output.device,
            )
        });
        let mut sinks: Vec<_> = sinks.collect::<Result<_>>()?;
        let mut digest = (self.loader.receipt || self.loader.digests.is_some()).then(Sha256::new);
        checkpoint.for_each_chunk(checkpoint.index(&entry.name)?, digest.as_mut(), |chunk| {
            sinks.iter_mut().try_for_each(|sink| sink.take(chunk))
        })?;
        let found = digest.map(hex).unwrap_or_default();
        if let Some(expected) = self.loader.digests.as_ref().map(|digests| &digests[&entry.name])
            && !expected.trim().eq_ignore_ascii_case(&found)
        {
            return Err(Error::digest(expected.clone(), found));
        }
        for (output, sink) in outputs.iter().zip(sinks) {
            let filling = Filling {
                made: sink.finish(quantize)?,
                target: output.target,
                compute: output.compute,
            };
            fillings.insert(output.name.clone(), filling);
        }
        Ok(found)
    }

    fn tie(&self, module: &mut impl Module) {
        let mut weights = module.weights();
        for (name, to) in &self.ties {
            let [own, other] = [name, to].map(|name| {
                weights
                    .iter()
                    .position(|(path, weight)| weight.name(path) == *name)
                    .expect("the plan found both")
            });
            let other = weights[other].1.clone();
            weights[own].1.share(&other);
            // Only a policy's mode replaces the way that a layer was set to multiply.
            let mut outputs = self.sources.iter().flat_map(|source| &source.outputs);
            if let Some(compute) = outputs.find(|one| one.name == *to).and_then(|one| one.compute) {
                weights[own].1.compute = compute;
            }
        }
        module.set_weights(&mut weights.into_iter().map(|(_, weight)| weight));
    }
}
