//! Brings a model that has been written closer to its float one, and writes it again.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, Int, Tensor};
use burn_quant::checkpoint::{Entry, Plan, Stored, Transform, Writer};
use burn_quant::{Distillation, Distilled, Format, QTensor, Statistics};
use burn_quant_cli::files::ModelFiles;
use burn_quant_cli::{exit, progress};

use super::calibrate::MOST_WRITTEN;
use super::refit::refit;
use super::samples::{Samples, Source, predict};
use crate::llama::load;
use crate::llama::model::Llama;

/// Most scales serve few weights, so their gradients are noisy.
const LEARNING_RATE: f64 = 1e-3;
const WINDOWS_PER_STEP: usize = 2;
/// One window in so many is for tuning, which takes far longer for each than refitting does.
const TUNED_ON: usize = 7;

#[derive(clap::Args)]
#[group(id = "distillation")]
pub struct Settings {
    /// Calibrates, fits each block to the quantized ones before it, and then tunes scales, norms and biases.
    #[arg(long)]
    pub distill: bool,
    /// The most tokens to distil on. The default is seven times the calibration's.
    #[arg(long, requires = "distill")]
    distill_tokens: Option<usize>,
}

/// A model's parameters by their paths: each packed weight's blocks, and each vector.
#[derive(Default)]
struct Tensors {
    path: Vec<String>,
    blocks: HashMap<String, Param<Tensor<1, Int>>>,
    vectors: HashMap<String, Tensor<1>>,
}

impl ModuleVisitor for Tensors {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if D == 1 {
            self.vectors.insert(self.path.join("."), param.val().reshape([-1]));
        }
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        if let Some(bytes) = (param as &dyn std::any::Any).downcast_ref::<Param<Tensor<1, Int>>>() {
            self.blocks.insert(self.path.join("."), bytes.clone());
        }
    }
}

impl Tensors {
    /// The bytes of the parameter `name` as `entry` stores them, unless it is a float matrix.
    fn take(&mut self, name: &str, entry: &Entry) -> Result<Option<Vec<u8>>> {
        let Stored::Format(format) = entry.stored else { return Ok(None) };
        if let Some(vector) = self.vectors.remove(name) {
            return Ok(Some(QTensor::quantize(vector, format)?.to_bytes()));
        }
        Ok(self
            .blocks
            .remove(&format!("{name}.{format}"))
            .map(|bytes| bytes.val().into_data().as_bytes().to_vec()))
    }
}

/// Only in GGUF's formats are a stack's bytes those of its experts, one after another.
fn is_indivisible_stack(entry: &Entry) -> bool {
    let joins = matches!(entry.stored, Stored::Format(format) if Format::GGUF.contains(&format));
    entry.shape.len() > 2 && !joins
}

/// For each of the file's tensors that may change, the parameters that lie in it one after another.
fn parts(plan: &Plan) -> Result<HashMap<&str, Vec<&str>>> {
    let mut parts = HashMap::new();
    for source in plan.sources().iter().filter(|source| !is_indivisible_stack(&source.entry)) {
        let (entry, mut names) = (&source.entry, Vec::new());
        for output in &source.outputs {
            match output.transforms[..] {
                [] => names.push((0, output.name.as_str())),
                [Transform::Select(expert)] => names.push((expert, &output.name)),
                _ => bail!("{:?} is several layers in one, which cannot be distilled", entry.name),
            }
        }
        names.sort_unstable();
        parts.insert(entry.name.as_str(), names.into_iter().map(|(_, name)| name).collect());
    }
    Ok(parts)
}

