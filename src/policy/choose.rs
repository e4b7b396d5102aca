//! Decides every layer from its description, whether it is in a module or in a file.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use burn::tensor::{Device, Tensor};
use burn_quant_kernels::calibration::Guide;

use super::probe::probe;
use super::transforms::is_fixed_transform;
use super::{Capabilities, Kept, LayerReport, Mode, Pattern, Policy, Protection, Report};
use crate::calibration::expert_of;
use crate::nn::Role;
use crate::{Absmax, Error, Format, Result};

/// Where the weights will be, which limits their formats and sets their size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Memory,
    Gguf,
    Safetensors,
    /// A file that holds any format.
    Burn,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub path: String,
    /// The outputs and inputs.
    pub dims: [usize; 2],
    /// The matrices that a file has stacked in it, which must share a format.
    pub experts: usize,
    pub role: Role,
    /// Why it stays float, unless a rule names it.
    pub spared: Option<Kept>,
    /// Why it cannot be packed, whatever the policy.
    pub fixed: Option<Kept>,
    /// Whether its values are to be looked at for the patterns of a fixed transform.
    pub may_be_transform: bool,
    pub device: Device,
    /// What it has and takes if it is left alone.
    pub format: Option<Format>,
    pub bytes: usize,
}

/// Gives some rows of the layer with an index. They come in ascending order, and may repeat.
pub type Sample<'a> = &'a dyn Fn(usize, &[usize]) -> Result<Tensor<2>>;

/// A report of what is to happen. Unless the layer is `kept`, its format is the one to encode.
pub type Choice = LayerReport;

impl Destination {
    pub(super) fn bytes(self, layer: &Layer, format: Format) -> Result<usize> {
        let layout = layer.role.layout(format, layer.dims)?;
        Ok(if self == Self::Memory { 4 * layout.words() } else { layout.file_bytes() })
    }

    pub(crate) fn fits(self, layer: &Layer, format: Format) -> bool {
        let divides = |block: usize| layer.dims[1].is_multiple_of(block);
        match (self, format) {
            (Self::Gguf, _) => format.row_block().is_some_and(divides),
            (Self::Safetensors, Format::Grouped(format)) => format.group().is_none_or(divides),
            _ => true,
        }
    }

    /// The nearest mode that can be stored here, with the reason for any change.
    fn adapt(self, layer: &Layer, mode: Mode, fallbacks: &mut Vec<String>) -> Result<Mode> {
        let Some(format) = mode.format() else { return Ok(mode) };
        let stored = match self {
            Self::Memory | Self::Burn => true,
            Self::Gguf => format.gguf_id().is_some(),
            Self::Safetensors => {
                let is_named = |absmax: Absmax| absmax.bitsandbytes_name().is_some();
                format.row_block() == Some(1)
                    || matches!(format, Format::Absmax(absmax) if is_named(absmax))
                    || matches!(format, Format::Grouped(grouped) if grouped.is_pack_quantized())
            }
        };
        if !stored {
            let why = if format.is_rotated() {
                ", which only Burn can run; write it for the runtime `burn`"
            } else {
                ""
            };
            return Err(Error::Policy(format!("a {self:?} file cannot hold {format}{why}")));
        }
        if self.fits(layer, format) {
            return Ok(mode);
        }
        let suits = |other: &Format| {
            self == Self::Gguf
                && other.bits_per_weight() >= format.bits_per_weight()
                && self.fits(layer, *other)
        };
        let other =
            [Format::IQ4_NL, Format::Q5_0, Format::Q5_1, Format::Q8_0].into_iter().find(suits);
        fallbacks.push(format!("{format}'s block does not divide a row of {}", layer.dims[1]));
        Ok(other.map_or(Mode::None, Mode::Format))
    }
}

/// A path's first list, and its index there.
fn place_in_stack(path: &str) -> Option<(&str, usize)> {
    let mut start = 0;
    path.split('.').find_map(|part| {
        start += part.len() + 1;
        Some((&path[..start - part.len() - 1], part.parse().ok()?))
    })
}

