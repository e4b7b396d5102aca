//! Encodes a model's blocks again in order, each so that it makes up for those before it.
//!
//! The float model and the quantized one go through all samples one branch at a time. A branch's first
//! layers are fitted to the float model's normed input, and its last to the float model's sum.

use std::collections::HashMap;

use anyhow::Result;
use burn::tensor::{Device, Tensor};
use burn_quant::transformer::KvCache;
use burn_quant::{Format, QLinear, QTensor, Refit, Statistics};
use burn_quant_cli::files::ModelFiles;
use burn_quant_cli::progress;

use super::calibrate::stored_names;
use crate::llama::block::Branch;
use crate::llama::model::Llama;

/// The most windows that are read side by side.
const BATCH: usize = 8;

/// What some windows of one length have come to in each model.
struct Batch {
    texts: usize,
    float: Tensor<2>,
    own: Tensor<2>,
}

struct Encoder<'a> {
    files: &'a ModelFiles,
    statistics: &'a Statistics,
    names: HashMap<String, String>,
}

impl Encoder<'_> {
    /// Gives a packed layer its float weight after a `change`, in the format that it has.
    fn encode(
        &self,
        (block, path, layer): (usize, &str, &mut QLinear),
        refit: &Refit,
        change: impl FnOnce(Tensor<2>) -> Tensor<2>,
    ) -> Result<()> {
        // The file's scale for a whole tensor is written already, and it has a scheme another way round than a layer.
        let can_replace = |packed: &&QTensor| {
            let format = packed.format();
            packed.scale() == 1.0 && format.can_encode() && !matches!(format, Format::Scheme(_))
        };
        let Some(packed) = layer.packed().filter(can_replace) else { return Ok(()) };
        let name = &self.names[&format!("model.layers.{block}.{path}")];
        let floats = self.files.checkpoint()?.read_floats(&format!("{name}.weight"))?;
        let weight = change(Tensor::from_data(floats, &packed.device()));
        let packed = refit.quantize(weight, packed.format(), self.statistics, name)?;
        if packed.scale() == 1.0 {
            *layer = QLinear::from_packed(packed, layer.bias.as_ref().map(|bias| bias.val()))?;
        }
        Ok(())
    }
}

fn inner(
    model: &Llama,
    (block, branch): (usize, Branch),
    x: &Tensor<2>,
    texts: usize,
) -> Result<Tensor<2>> {
    let (len, block) = (x.dims()[0] / texts, model.block(block));
    let positions = ([texts, model.config.head_size()], &model.rotation(0..len));
    block.inner(
        branch,
        block.normed(branch, x.clone())?,
        positions,
        &mut KvCache::new(len, model.cache_format),
    )
}

/// A few tokens, such as a text's first, have huge values. This makes them count as a usual one does.
fn token_weights(x: &Tensor<2>) -> Tensor<2> {
    let sizes = x.clone().square().sum_dim(1).sqrt().clamp_min(f32::MIN_POSITIVE);
    (sizes.clone().median(0) / sizes).clamp_max(1.0)
}

/// `teacher` stands in for the float model in `files`, and the statistics go by the names there.
pub fn refit(
    student: &mut Llama,
    teacher: &Llama,
    (files, statistics): (&ModelFiles, &Statistics),
    windows: &[Vec<u32>],
) -> Result<()> {
    let (encoder, mut batches) =
        (Encoder { files, statistics, names: stored_names(files)? }, Vec::new());
    // Some batches are held out, so few windows must still make several.
    let most = windows.len().div_ceil(16).clamp(1, BATCH);
    for texts in windows.chunk_by(|a, b| a.len() == b.len()).flat_map(|alike| alike.chunks(most)) {
        let (float, own) = (teacher.embed(&texts.concat())?, student.embed(&texts.concat())?);
        batches.push(Batch { texts: texts.len(), float, own });
    }
    let blocks = student.config.num_hidden_layers;
    let bar = progress::bar("refitting", 2 * blocks as u64);
    for place in
        bar.wrap_iter((0..blocks).flat_map(|block| Branch::BOTH.map(|branch| (block, branch))))
    {
        refit_first(student, teacher, place, &batches, &encoder)?;
        refit_last(student, teacher, place, &mut batches, &encoder)?;
        for Batch { texts, own, .. } in &mut batches {
            let output =
                student.block(place.0).output(place.1, inner(student, place, own, *texts)?)?;
            *own = output + own.clone();
        }
    }
    bar.finish_and_clear();
    Ok(())
}

/// They share their input, so one fit of that serves them all.
fn refit_first(
    student: &mut Llama,
    teacher: &Llama,
    (block, branch): (usize, Branch),
    batches: &[Batch],
    encoder: &Encoder<'_>,
) -> Result<()> {
    let width = student.config.hidden_size;
    let mut refit = Refit::new(width, width)?;
    for Batch { float, own, .. } in batches {
        let own = student.block(block).normed(branch, own.clone())?;
        refit.add(own.clone(), teacher.block(block).normed(branch, float.clone())? - own)?;
    }
    let correction = refit.correction(&Device::flex())?;
    for (path, layer) in student.block_mut(block).layers_mut(branch).into_iter().rev().skip(1) {
        let change = |weight: Tensor<2>| weight.clone().matmul(correction.clone()) + weight;
        encoder.encode((block, path, layer), &refit, change)?;
    }
    Ok(())
}

/// It also takes the float model through the branch.
fn refit_last(
    student: &mut Llama,
    teacher: &Llama,
    place @ (block, branch): (usize, Branch),
    batches: &mut [Batch],
    encoder: &Encoder<'_>,
) -> Result<()> {
    let dims = student
        .block_mut(block)
        .layers_mut(branch)
        .pop()
        .and_then(|(_, last)| Some(last.packed()?.dims()));
    let mut refit = dims.map(|[outputs, inputs]| Refit::new(inputs, outputs)).transpose()?;
    let output = |inner| teacher.block(block).output(branch, inner);
    for Batch { texts, float, own } in batches.iter_mut() {
        *float = output(inner(teacher, place, float, *texts)?)? + float.clone();
        if let Some(refit) = &mut refit {
            let (inputs, weights) = (inner(student, place, own, *texts)?, token_weights(float));
            let misses = float.clone() - own.clone() - output(inputs.clone())?;
            refit.add(inputs * weights.clone(), misses * weights)?;
        }
    }
    if let Some((refit, (path, last))) =
        refit.zip(student.block_mut(block).layers_mut(branch).pop())
    {
        let correction = refit.correction(&Device::flex())?;
        encoder.encode((block, path, last), &refit, |weight| weight + correction)?;
    }
    Ok(())
}
