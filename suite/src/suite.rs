//! What a backend declares.

use burn::backend::Backend;
use burn::backend::quantization::QuantScheme;

use crate::{Case, Extension, Trial, cases};

/// A backend's device, and what the backend supports. All other cases show as skipped.
#[must_use]
pub struct Suite<B: Backend> {
    device: B::Device,
    extensions: Vec<Extension>,
    takes: fn(&QuantScheme) -> bool,
    skipped: Vec<String>,
}

impl<B: Backend> Suite<B> {
    /// Burn's contract, for every scheme.
    pub fn new(device: B::Device) -> Self {
        Self { device, extensions: Vec::new(), takes: |_| true, skipped: Vec::new() }
    }

    /// Declares extensions.
    pub fn with(mut self, extensions: &[Extension]) -> Self {
        self.extensions.extend(extensions);
        self
    }

    /// Keeps to the schemes that the backend `takes`. A case is skipped if that leaves it none.
    pub fn schemes(self, takes: fn(&QuantScheme) -> bool) -> Self {
        Self { takes, ..self }
    }

    /// Skips the cases whose `group::name` starts with `prefix`, such as `layout::gather`.
    pub fn skip(mut self, prefix: impl Into<String>) -> Self {
        self.skipped.push(prefix.into());
        self
    }

    /// Every case.
    pub fn cases(&self) -> Vec<Case> {
        let mut all = cases::all::<B>(&self.device, &self.extensions, self.takes);
        for case in &mut all {
            let name = format!("{}::{}", case.group, case.name);
            case.skipped |= self.skipped.iter().any(|prefix| name.starts_with(prefix));
        }
        all
    }

    /// Every case as a test whose name starts with `backend`.
    pub fn trials(&self, backend: &str) -> Vec<Trial> {
        self.cases().into_iter().map(|case| case.into_trial(backend)).collect()
    }
}
