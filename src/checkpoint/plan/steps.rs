//! What a load will do.

use std::sync::Arc;

use burn::tensor::Device;
use burn_quant_kernels::calibration::LayerStatistics;

use super::route::Route;
use super::slots::Slot;
use super::target::Target;
use super::{Loader, Transform};
use crate::checkpoint::file::{Entry, Stored};
use crate::{Compute, Report};

/// A load that has been checked and has taken no memory yet. [`Plan::load`] carries it out.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) sources: Vec<Source>,
    pub(crate) left_out: Vec<LeftOut>,
    pub(crate) ties: Vec<(String, String)>,
    pub(crate) missing: Vec<String>,
    pub(crate) unused: Vec<String>,
    pub(crate) report: Report,
    pub(crate) scratch_bytes: u64,
    pub(crate) loader: Loader,
    /// What it was made for: the digests of the files' headers, and the module's parameters.
    pub(crate) headers: Vec<String>,
    pub(crate) slots: Vec<Slot>,
}

/// A tensor that will be read, and what is made of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// The tensor in the file.
    pub entry: Entry,
    /// One, or more if it is split or is a stack of experts.
    pub outputs: Vec<Output>,
}

/// A tensor that will be made, in a buffer of its own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// Its path in the module.
    pub name: String,
    /// What is done to the source, with the transposition that a linear weight may need.
    pub transforms: Vec<Transform>,
    /// Its shape. The weight of a `QLinear` has a row for each output.
    pub shape: Vec<usize>,
    /// Its format or type.
    pub stored: Stored,
    /// The memory that it takes.
    pub bytes: usize,
    /// Where it will be.
    pub device: Device,
    pub(crate) route: Route,
    pub(crate) target: Target,
    pub(crate) compute: Option<Compute>,
    pub(crate) statistics: Option<Arc<LayerStatistics>>,
}

/// A tensor that is not read, on purpose.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct LeftOut {
    /// Its name in the file.
    pub name: String,
    /// The reason given to [`Loader::skip`].
    pub reason: String,
}

impl Plan {
    /// The tensors that will be read, in order.
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// The tensors that are left out on purpose.
    pub fn left_out(&self) -> &[LeftOut] {
        &self.left_out
    }

    /// Each weight that will share another's memory, with that other.
    pub fn ties(&self) -> &[(String, String)] {
        &self.ties
    }

    /// The module's parameters that the file lacks.
    pub fn missing(&self) -> &[String] {
        &self.missing
    }

    /// The tensors that the module has no place for, by their new names.
    pub fn unused(&self) -> &[String] {
        &self.unused
    }

    /// What will become of each layer, without the errors, which only the load can measure.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The memory that the outputs take.
    pub fn total_bytes(&self) -> u64 {
        self.sources
            .iter()
            .flat_map(|source| &source.outputs)
            .map(|output| output.bytes as u64)
            .sum()
    }

    /// An estimate of the most host memory that the load takes beside its outputs.
    pub fn scratch_bytes(&self) -> u64 {
        self.scratch_bytes
    }
}
