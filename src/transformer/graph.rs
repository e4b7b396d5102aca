//! A decode step that was recorded once, with the buffers that it reads its arguments from.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use burn::backend::Dispatch;
use burn::tensor::{Graph, Tensor, capture};

use super::gpu::{Overflow, Pin, gpu_of, overwrite, positions};
use super::step::Step;
use super::{KvCache, Rotation};
use crate::device::{from_member, members_of, to_member};
use crate::ops::StepOps;

type Recorded<'a, const D: usize> = Box<dyn FnMut() -> Option<Tensor<D>> + 'a>;

pub struct Captured<'a, const D: usize> {
    graph: Graph<Option<Tensor<D>>, Recorded<'a, D>>,
    /// The input, and then the tables of each rotation.
    arguments: Vec<Tensor<4>>,
    pin: Arc<Pin>,
}

fn flat<const D: usize>(tensor: &Tensor<D>) -> Tensor<4> {
    to_member(tensor.clone()).reshape([1, 1, 1, -1])
}

fn arguments<const D: usize>(input: &Tensor<D>, rotations: &[Rotation]) -> Vec<Tensor<4>> {
    let tables = rotations.iter().flat_map(|rotation| &rotation.tables);
    [flat(input)].into_iter().chain(tables.map(flat)).collect()
}

/// The same values in a buffer of their own.
fn copy(tensor: Tensor<4>) -> Tensor<4> {
    overwrite(Tensor::empty(tensor.dims(), (&tensor.device(), tensor.dtype())), tensor)
}

impl<'a, const D: usize> Captured<'a, D> {
    /// Records the next step, if the device can. The caches have one set of lengths, and room for a token.
    ///
    /// The step runs a few times meanwhile. Each writes the same token to the same slots.
    pub fn new<E: 'a>(
        step: Rc<Step<'a, D, E>>,
        caches: &[KvCache],
        input: &Tensor<D>,
        rotations: &[Rotation],
    ) -> Option<Self> {
        let (gpu, device) = (gpu_of(input)?, input.device());
        // A graph holds the work of one device.
        if members_of(&device).is_some() {
            return None;
        }
        let arguments = Vec::from_iter(arguments(input, rotations).into_iter().map(copy));
        let starts = positions(caches[0].lengths().iter().copied(), &gpu);
        let caches = caches.to_vec();
        let (is_cloned, may_overflow) = Default::default();
        let pin = Arc::new(Pin { starts, is_cloned, overflow: Overflow::new(&gpu), may_overflow });
        let input = from_member(arguments[0].clone().reshape(input.dims()), &device);
        let (mut rotations, mut stable) = (rotations.to_vec(), arguments[1..].iter());
        for table in rotations.iter_mut().flat_map(|rotation| &mut rotation.tables) {
            *table = from_member(stable.next()?.clone().reshape(table.dims()), &table.device());
        }
        let run = {
            let pin = pin.clone();
            move || {
                let mut caches = caches.clone();
                for cache in &mut caches {
                    cache.slots_mut()?.pinned = Some(pin.clone());
                }
                step(input.clone(), &rotations, &mut caches).ok().map(to_member)
            }
        };
        // An op on another thread would go to another stream than the one that is recorded.
        let graph = capture(&gpu, Box::new(run) as Recorded<'a, D>);
        let cause = match graph.capture_error() {
            _ if pin.is_cloned.load(Relaxed) => "it clones a cache".to_owned(),
            Some(error) => error.to_string(),
            None if graph.output().is_none() => "it returned an error".to_owned(),
            None => return Some(Self { graph, arguments, pin }),
        };
        log::warn!("a step is not replayed as a graph on {gpu:?}, and so runs slower: {cause}");
        None
    }

    /// Runs the step on arguments of the recorded shapes, for sequences of these lengths. It gives
    /// nothing if a value was too large for a cache.
    ///
    /// # Safety
    ///
    /// Every tensor that the step read while it was recorded, beside its arguments, still exists.
    pub unsafe fn run(
        &mut self,
        lengths: &[usize],
        input: &Tensor<D>,
        rotations: &[Rotation],
    ) -> Option<Tensor<D>> {
        for (stable, new) in self.arguments.iter().zip(arguments(input, rotations)) {
            overwrite(stable.clone(), new);
        }
        let starts = positions(lengths.iter().copied(), &self.pin.starts.device()).into_dispatch();
        Dispatch::step_overwrite_int(self.pin.starts.clone().into_dispatch(), starts);
        // SAFETY: the graph's closure holds the arguments and the caches' buffers, and the caller vouches
        // for the rest. Its `Rc` keeps all this on one thread, and so on one stream.
        let output = unsafe { self.graph.replay() }.clone().expect("the step gave a tensor");
        // The next replay writes to the same buffer.
        let output = from_member(copy(flat(&output)).reshape(output.dims()), &input.device());
        (!(self.pin.may_overflow.load(Relaxed) && self.pin.overflow.is_set())).then_some(output)
    }
}
