//! Spends a number of bits where they remove most error.
//!
//! A layer's harm is a relative squared error times what such an error does. Without statistics
//! these are the error of its weights and their number. With statistics the error is that of its
//! outputs, and with gradients its effect is measured too.

use std::collections::BinaryHeap;

use burn_quant_kernels::calibration::{Guide, Trial};

use super::choose::Sample;
use super::encode::relative_error;
use super::{Choice, Destination, Layer, Policy};
use crate::tensor::floats;
use crate::{Error, Format, Result, Trellis};

/// Those of GGUF.
const CANDIDATES: [Format; 11] = [
    Format::Q2_K,
    Format::Q3_K,
    Format::IQ4_XS,
    Format::IQ4_NL,
    Format::Q4_K,
    Format::Q4_1,
    Format::Q5_0,
    Format::Q5_K,
    Format::Q5_1,
    Format::Q6_K,
    Format::Q8_0,
];
/// The rows from which a layer may be a vocabulary. Any other is better left so that its rows can be sliced.
const GRADED_ROWS: usize = 8 * 1024;
const SAMPLE_ROWS: usize = 64;
/// The experts of a stack that stand for all.
const SAMPLE_EXPERTS: usize = 8;

#[derive(Clone, Copy)]
struct Offer {
    format: Format,
    bytes: usize,
    harm: f64,
}

impl Policy {
    fn trial(
        &self,
        index: usize,
        layer: &Layer,
        formats: &[Format],
        sample: Sample<'_>,
    ) -> Result<Trial> {
        let rows = layer.dims[0];
        let parts = self
            .statistics
            .as_ref()
            .map_or(Vec::new(), |all| all.of_parts(&layer.path, layer.experts));
        let seen = Vec::from_iter(
            parts.iter().enumerate().filter_map(|(part, own)| Some((part, (*own)?))),
        );
        if !seen.is_empty() {
            let rows = rows / parts.len();
            let trial = |&(part, statistics): &(usize, _)| {
                Guide::new(statistics)?.trial(formats, [rows, layer.role.taps()], &|picked| {
                    let picked = Vec::from_iter(picked.iter().map(|row| part * rows + row));
                    sample(index, &picked).map(floats)
                })
            };
            let trials = seen.iter().step_by(seen.len().div_ceil(SAMPLE_EXPERTS)).map(trial);
            return Ok(Trial::of_experts(trials.collect::<Result<_>>()?, seen.len()));
        }
        let count = rows.min(SAMPLE_ROWS);
        let rows = sample(index, &Vec::from_iter((0..count).map(|turn| turn * rows / count)))?;
        let error =
            |&format| Ok(relative_error(&rows, &layer.role.quantize(rows.clone(), format)?));
        Ok(Trial { errors: formats.iter().map(error).collect::<Result<_>>()?, effect: None })
    }

    /// The formats that each layer can have, by its index.
    fn offers<'a>(
        &self,
        open: impl Iterator<Item = (usize, &'a Layer)>,
        destination: Destination,
        sample: Sample<'_>,
    ) -> Result<Vec<(usize, Vec<Offer>)>> {
        let tried = open.map(|(index, layer)| {
            let mut formats = [&CANDIDATES[..], &Trellis::ALL.map(Format::from)].concat();
            formats.retain(|&format| {
                self.check_allowed(format.into()).is_ok() && destination.fits(layer, format)
            });
            // Only gradients tell the rows apart.
            let statistics = self.statistics.as_ref().and_then(|all| all.get(&layer.path));
            if layer.dims[0] >= GRADED_ROWS && statistics.is_some_and(|own| own.outputs.is_some()) {
                let has_grades = |format: &Trellis| {
                    format.grades().all(|(_, own)| formats.contains(&own.into()))
                };
                let graded = Trellis::ALL
                    .map(Trellis::graded)
                    .into_iter()
                    .filter(has_grades)
                    .map(Format::from);
                formats.extend(Vec::from_iter(
                    graded.filter(|&format| self.check_allowed(format.into()).is_ok()),
                ));
            }
            let mut trial = self
                .trial(index, layer, &formats, sample)
                .map_err(|error| error.in_layer(&layer.path))?;
            if !self.effects.is_empty() {
                trial.effect = self.effects.get(&layer.path).copied();
            }
            Ok((index, layer, formats, trial))
        });
        let tried: Vec<_> = tried.collect::<Result<_>>()?;
        // A layer whose effect is unknown is taken for a typical one of its size.
        let weights = |layer: &Layer| (layer.dims[0] * layer.dims[1]) as f64;
        let known =
            tried.iter().filter_map(|(_, layer, _, trial)| Some(trial.effect? / weights(layer)));
        let mut known: Vec<_> = known.collect();
        known.sort_by(f64::total_cmp);
        let typical = known.get(known.len() / 2).copied().unwrap_or(1.0);

        let offers = |(index, layer, formats, trial): (_, &Layer, Vec<Format>, Trial)| {
            let effect = trial.effect.unwrap_or(typical * weights(layer));
            let offer = |(format, error): (Format, f64)| {
                Ok(Offer { format, bytes: destination.bytes(layer, format)?, harm: effect * error })
            };
            let offers: Result<_> = formats.into_iter().zip(trial.errors).map(offer).collect();
            Ok((index, offers.map_err(|error| error.in_layer(&layer.path))?))
        };
        tried.into_iter().map(offers).collect()
    }

