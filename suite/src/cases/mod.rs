//! The cases, by group.

mod edges;
mod encoding;
mod faults;
mod layout;
mod matmul;
mod order;
mod refusals;
mod regrouping;

use burn::backend::quantization::QuantScheme;
use burn::backend::{Backend, FloatDType};
use fastrand::Rng;

use crate::subject::Subject;
use crate::{Case, Extension};

struct Cases<'a, B: Backend> {
    device: &'a B::Device,
    declared: &'a [Extension],
    takes: fn(&QuantScheme) -> bool,
    group: &'static str,
    list: Vec<Case>,
}

impl<B: Backend> Cases<'_, B> {
    /// A case of the last of `extensions`, or of Burn's contract if there is none. The backend is
    /// also held to the others that it has declared. The random numbers follow from the name.
    fn add_under(
        &mut self,
        extensions: &[Extension],
        name: String,
        check: impl FnOnce(&Subject<B>, &mut Rng) + Clone + Send + 'static,
    ) {
        let Self { device, declared, takes, .. } = *self;
        let (extension, group) = (extensions.last().copied(), self.group);
        let held = |one: &Extension| declared.contains(one) || Some(*one) == extension;
        let subject =
            Subject::new(device.clone(), extensions.iter().copied().filter(held).collect(), takes);
        let seed =
            name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        let run = Box::new(move || subject.run(|on| check(on, &mut Rng::with_seed(seed))));
        let skipped = extension.is_some_and(|extension| !declared.contains(&extension));
        self.list.push(Case { group, name, extension, skipped, run });
    }

    /// A case of Burn's contract, and a stricter one for each of `extensions` in turn.
    fn add(
        &mut self,
        extensions: &[Extension],
        name: &str,
        check: impl FnOnce(&Subject<B>, &mut Rng) + Clone + Send + 'static,
    ) {
        self.add_under(&[], name.to_owned(), check.clone());
        for (index, extension) in extensions.iter().enumerate() {
            self.add_under(&extensions[..=index], format!("{name}::{extension}"), check.clone());
        }
    }

    /// A case that is no part of the contract. It needs the last of `extensions`.
    fn add_only(
        &mut self,
        extensions: &[Extension],
        name: &str,
        check: impl FnOnce(&Subject<B>, &mut Rng) + Clone + Send + 'static,
    ) {
        self.add_under(extensions, name.to_owned(), check);
    }

    /// As [`Cases::add`], for a device with arithmetic in `dtype`.
    fn add_in(
        &mut self,
        dtype: FloatDType,
        extensions: &[Extension],
        name: &str,
        check: impl FnOnce(&Subject<B>, &mut Rng) + Clone + Send + 'static,
    ) {
        let (first, supported) = (self.list.len(), B::supports_dtype(self.device, dtype.into()));
        self.add(extensions, &format!("{name}::{dtype:?}").to_lowercase(), check);
        self.list[first..].iter_mut().for_each(|case| case.skipped |= !supported);
    }
}

/// Adds functions as cases of the same name.
macro_rules! add_all {
    ($cases:ident.$add:ident($extensions:expr): $($case:ident),* $(,)?) => {{
        $($cases.$add($extensions, stringify!($case), $case);)*
    }};
}
use add_all;

pub fn all<B: Backend>(
    device: &B::Device,
    declared: &[Extension],
    takes: fn(&QuantScheme) -> bool,
) -> Vec<Case> {
    let mut cases = Cases::<B> { device, declared, takes, group: "", list: Vec::new() };
    let mut group = |name, add: fn(&mut Cases<'_, B>)| {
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
