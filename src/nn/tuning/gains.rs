//! What a packed weight's scales are multiplied by while they are trained.

use std::sync::{Arc, OnceLock};

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{DType, Int, Tensor};

use super::CONTAINER;
use crate::tensor::{floats, spread};
use crate::{QTensor, Result};

pub const NAMES: [&str; 2] = ["scale_gains", "factor_gains"];

/// A logarithm for each group of columns.
#[derive(Clone, Debug)]
pub struct Logs {
    pub param: Param<Tensor<2>>,
    pub group: usize,
}

/// As logarithms they start at zero, and one learning rate suits all scales.
#[derive(Clone, Debug)]
pub struct Gains {
    /// With a row for each output.
    pub scales: Logs,
    /// One row, for the factors of a rotated format.
    pub factors: Option<Logs>,
    /// Made at the first use after a mapper.
    applied: Arc<OnceLock<QTensor>>,
}

impl Gains {
    /// Gains that change nothing yet, if the scales can be trained.
    pub fn new(packed: &QTensor) -> Option<Self> {
        let ([rows, cols], (group, factor_group)) = (packed.dims(), packed.scale_groups()?);
        let logs = |rows, group| {
            let zeros = Tensor::zeros([rows, cols.div_ceil(group)], (&packed.device(), DType::F32));
            Logs { param: Param::from_tensor(zeros), group }
        };
        Some(Self {
            scales: logs(rows, group),
            factors: factor_group.map(|group| logs(1, group)),
            applied: Arc::default(),
        })
    }

    pub fn applied(&self, base: &QTensor) -> Result<&QTensor> {
        if let Some(applied) = self.applied.get() {
            return Ok(applied);
        }
        let gains =
            |logs: &Logs| Vec::from_iter(floats(logs.param.val()).into_iter().map(f32::exp));
        let applied = base.rescaled(
            &gains(&self.scales),
            &self.factors.as_ref().map(gains).unwrap_or_default(),
        )?;
        Ok(self.applied.get_or_init(|| applied))
    }

    pub fn are_under_autodiff(&self) -> bool {
        self.scales.param.device().is_autodiff()
    }

    /// The logarithm of each weight's gain, in all rows or in some.
    pub fn of_weights(&self, rows: Option<Tensor<1, Int>>, cols: usize) -> Tensor<2> {
        let scales =
            rows.into_iter().fold(self.scales.param.val(), |all, rows| all.select(0, rows));
        let each = spread(scales, self.scales.group, cols);
        self.factors.iter().fold(each, |each, own| each + spread(own.param.val(), own.group, cols))
    }

    pub fn map_params(self, mut map: impl FnMut(Param<Tensor<2>>) -> Param<Tensor<2>>) -> Self {
        let mut map = |logs: Logs| Logs { param: map(logs.param), ..logs };
        Self { scales: map(self.scales), factors: self.factors.map(map), applied: Arc::default() }
    }

    pub fn visit(&self, visitor: &mut impl ModuleVisitor) {
        for (name, logs) in NAMES.into_iter().zip([&self.scales].into_iter().chain(&self.factors)) {
            visitor.enter_module(name, CONTAINER);
            logs.param.visit(visitor);
            visitor.exit_module(name, CONTAINER);
        }
    }

    pub fn map(self, mapper: &mut impl ModuleMapper) -> Self {
        let mut names = NAMES.into_iter();
        self.map_params(|param| {
            let name = names.next().expect("each has a name");
            mapper.enter_module(name, CONTAINER);
            let param = Module::map(param, mapper);
            mapper.exit_module(name, CONTAINER);
            param
        })
    }
}