impl Policy {
    /// Whether each layer is in a block that is kept float.
    fn schedule(&self, layers: &[Layer]) -> Vec<bool> {
        let (first, last) = (
            self.keep_first.max(self.profile.keep_first),
            self.keep_last.max(self.profile.keep_last),
        );
        fn place(layer: &Layer) -> Option<(&str, usize)> {
            place_in_stack(&layer.path).filter(|_| layer.fixed.is_none())
        }
        let mut stacks: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (stack, index) in layers.iter().filter_map(place).collect::<BTreeSet<_>>() {
            stacks.entry(stack).or_default().push(index);
        }
        let kept = |(stack, index)| {
            let (len, rank) =
                (stacks[stack].len(), stacks[stack].partition_point(|&other| other < index));
            len > first.saturating_add(last) && (rank < first || rank >= len - last)
        };
        layers.iter().map(|layer| place(layer).is_some_and(kept)).collect()
    }

    fn protection(&self, layer: &Layer) -> Option<(Kept, Protection)> {
        let path = layer.path.to_ascii_lowercase();
        let (name, unstacked) =
            (path.rsplit('.').next().unwrap_or_default(), place_in_stack(&path).is_none());
        let is_vision =
            |part: &str| part.starts_with("vision") || ["visual", "image_encoder"].contains(&part);
        let usual = if self.bits.is_some() { Protection::Off } else { Protection::Float };
        [
            (
                path.split('.').any(is_vision) || path.starts_with("v.blk."),
                Kept::Vision,
                self.vision,
            ),
            (layer.role == Role::Embedding, Kept::Embedding, self.embeddings.unwrap_or(usual)),
            (
                unstacked && ["lm_head", "head", "output", "classifier", "score"].contains(&name),
                Kept::Head,
                self.heads.unwrap_or(usual),
            ),
        ]
        .into_iter()
        .find_map(|(applies, why, protection)| {
            (applies && protection != Protection::Off).then_some((why, protection))
        })
    }

    /// A budget also covers the weights and bytes of what else
    /// there is, in `others`.
    pub(crate) fn choose(
        &self,
        layers: &[Layer],
        destination: Destination,
        others: [usize; 2],
        sample: Sample<'_>,
    ) -> Result<Report> {
        if self.bits.is_some() && self.mode != Mode::None {
            return Err(Error::Policy(
                "a policy takes a mode or bits, and this one has both".to_owned(),
            ));
        }
        if let Some(statistics) = &self.statistics {
            let by_path: HashMap<_, _> = layers.iter().map(|layer| (&*layer.path, layer)).collect();
            let of_expert = |path: &str| {
                let (stack, expert) = expert_of(path)?;
                let Layer { dims: [rows, cols], experts, .. } = by_path.get(stack)?;
                (expert < *experts).then(|| [rows / experts, *cols])
            };
            statistics.check_fit(|path| {
                by_path.get(path).map(|layer| layer.dims).or_else(|| of_expert(path))
            })?;
        }
        let paths = layers.iter().map(|layer| layer.path.as_str());
        let patterns: Vec<_> = self
            .rules
            .iter()
            .map(|rule| Pattern::matching(&rule.pattern, paths.clone()))
            .collect::<Result<_>>()?;
        let schedule = self.schedule(layers);
        let scheduled = schedule.contains(&true);
        let (mut choices, mut open) = (Vec::new(), Vec::new());
        for (index, layer) in layers.iter().enumerate() {
            let rule = self
                .rules
                .iter()
                .zip(&patterns)
                .find(|(_, pattern)| pattern.matches(&layer.path))
                .map(|(rule, _)| rule);
            let protection = self.protection(layer).filter(|_| rule.is_none());
            let kept = match (rule, &protection) {
                _ if layer.fixed.is_some() => layer.fixed.clone(),
                (Some(rule), _) => {
                    (rule.mode == Mode::None).then(|| Kept::Rule(rule.pattern.clone()))
                }
                _ if layer.spared.is_some() => layer.spared.clone(),
                (_, Some((why, Protection::Float))) => Some(why.clone()),
                _ if schedule[index] => Some(Kept::Schedule),
                _ if layer.dims[0] * layer.dims[1] < self.min_weights => Some(Kept::Small),
                _ => (layer.may_be_transform && is_fixed_transform(index, layer.dims, sample)?)
                    .then_some(Kept::Transform),
            };
            let mut choice = layer.unchanged(kept.clone().unwrap_or(Kept::NoMode));
            if kept.is_none() {
                let mut asked = rule.map_or(self.mode, |rule| rule.mode);
                let budgeted = rule.is_none() && self.bits.is_some();
                let coarse =
                    budgeted || asked.format().is_some_and(|format| format.bits_per_weight() < 8.0);
                if let Some((why, _)) = protection.filter(|_| coarse) {
                    // Safetensors has no eight-bit format to protect a layer with.
                    (asked, choice.kept) = match destination {
                        Destination::Safetensors => (Mode::None, Some(why)),
                        _ => (Format::Q8_0.into(), choice.kept),
                    };
                } else if budgeted {
                    open.push(index);
                }
                self.settle(layer, asked, destination, scheduled, &mut choice)?;
            }
            choices.push(choice);
        }
        if let Some(bits) = self.bits {
            let open = open.into_iter().map(|index| (index, &layers[index]));
            for (index, format) in self.spend(bits, open, &choices, others, destination, sample)? {
                self.settle(
                    &layers[index],
                    format.into(),
                    destination,
                    scheduled,
                    &mut choices[index],
                )?;
            }
        }
        Ok(self.with_notes(layers, Report::of(choices)))
    }

