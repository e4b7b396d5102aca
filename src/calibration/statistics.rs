use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use burn_quant_kernels::calibration::{LayerStatistics, of_another_model};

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
            for (path, dims) in found {
                layer.check_dims(dims).map_err(|error| error.in_layer(path))?;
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
