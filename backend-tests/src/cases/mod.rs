//! The cases, by group.

mod edges;
mod encoding;
mod faults;
mod layout;
mod matmul;
mod order;
mod refusals;
mod regrouping;

use burn::backend::{Backend, FloatDType};
use fastrand::Rng;

use crate::Case;
use crate::subject::Subject;

struct Cases<B: Backend> {
    subject: Subject<B>,
    group: &'static str,
    list: Vec<Case>,
}

impl<B: Backend> Cases<B> {
    /// A case's random numbers follow from its name.
    fn add(
        &mut self,
        name: impl Into<String>,
        case: impl FnOnce(&Subject<B>, &mut Rng) + Send + 'static,
    ) {
        let (name, subject): (String, _) = (name.into(), self.subject.clone());
        let seed =
            name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        let run = Box::new(move || case(&subject, &mut Rng::with_seed(seed)));
        self.list.push(Case { group: self.group, name, skipped: false, run });
    }

    /// A case that only a device with arithmetic in `dtype` can run.
    fn add_in(
        &mut self,
        dtype: FloatDType,
        name: &str,
        case: impl FnOnce(&Subject<B>, &mut Rng) + Send + 'static,
    ) {
        self.add(format!("{name}::{dtype:?}").to_lowercase(), case);
        let added = self.list.last_mut().expect("a case was just added");
        added.skipped = !B::supports_dtype(&self.subject.device, dtype.into());
    }
}

/// Adds functions as cases of the same name.
macro_rules! add_all {
    ($cases:ident: $($case:ident),* $(,)?) => {
        $($cases.add(stringify!($case), $case);)*
    };
}
use add_all;

pub fn all<B: Backend>(device: B::Device) -> Vec<Case> {
    let mut cases = Cases { subject: Subject::<B> { device }, group: "", list: Vec::new() };
    let mut group = |name, add: fn(&mut Cases<B>)| {
        cases.group = name;
        add(&mut cases);
    };
    group("encoding", encoding::add);
    group("data", encoding::add_data);
    group("layout", layout::add);
    group("chains", layout::add_chains);
    group("views", layout::add_views);
    group("order", order::add);
    group("matmul", matmul::add);
    group("edges", edges::add);
    group("faults", faults::add);
    group("refusals", refusals::add);
    cases.list
}