/// A copy with the mixtures of `from`, or with none.
fn with_mixtures(model: &Llama, from: Option<&Llama>) -> Llama {
    let mut model = model.clone();
    for block in 0..model.config.num_hidden_layers {
        model.block_mut(block).moe = from.and_then(|from| from.block(block).moe.clone());
    }
    model
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.distill_tokens.is_none_or(|tokens| (1..=MOST_WRITTEN).contains(&tokens)),
            "--distill-tokens must be from 1 to {MOST_WRITTEN}"
        );
        Ok(())
    }

    /// Tunes the model in `draft` toward the one in `files`, and writes its weights to `output`.
    pub fn run(
        &self,
        (files, statistics): (&ModelFiles, &Statistics),
        source: Source<'_>,
        draft: &ModelFiles,
        output: &Path,
    ) -> Result<Distilled> {
        let (pairing, device) = (load::stored_pairing(draft), Device::flex());
        let (_, plan) = load::plan(draft, None, pairing, &device)?;
        let parts = parts(&plan)?;
        // The calibration has fitted its own text already.
        let tokens = self.distill_tokens.unwrap_or(source.tokens.saturating_mul(TUNED_ON));
        let source = Source { tokens, seed: source.seed.wrapping_add(1), ..source };
        let Samples { model: teacher, windows, .. } = source.samples(files)?;
        let start = load::load(draft, None, pairing, &device)?;
        exit::note(format!("distilling on {} tokens", windows.concat().len()));
        // Tuning needs two windows, and holds out some that the refit has not seen either.
        let (tuned_on, fitted_on) =
            windows.split_at((windows.len() / TUNED_ON).max(2).min(windows.len()));
        let mut distillation = Distillation::new();
        (distillation.learning_rate, distillation.seed) = (LEARNING_RATE, source.seed);
        (distillation.samples_per_step, distillation.epochs) = (WINDOWS_PER_STEP, 0);
        // Experts that could not be stacked again are kept out of what is tuned.
        let holds_experts = plan.sources().iter().any(|source| is_indivisible_stack(&source.entry));
        let to_tune =
            |model: Llama| if holds_experts { with_mixtures(&model, None) } else { model };
        let run = |model: &Llama, window: &Vec<u32>| {
            predict(&with_mixtures(model, Some(if holds_experts { &start } else { model })), window)
        };
        // With no epoch, it only measures.
        let loss = |model: &Llama| {
            let (model, expected) = (model.clone(), |window: &Vec<u32>| predict(&teacher, window));
            anyhow::Ok(distillation.tune(&mut to_tune(model), tuned_on, expected, run)?.loss_before)
        };
        let (loss_before, mut student) = (loss(&start)?, start.clone());
        refit(&mut student, &teacher, (files, statistics), fitted_on)?;
        let mut student =
            to_tune(if loss(&student)? < loss_before { student } else { start.clone() });

        distillation.epochs = 1;
        let (bar, mut seen) = (progress::bar("tuning", tuned_on.len() as u64), HashSet::new());
        let expected = |window: &Vec<u32>| {
            bar.inc(seen.insert(window.as_ptr()).into());
            predict(&teacher, window)
        };
        let mut result = distillation.tune(&mut student, tuned_on, expected, run)?;
        result.loss_before = loss_before;
        bar.finish_and_clear();

        let (checkpoint, mut tensors) = (draft.checkpoint()?, Tensors::default());
        student.visit(&mut tensors);
        let start = if checkpoint.is_for_burn() { Writer::for_burn } else { Writer::gguf };
        let mut writer = start(output, checkpoint.metadata(), checkpoint.tensors().to_vec())?;
        for entry in checkpoint.tensors() {
            let names = parts.get(entry.name.as_str()).filter(|names| !names.is_empty());
            let tuned = names.map(|names| {
                names
                    .iter()
                    .map(|name| tensors.take(name, entry))
                    .collect::<Result<Option<Vec<_>>>>()
            });
            let tuned: Option<Vec<_>> =
                tuned.transpose().with_context(|| format!("tensor {}", entry.name))?.flatten();
            writer.write(&tuned.map_or_else(
                || checkpoint.read_bytes(&entry.name),
                |parts| Ok(parts.concat()),
            )?)?;
        }
        writer.finish()?;
        Ok(result)
    }
}
