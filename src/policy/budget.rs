//! Spends a number of bits where they remove most error.
//!
//! A layer's harm is taken as its relative squared error times its number of weights. No text is
//! needed for that, and nothing of a model but its weights.

use std::collections::BinaryHeap;

use burn::tensor::Tensor;

use super::{Choice, Destination, Layer, relative_error};
use crate::{Error, Format, QTensor, Result};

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
const SAMPLE_ROWS: usize = 64;

/// The rows on which a layer's error is measured, spread over all of them.
pub fn sample_rows(rows: usize) -> impl Iterator<Item = usize> {
    let count = rows.min(SAMPLE_ROWS);
    (0..count).map(move |index| index * rows / count)
}

#[derive(Clone, Copy)]
struct Offer {
    format: Format,
    bytes: usize,
    harm: f64,
}

/// A format for each of the `open` layers that can have one.
#[allow(clippy::too_many_arguments)]
pub fn spend(
    bits: f64,
    layers: &[Layer],
    open: &[usize],
    choices: &[Choice],
    [other_weights, other_bytes]: [usize; 2],
    destination: Destination,
    allowed: &dyn Fn(Format) -> bool,
    sample: &dyn Fn(usize) -> Result<Tensor<2>>,
) -> Result<Vec<(usize, Format)>> {
    if !(bits.is_finite() && bits > 0.0) {
        return Err(Error::Policy(format!("a budget of {bits} bits is not a positive number")));
    }
    if destination == Destination::Safetensors {
        return Err(Error::Policy(
            "a budget picks among GGUF's formats, which a safetensors file cannot hold".to_owned(),
        ));
    }
    let weights = other_weights + choices.iter().map(|choice| choice.weights).sum::<usize>();
    let mut spent = other_bytes + choices.iter().map(|choice| choice.bytes_after).sum::<usize>();

    // Each layer's offers, and the one that it has taken. They start at their smallest.
    let mut markets = Vec::new();
    for &index in open {
        let layer = &layers[index];
        let formats = CANDIDATES
            .into_iter()
            .filter(|&format| allowed(format) && destination.fits(layer, format));
        let offers = sample(index)
            .and_then(|rows| offers(layer, formats, destination, rows))
            .map_err(|error| error.in_layer(&layer.path))?;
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
    let mut queue: BinaryHeap<_> =
        markets.iter().enumerate().filter_map(|(market, one)| best(market, one, left)).collect();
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

fn offers(
    layer: &Layer,
    formats: impl Iterator<Item = Format>,
    destination: Destination,
    rows: Tensor<2>,
) -> Result<Vec<Offer>> {
    let offer = |format| {
        let error = relative_error(&rows, &QTensor::quantize(rows.clone(), format)?);
        Ok(Offer {
            format,
            bytes: destination.bytes(layer, format)?,
            harm: (layer.dims[0] * layer.dims[1]) as f64 * error,
        })
    };
    formats.map(offer).collect()
}
