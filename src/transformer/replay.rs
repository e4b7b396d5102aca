use core::fmt;
use std::rc::Rc;

use burn::tensor::{DType, Device, Tensor};

#[cfg(feature = "cubecl")]
use super::graph::Captured;
use super::step::Step;
use super::{KvCache, Pairing, Rotation};

/// A model's step for one token of each sequence, which a GPU records once and then repeats as a graph.
///
/// That spares the host the launches, which for a small model take longer than the kernels. The first
/// run is an ordinary one, and so is each that must enlarge the caches or part them from a clone. Where no graph
/// can be recorded, as on the CPU, all are. On a GPU, a warning in the `log` then gives the cause.
///
/// ```
/// use burn::prelude::*;
/// use burn_quant::transformer::{KvCache, KvFormat, Pairing, Replay, Rotation};
///
/// let (device, mut caches) = (Device::flex(), [KvCache::new(2048, KvFormat::F16)]);
/// let step = |x: Tensor<4>, rotations: &[Rotation], caches: &mut [KvCache]| {
///     let turned = rotations[0].apply(x.clone())?;
///     caches[0].attend(turned.clone(), turned, x)
/// };
/// // SAFETY: the step reads nothing but its arguments.
/// let mut replay = unsafe { Replay::new(&mut caches, step) };
/// for position in 0..3 {
///     let rotation = Rotation::new(&[0.1; 16], position..position + 1, Pairing::Halves, &device);
///     replay.run(Tensor::ones([1, 4, 1, 32], &device), &[rotation])?;
/// }
/// assert_eq!(replay.caches()[0].len(), 3);
/// # Ok::<(), burn_quant::Error>(())
/// ```
pub struct Replay<'a, const D: usize, E> {
    #[cfg(feature = "cubecl")]
    captured: Option<Captured<'a, D>>,
    caches: &'a mut [KvCache],
    step: Rc<Step<'a, D, E>>,
    /// The arguments of the last run, if it added one token to every cache.
    last: Option<Signature<D>>,
    /// Whether the device has declined to record.
    #[cfg(feature = "cubecl")]
    declined: bool,
}

/// What must stay the same from a recording to its replay.
#[derive(PartialEq)]
struct Signature<const D: usize> {
    input: ([usize; D], DType, Device),
    rotations: Vec<([usize; 4], Pairing, Device)>,
}

impl<const D: usize> Signature<D> {
    fn new(input: &Tensor<D>, rotations: &[Rotation]) -> Self {
        let of = |Rotation { tables: [cos, _], pairing }: &Rotation| {
            (cos.dims(), *pairing, cos.device())
        };
        let rotations = rotations.iter().map(of).collect();
        Self { input: (input.dims(), input.dtype(), input.device()), rotations }
    }
}

impl<'a, const D: usize, E: 'a> Replay<'a, D, E> {
    /// `step` gets the arguments of [`Replay::run`] and the caches, and attends through each cache once.
    ///
    /// A replay repeats the kernels and not the closure. So the step must take positions only from the
    /// rotations and the caches, and must not read a tensor back, as a lookup or a choice of experts does.
    /// A step that clones a cache is never recorded.
    ///
    /// # Safety
    ///
    /// Every other tensor that `step` reads must live as long as the result. A model that the closure
    /// borrows does, unless it replaces its tensors through a cell or a lock.
    pub unsafe fn new(
        caches: &'a mut [KvCache],
        step: impl Fn(Tensor<D>, &[Rotation], &mut [KvCache]) -> Result<Tensor<D>, E> + 'a,
    ) -> Self {
        Self {
            #[cfg(feature = "cubecl")]
            captured: None,
            caches,
            step: Rc::new(step),
            last: None,
            #[cfg(feature = "cubecl")]
            declined: false,
        }
    }

    /// The caches, whose lengths are the positions of the next tokens.
    pub fn caches(&self) -> &[KvCache] {
        self.caches
    }

    /// Whether the last run was a graph's.
    pub fn is_captured(&self) -> bool {
        #[cfg(feature = "cubecl")]
        if self.captured.is_some() {
            return true;
        }
        false
    }

    /// What the step gives for the next token.
    ///
    /// # Errors
    ///
    /// The step's own.
    pub fn run(&mut self, input: Tensor<D>, rotations: &[Rotation]) -> Result<Tensor<D>, E> {
        let signature = Some(Signature::new(&input, rotations));
        #[cfg(feature = "cubecl")]
        if let Some(output) = self.replayed(signature == self.last, &input, rotations) {
            return Ok(output);
        }
        let lengths = self.caches.first().map_or(&[][..], KvCache::lengths);
        let next = Vec::from_iter(lengths.iter().map(|len| len + 1));
        self.last = None;
        let output = (self.step)(input, rotations, self.caches)?;
        if !next.is_empty() && self.caches.iter().all(|cache| cache.lengths() == next) {
            self.last = signature;
        }
        Ok(output)
    }

    #[cfg(feature = "cubecl")]
    fn replayed(
        &mut self,
        is_as_before: bool,
        input: &Tensor<D>,
        rotations: &[Rotation],
    ) -> Option<Tensor<D>> {
        // A graph has its own clone of each cache. Any other must first get a copy, from an ordinary run.
        let holders = 1 + usize::from(self.captured.is_some());
        if self.declined
            || !is_as_before
            || !self.caches.iter().all(|cache| cache.has_a_slot(holders))
        {
            self.captured = None;
        } else if self.captured.is_none() {
            self.captured = Captured::new(self.step.clone(), self.caches, input, rotations);
            self.declined = self.captured.is_none();
        }
        let captured = self.captured.as_mut()?;
        // SAFETY: the caller of `new` has vouched for the step's tensors.
        let output = unsafe { captured.run(self.caches[0].lengths(), input, rotations) };
        self.caches.iter_mut().for_each(|cache| cache.count_a_token(output.is_some()));
        // An ordinary run then gives the step's own error.
        self.captured.take_if(|_| output.is_none());
        output
    }
}

impl<const D: usize, E> fmt::Debug for Replay<'_, D, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("caches", &self.caches).finish_non_exhaustive()
    }
}
