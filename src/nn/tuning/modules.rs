//! Starts training the scales of a whole module.

use burn::module::Module;

use crate::Result;
use crate::nn::walk::{Weights, edit_weights};
use crate::nn::{Role, Weight};

/// Whether the two are one weight in two places, as a table and its head are.
fn are_tied(a: &Weight, b: &Weight) -> bool {
    let has_table = [a.role, b.role].contains(&Role::Embedding);
    a.id() == b.id()
        || has_table && a.packed().zip(b.packed()).is_some_and(|(a, b)| a.is_same_as(b))
}

/// A copy in which scales are trained, and the paths of those layers. Tied weights stay fixed, since they would part.
pub fn with_trained_scales<M: Module>(module: &M) -> Result<(M, Vec<String>)> {
    let (all, mut paths) = (module.weights(), Vec::new());
    let edited = edit_weights(module, |path, weight| {
        let is_tied = all.iter().any(|(other, twin)| other != path && are_tied(weight, twin));
        weight.finish_training()?;
        if !is_tied && !weight.is_reparameterized() && weight.train_scales() {
            paths.push(path.to_owned());
        }
        Ok(())
    })?;
    Ok((edited, paths))
}

pub fn with_frozen_matrices<M: Module>(module: &M) -> M {
    let edited = edit_weights(module, |_, weight| {
        weight.set_require_grad(false);
        Ok(())
    });
    edited.expect("the edit cannot fail")
}

/// A copy whose trained floats have their codes, which its own copies then need not make.
#[cfg(feature = "autodiff")]
pub fn with_codes_made<M: Module>(module: &M) -> Result<M> {
    edit_weights(module, |_, weight| {
        weight.trained_format().map_or(Ok(()), |_| weight.tuned().map(drop))
    })
}

/// Gives trained floats the codes of a copy's `weights`, whose scales depend on the way that they came.
#[cfg(feature = "autodiff")]
pub fn share_codes(module: &mut impl Module, weights: Vec<(String, Weight)>) {
    let mut shared = module.weights().into_iter().zip(weights).map(|((_, mut own), (_, other))| {
        if other.trained_format().is_some() {
            own.tuning = other.tuning;
        }
        own
    });
    module.set_weights(&mut shared);
}
