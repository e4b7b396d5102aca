use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use super::Moments;
use crate::format::block::MAX_BLOCK;
use crate::{Error, Result};

/// What a [`Calibration`](super::Calibration) learned of each layer, for
/// [`Policy::with_statistics`](crate::Policy::with_statistics).
///
/// Clones share their memory, and only a clone is equal.
#[derive(Clone)]
pub struct Statistics {
    /// Each with the paths of the layers that have this weight: more than one if it is tied.
    layers: Arc<[(Vec<String>, Arc<LayerStatistics>)]>,
    by_path: Arc<BTreeMap<String, usize>>,
}

// It never changes, so a panic cannot leave it half changed.
impl UnwindSafe for Statistics {}
impl RefUnwindSafe for Statistics {}
impl UnwindSafe for LayerStatistics {}
impl RefUnwindSafe for LayerStatistics {}

pub struct LayerStatistics {
    /// The number of input vectors.
    pub count: u64,
    /// The sum of each input's squares over them.
    pub squares: Vec<f32>,
    /// `H`. With gradients, a vector counts the more the larger the gradient at its outputs.
    pub inputs: Moments,
    /// `G`. Its trace is that of `H`.
    pub outputs: Option<Moments>,
    /// The start of the weight's first row, which tells one model from another of its shape.
    pub fingerprint: Vec<f32>,
}

impl Statistics {
    pub(crate) fn new(layers: Vec<(Vec<String>, Arc<LayerStatistics>)>) -> Result<Self> {
        let mut by_path = BTreeMap::new();
        for (index, (paths, layer)) in layers.iter().enumerate() {
            for path in paths {
                layer.check_finite().map_err(|error| error.in_layer(path))?;
                if by_path.insert(path.clone(), index).is_some() {
                    return Err(
                        Error::Statistics("two layers have this path".into()).in_layer(path)
                    );
                }
            }
        }
        Ok(Self { layers: layers.into(), by_path: by_path.into() })
    }

    /// The paths of the layers that it knows, in alphabetical order. One that never ran is not among them.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.by_path.keys().map(String::as_str).filter(|path| self.get(path).is_some())
    }

    /// Whether it knows how any layer's outputs affect the model's.
    pub fn has_gradients(&self) -> bool {
        self.layers.iter().any(|(_, layer)| layer.outputs.is_some())
    }

    /// The same under other paths, such as the names that a file gives the layers.
    ///
    /// # Errors
    ///
    /// If two layers that are not tied come to one path.
    pub fn renamed(&self, mut rename: impl FnMut(&str) -> String) -> Result<Self> {
        let renamed = |(paths, layer): &(Vec<String>, Arc<_>)| {
            let paths = BTreeSet::from_iter(paths.iter().map(|path| rename(path)));
            (paths.into_iter().collect(), Arc::clone(layer))
        };
        Self::new(self.layers.iter().map(renamed).collect())
    }

    pub(crate) fn layers(&self) -> &[(Vec<String>, Arc<LayerStatistics>)] {
        &self.layers
    }

    pub(crate) fn get(&self, path: &str) -> Option<&Arc<LayerStatistics>> {
        self.by_path.get(path).map(|&index| &self.layers[index].1).filter(|layer| layer.has_run())
    }

    /// Those of a whole layer, or of each of the experts that a file has stacked in it, or nothing.
    pub(crate) fn of_parts(&self, path: &str, experts: usize) -> Vec<Option<&LayerStatistics>> {
        let get = |path: &str| self.get(path).map(|own| &**own);
        let parts = match get(path) {
            None => Vec::from_iter((0..experts).map(|expert| get(&format!("{path}.{expert}")))),
            whole => vec![whole],
        };
        if parts.iter().any(Option::is_some) { parts } else { Vec::new() }
    }

    /// Refuses the statistics of a model with other layers. `dims_of` gives a layer's outputs and inputs.
    pub(crate) fn check_fit(&self, dims_of: impl Fn(&str) -> Option<[usize; 2]>) -> Result<()> {
        for (paths, layer) in self.layers().iter().filter(|(_, layer)| layer.has_run()) {
            let found = paths.iter().filter_map(|path| Some((path, dims_of(path)?)));
            if found.clone().next().is_none() {
                return Err(of_another_model("this one has no such layer").in_layer(&paths[0]));
            }
            for (path, [outputs, inputs]) in found {
                let own = [
                    layer.outputs.as_ref().map_or(outputs.max(1), Moments::len),
                    layer.inputs.len(),
                ];
                if own != [outputs, inputs] {
                    let why =
                        format!("their weight is {own:?}, and this one [{outputs}, {inputs}]");
                    return Err(of_another_model(&why).in_layer(path));
                }
            }
        }
        Ok(())
    }
}

/// The path of a stack, and an expert's place in it.
pub fn expert_of(path: &str) -> Option<(&str, usize)> {
    let (stack, expert) = path.rsplit_once('.')?;
    Some((stack, expert.parse().ok()?))
}

fn of_another_model(why: &str) -> Error {
    Error::Statistics(format!("the statistics are of another model: {why}"))
}

impl LayerStatistics {
    /// From an importance matrix.
    pub fn of_squares(squares: Vec<f32>, count: u64) -> Self {
        let inputs = Moments::of_diagonal(squares.clone());
        Self { count, squares, inputs, outputs: None, fingerprint: Vec::new() }
    }

    /// One that has not is kept, so that a stack of experts has no gaps.
    pub fn has_run(&self) -> bool {
        self.count > 0 || self.outputs.is_some()
    }

    /// Whether its parts are of one layer, and no block of any format crosses a square.
    pub fn is_consistent(&self) -> bool {
        let (len, span) = (self.inputs.len(), self.inputs.span);
        self.squares.len() == len && ([1, len].contains(&span) || span.is_multiple_of(MAX_BLOCK))
    }

    /// No product is larger than the larger of its two squares, so these stand for all.
    pub fn check_finite(&self) -> Result<()> {
        let is_sound = |sums: &[f32]| sums.iter().all(|sum| (0.0..=f32::MAX).contains(sum));
        let what = match &self.outputs {
            _ if !is_sound(&self.squares) => "inputs",
            Some(outputs) if !is_sound(&outputs.diagonal) => "gradients",
            _ if !is_sound(&self.inputs.diagonal) => "gradients",
            _ => return Ok(()),
        };
        Err(Error::Statistics(format!("its {what} hold a NaN, or values too large to square")))
    }

    /// Refuses a weight that is not the one that was watched, however coarsely that was packed.
    pub fn check_first_row(&self, row: &[f32]) -> Result<()> {
        let dot = |a: &[f32], b: &[f32]| {
            a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
        };
        let (known, row) = (&self.fingerprint[..], &row[..row.len().min(self.fingerprint.len())]);
        match dot(known, row) < 0.7 * (dot(known, known) * dot(row, row)).sqrt() {
            true => Err(of_another_model("its weight has other values")),
            false => Ok(()),
        }
    }
}

impl PartialEq for Statistics {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.layers, &other.layers)
    }
}

impl fmt::Debug for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Statistics").field("layers", &self.by_path.len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for LayerStatistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LayerStatistics").field("count", &self.count).finish_non_exhaustive()
    }
}
