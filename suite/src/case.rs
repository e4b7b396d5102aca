//! One case, and how it ends.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use libtest_mimic::{Completion, Trial};

/// One case, ready to run on its device.
#[non_exhaustive]
pub struct Case {
    /// What it checks, such as `layout`.
    pub group: &'static str,
    /// Its name within the group.
    pub name: String,
    /// The extension that it checks, unless it is part of Burn's contract.
    pub extension: Option<crate::Extension>,
    /// Whether the backend lacks something that it needs, so that it must not run.
    pub skipped: bool,
    /// Runs it, and panics unless it passes. [`Case::outcome`] tells a failure from a case that
    /// finds none of its schemes supported.
    pub run: Box<dyn FnOnce() + Send>,
}

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The backend did what is expected.
    Passed,
    /// The backend has not declared something that the case needs.
    Skipped,
    /// With the op, its scheme and shape, and what was expected and got.
    Failed(String),
}

/// What a case unwinds with when it needs a scheme that the backend does not take.
pub(crate) struct Unsupported;

pub(crate) fn unsupported() -> ! {
    resume_unwind(Box::new(Unsupported))
}

pub(crate) fn message(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic with no message")
}

impl Case {
    /// Runs it, unless it is skipped.
    pub fn outcome(self) -> Outcome {
        if self.skipped {
            return Outcome::Skipped;
        }
        match catch_unwind(AssertUnwindSafe(self.run)) {
            Ok(()) => Outcome::Passed,
            Err(payload) if payload.is::<Unsupported>() => Outcome::Skipped,
            Err(payload) => Outcome::Failed(message(&*payload).to_owned()),
        }
    }

    pub(crate) fn into_trial(self, backend: &str) -> Trial {
        let (name, skipped) = (format!("{backend}::{}::{}", self.group, self.name), self.skipped);
        let rerun = format!("To run it alone, end the same `cargo test` with: -- --exact {name}");
        // The harness only runs a skipped case when it is told to.
        let run = move || match (Self { skipped: false, ..self }).outcome() {
            Outcome::Passed => Ok(Completion::Completed),
            Outcome::Skipped => Ok(Completion::ignored_with("its schemes are not supported")),
            Outcome::Failed(message) => Err(format!("{message}\n{rerun}").into()),
        };
        Trial::ignorable_test(name, run).with_ignored_flag(skipped)
    }
}