    /// A format for each of the `open` layers that can have one, by its index.
    pub(super) fn spend<'a>(
        &self,
        bits: f64,
        open: impl Iterator<Item = (usize, &'a Layer)>,
        choices: &[Choice],
        [other_weights, other_bytes]: [usize; 2],
        destination: Destination,
        sample: Sample<'_>,
    ) -> Result<Vec<(usize, Format)>> {
        if !(bits.is_finite() && bits > 0.0) {
            return Err(Error::Policy(format!("a budget of {bits} bits is not a positive number")));
        }
        if destination == Destination::Safetensors {
            return Err(Error::Policy(
                "a budget picks among formats that a safetensors file for other runtimes cannot hold"
                    .to_owned(),
            ));
        }
        let weights = other_weights + choices.iter().map(|choice| choice.weights).sum::<usize>();
        let mut spent =
            other_bytes + choices.iter().map(|choice| choice.bytes_after).sum::<usize>();

        // Each layer's offers, and the one that it has taken. They start at their smallest.
        let mut markets = Vec::new();
        for (index, offers) in self.offers(open, destination, sample)? {
            if let Some(&smallest) =
                offers.iter().min_by(|a, b| a.bytes.cmp(&b.bytes).then(a.harm.total_cmp(&b.harm)))
            {
                spent = spent - choices[index].bytes_after + smallest.bytes;
                markets.push((index, offers, smallest));
            }
        }
        let Some(mut left) = ((bits * weights as f64 / 8.0) as usize).checked_sub(spent) else {
            let least = (800.0 * spent as f64 / weights as f64).ceil() / 100.0;
            return Err(Error::Policy(format!(
                "a budget of {bits} bits a weight is too small: the least for this model is {least}"
            )));
        };

        // The bytes left only shrink, so a market's best upgrade is at most the one that it has queued.
        let best = |market: usize, (_, offers, taken): &(_, Vec<Offer>, Offer), left: usize| {
            let better = offers.iter().enumerate().filter(|(_, offer)| {
                offer.harm < taken.harm && offer.bytes <= left.saturating_add(taken.bytes)
            });
            let gain = |offer: &Offer| {
                (taken.harm - offer.harm) / offer.bytes.saturating_sub(taken.bytes).max(1) as f64
            };
            // Positive floats are in the order of their bits.
            better.map(|(index, offer)| (gain(offer).to_bits(), market, index)).max()
        };
        let mut queue: BinaryHeap<_> = markets
            .iter()
            .enumerate()
            .filter_map(|(market, one)| best(market, one, left))
            .collect();
        while let Some(upgrade @ (_, market, index)) = queue.pop() {
            if best(market, &markets[market], left) == Some(upgrade) {
                let (_, offers, taken) = &mut markets[market];
                left = left.saturating_add(taken.bytes) - offers[index].bytes;
                *taken = offers[index];
            }
            queue.extend(best(market, &markets[market], left));
        }
        Ok(markets.into_iter().map(|(index, _, taken)| (index, taken.format)).collect())
    }
}
