use core::fmt;

use burn_quant_kernels::calibration::Errors;
use serde::Serialize;

use crate::{Compute, Format};

/// What a policy did, or would do. It prints as a table.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The layers, in the module's or the file's order.
    pub layers: Vec<LayerReport>,
    /// What the layers do not show: that a budget had no gradients to go by, or why the program that
    /// a written file is meant for cannot open it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The error of the model's output, if [`Policy::apply_within`](crate::Policy::apply_within) has measured it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<f64>,
}

/// What became of one layer's weight.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LayerReport {
    /// The layer's path, such as `blocks.0.up`.
    pub path: String,
    /// The number of weights.
    pub weights: usize,
    /// The format that it has now, or `None` for a float parameter.
    pub format: Option<Format>,
    /// How it multiplies, if its mode says.
    pub compute: Option<Compute>,
    /// Why it was left as it was, if it was.
    pub kept: Option<Kept>,
    /// Each step from the mode asked for to the one used.
    pub fallbacks: Vec<String>,
    /// The bytes that it took.
    pub bytes_before: usize,
    /// The bytes that it takes now.
    pub bytes_after: usize,
    /// The squared error over the weights' own square. A dry run has none, nor has a layer that
    /// was not encoded.
    pub error: Option<f64>,
    /// The same for its outputs on inputs that the calibration held out, if it was encoded under statistics.
    /// With gradients, each input and output counts by its effect on the model's output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_error: Option<f64>,
}

impl LayerReport {
    pub(crate) fn set_errors(&mut self, errors: Option<Errors>) {
        self.error = errors.map(|errors| errors.weights);
        self.output_error = errors.and_then(|errors| errors.outputs);
    }
}

/// Why a policy left a layer as it was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kept {
    /// A rule with this pattern says so.
    Rule(String),
    /// The model marks it as needing full precision.
    Marked,
    /// It is a convolution whose filters have one channel each, as a depthwise one or a Fourier transform has.
    Depthwise,
    /// Its values are those of a fixed transform, such as a Fourier basis or a mel filter bank.
    Transform,
    /// It is part of a vision tower.
    Vision,
    /// It is an output head.
    Head,
    /// It is an embedding.
    Embedding,
    /// It is in one of the first or last blocks of its stack.
    Schedule,
    /// It is below the minimum size.
    Small,
    /// The mode is `none`, or came to that.
    NoMode,
    /// It is one of Burn's own layers, which only [`device`](crate::device) and its kind can pack.
    Device,
    /// It is a parameter of no layer, with more axes than a matrix.
    NotAMatrix,
    /// The program that runs such files, llama.cpp or transformers, needs it as it is.
    Runtime,
    /// It was trained for its format, which a budget leaves as it is.
    Trained,
}

/// A longer name pushes its own row aside, and not the whole table.
const WIDEST_COLUMN: usize = 100;

impl fmt::Display for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rule(pattern) => return write!(f, "the rule {pattern:?}"),
            Self::Marked => "marked for full precision",
            Self::Depthwise => "filters of one channel",
            Self::Transform => "a fixed transform",
            Self::Vision => "vision tower",
            Self::Head => "output head",
            Self::Embedding => "embedding",
            Self::Schedule => "first or last block",
            Self::Small => "below the minimum size",
            Self::NoMode => "no mode applies",
            Self::Device => "a stock layer; make the model on burn_quant::device() to pack it",
            Self::Trained => "trained for its format",
            Self::NotAMatrix => "not a matrix",
            Self::Runtime => "the file's runtime needs it as it is",
        })
    }
}

impl Report {
    pub(crate) fn of(layers: Vec<LayerReport>) -> Self {
        Self { layers, warnings: Vec::new(), error: None }
    }

    /// The bytes that the weights took.
    pub fn bytes_before(&self) -> usize {
        self.layers.iter().map(|layer| layer.bytes_before).sum()
    }

    /// The bytes that the weights take now.
    pub fn bytes_after(&self) -> usize {
        self.layers.iter().map(|layer| layer.bytes_after).sum()
    }

    /// The bits that a weight takes now, on average.
    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes_after() as f64
            / self.layers.iter().map(|layer| layer.weights).sum::<usize>().max(1) as f64
    }

    /// The layers as JSON, with the fields' names as keys.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a report is valid JSON")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let calibrated = self.layers.iter().any(|layer| layer.output_error.is_some());
        let errors = |weights: String, outputs: String| match calibrated {
            true => format!("{weights:>8} {outputs:>12}"),
            false => weights,
        };
        let number =
            |error: Option<f64>| error.map_or(String::new(), |error| format!("{error:.1e}"));
        let row = |layer: &LayerReport| {
            let notes: Vec<_> = layer
                .kept
                .iter()
                .map(|why| format!("kept: {why}"))
                .chain(layer.fallbacks.iter().cloned())
                .collect();
            [
                layer.path.escape_debug().to_string(),
                layer.format.map_or("float".to_owned(), |format| format.to_string()),
                layer.bytes_before.to_string(),
                layer.bytes_after.to_string(),
                errors(number(layer.error), number(layer.output_error)),
                notes.join("; "),
            ]
        };
        let heading = errors("error".to_owned(), "output error".to_owned());
        let mut rows = vec![
            ["layer", "format", "bytes before", "bytes after", &heading, ""].map(str::to_owned),
        ];
        rows.extend(self.layers.iter().map(row));
        rows.push([
            "total".to_owned(),
            format!("{:.2} bits", self.bits_per_weight()),
            self.bytes_before().to_string(),
            self.bytes_after().to_string(),
            String::new(),
            String::new(),
        ]);
        let [a, b] = [0, 1].map(|column| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .fold(0, usize::max)
                .min(WIDEST_COLUMN)
        });
        let line = |[path, format, before, after, error, notes]: &[String; 6]| {
            format!("{path:a$}  {format:b$} {before:>12} {after:>12} {error:>8}  {notes}")
                .trim_end()
                .to_owned()
        };
        f.write_str(&rows.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}