    /// Says where the statistics fall short.
    fn with_notes(&self, layers: &[Layer], mut report: Report) -> Report {
        let Some(statistics) = &self.statistics else { return report };
        let goes_by_effect = self.bits.is_some() && statistics.has_gradients();
        if self.bits.is_some() && !goes_by_effect && self.effects.is_empty() {
            let why = "the statistics have no gradients, so the budget goes by each layer's own output error";
            report.warnings.push(why.to_owned());
        }
        for (layer, choice) in layers.iter().zip(&mut report.layers) {
            if choice.kept.is_some() || !choice.format.is_some_and(Guide::helps) {
                continue;
            }
            let parts = statistics.of_parts(&layer.path, layer.experts);
            let seen = Vec::from_iter(parts.iter().flatten());
            choice.fallbacks.push(match parts.len() - seen.len() {
                _ if seen.is_empty() => {
                    "no product of it was seen, so it is encoded without statistics".to_owned()
                }
                unseen @ 1.. => {
                    format!("{unseen} of its experts never ran, and are encoded without statistics")
                }
                _ if goes_by_effect && seen.iter().all(|own| own.outputs.is_none()) => {
                    "no gradient reached it, so the budget goes by its own output error".to_owned()
                }
                _ => continue,
            });
        }
        report
    }

    fn settle(
        &self,
        layer: &Layer,
        asked: Mode,
        destination: Destination,
        scheduled: bool,
        choice: &mut Choice,
    ) -> Result<()> {
        if asked == Mode::None {
            return Ok(());
        }
        if let Mode::Format(format) = asked {
            format.check_encodable()?;
        }
        let ladder =
            if asked == Mode::Auto { Capabilities::of(&layer.device).ladder() } else { Vec::new() };
        let (mode, mut fallbacks) =
            self.resolve(asked, &ladder, scheduled, |mode| probe(&layer.device, mode))?;
        let mode = destination.adapt(layer, mode, &mut fallbacks)?;
        choice.fallbacks = fallbacks;
        if let Some(format) = mode.format() {
            self.check_allowed(mode).map_err(|error| error.in_layer(&layer.path))?;
            (choice.format, choice.compute, choice.kept) = (Some(format), mode.compute(), None);
            choice.bytes_after =
                destination.bytes(layer, format).map_err(|error| error.in_layer(&layer.path))?;
        }
        Ok(())
    }
}

impl Layer {
    pub fn unchanged(&self, why: Kept) -> Choice {
        Choice {
            path: self.path.clone(),
            weights: self.dims[0] * self.dims[1],
            format: self.format,
            compute: None,
            kept: Some(self.fixed.clone().unwrap_or(why)),
            fallbacks: Vec::new(),
            bytes_before: self.bytes,
            bytes_after: self.bytes,
            error: None,
            output_error: None,
        }
    }
}
