//! Records any op of the member's, whatever its arguments and results.

use std::sync::{Arc, Mutex, PoisonError};

use burn::backend::ops::*;
use burn::backend::{
    BoolDType, DType, DispatchDevice, DispatchTensor, Distribution, FloatDType, IntDType, Scalar,
    Shape, Slice, TensorMetadata,
};
use burn::tensor::IndexingUpdateOp;

use super::{Inputs, Kind, Lazy, Op, Threads};

/// Flex gives rayon no op on tensors that has fewer values.
const LARGE: usize = 32 * 1024;
/// From here on it does so even for arithmetic.
const HUGE: usize = 4 * 1024 * 1024;
/// An op on so few values runs at once, if they are there.
const SMALL: usize = 4 * 1024;

/// The tensors among an op's arguments.
#[derive(Default)]
pub struct Recorder {
    inputs: Vec<Lazy>,
    /// That of any float result.
    dtype: Option<DType>,
}

/// An argument, and what stands for it until the op runs.
pub trait Arg {
    type Held: Send + Sync + 'static;

    fn hold(self, recorder: &mut Recorder) -> Self::Held;
}

/// What the member's op gets for something that was held.
pub trait Given<'a> {
    type Arg;

    fn give(&'a self, inputs: &mut Inputs) -> Self::Arg;
}

/// The place of a tensor among the inputs.
pub struct Slot(usize);
pub struct Plain<T>(T);
pub struct Lent<T: ?Sized>(Box<T>);

impl Arg for Lazy {
    type Held = Slot;

    fn hold(self, recorder: &mut Recorder) -> Slot {
        recorder.dtype = recorder.dtype.or(self.dtype);
        recorder.inputs.push(self);
        Slot(recorder.inputs.len() - 1)
    }
}

impl Given<'_> for Slot {
    type Arg = DispatchTensor;

    fn give(&self, inputs: &mut Inputs) -> DispatchTensor {
        inputs.member(self.0)
    }
}

impl<T: Arg> Arg for Option<T> {
    type Held = Option<T::Held>;

    fn hold(self, recorder: &mut Recorder) -> Self::Held {
        self.map(|one| one.hold(recorder))
    }
}

impl Given<'_> for Option<Slot> {
    type Arg = Option<DispatchTensor>;

    fn give(&self, inputs: &mut Inputs) -> Self::Arg {
        self.as_ref().map(|slot| slot.give(inputs))
    }
}

impl<T: Arg> Arg for Vec<T> {
    type Held = Vec<T::Held>;

    fn hold(self, recorder: &mut Recorder) -> Self::Held {
        self.into_iter().map(|one| one.hold(recorder)).collect()
    }
}

impl Given<'_> for Vec<Slot> {
    type Arg = Vec<DispatchTensor>;

    fn give(&self, inputs: &mut Inputs) -> Self::Arg {
        self.iter().map(|slot| slot.give(inputs)).collect()
    }
}

impl Arg for FloatDType {
    type Held = Plain<Self>;

    fn hold(self, recorder: &mut Recorder) -> Plain<Self> {
        recorder.dtype = Some(self.into());
        Plain(self)
    }
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        impl Arg for $type {
            type Held = Plain<Self>;

            fn hold(self, _: &mut Recorder) -> Plain<Self> {
                Plain(self)
            }
        }
    )*};
}
plain!(
    usize,
    bool,
    f64,
    [usize; 2],
    [usize; 3],
    core::ops::Range<i64>,
    Scalar,
    Shape,
    Distribution
);
plain!(IntDType, BoolDType, IndexingUpdateOp, PadMode, GridSampleOptions, InterpolateOptions);
plain!(ConvOptions<1>, ConvOptions<2>, ConvOptions<3>, DeformConvOptions<2>, UnfoldOptions);
plain!(
    ConvTransposeOptions<1>,
    ConvTransposeOptions<2>,
    ConvTransposeOptions<3>,
    AttentionModuleOptions
);

impl<T: Clone> Given<'_> for Plain<T> {
    type Arg = T;

    fn give(&self, _: &mut Inputs) -> T {
        self.0.clone()
    }
}

macro_rules! lent {
    ($($type:ty),*) => {$(
        impl Arg for &$type {
            type Held = Lent<$type>;

            fn hold(self, _: &mut Recorder) -> Lent<$type> {
                Lent(self.to_owned().into())
            }
        }
    )*};
}
lent!([usize], [Slice], [(usize, usize)], DispatchDevice);

impl<'a, T: ?Sized + 'a> Given<'a> for Lent<T> {
    type Arg = &'a T;

    fn give(&'a self, _: &mut Inputs) -> &'a T {
        &self.0
    }
}

/// What one of the member's ops gives.
pub trait Outcome {
    /// The same with tensors that may be pending.
    type Deferred;
    const COUNT: usize;

    fn into_tensors(self) -> Vec<DispatchTensor>;
    fn deferred(tensors: impl FnMut() -> Lazy) -> Self::Deferred;
}

impl Outcome for DispatchTensor {
    type Deferred = Lazy;
    const COUNT: usize = 1;

    fn into_tensors(self) -> Vec<DispatchTensor> {
        vec![self]
    }

    fn deferred(mut next: impl FnMut() -> Lazy) -> Lazy {
        next()
    }
}

impl Outcome for (DispatchTensor, DispatchTensor) {
    type Deferred = (Lazy, Lazy);
    const COUNT: usize = 2;

    fn into_tensors(self) -> Vec<DispatchTensor> {
        vec![self.0, self.1]
    }

    fn deferred(mut next: impl FnMut() -> Lazy) -> (Lazy, Lazy) {
        (next(), next())
    }
}

type Run = Box<dyn Fn(&mut Inputs) -> Vec<DispatchTensor> + Send + Sync>;

impl Recorder {
    /// The most values that a result could have, as far as the inputs tell.
    fn bound(&self) -> usize {
        let (mut broadcast, mut others, mut all) = (Shape::new([]), 1usize, 0usize);
        for shape in self.inputs.iter().map(Lazy::shape) {
            all = all.saturating_add(shape.num_elements());
            match broadcast.num_dims() {
                0 => broadcast = shape,
                rank if rank == shape.num_dims() => broadcast
                    .iter_mut()
                    .zip(shape.iter())
                    .for_each(|(len, &own)| *len = own.max(*len)),
                _ => others = others.saturating_mul(shape.num_elements()),
            }
        }
        broadcast.iter().fold(others, |bound, &len| bound.saturating_mul(len)).max(all)
    }

    /// `threads` is what the op is known to do at any size, if it is.
    pub fn finish<R: Outcome>(
        self,
        threads: Option<Threads>,
        run: impl Fn(&mut Inputs) -> R + Send + Sync + 'static,
    ) -> R::Deferred {
        let mut results = self
            .record(threads, R::COUNT, Box::new(move |inputs| run(inputs).into_tensors()))
            .into_iter();
        R::deferred(|| results.next().expect("they are so many"))
    }

    fn record(self, known: Option<Threads>, count: usize, run: Run) -> Vec<Lazy> {
        let bound = if self.inputs.iter().all(Lazy::is_on_flex) { self.bound() } else { 0 };
        let threads = match known {
            Some(Threads::Serial) if bound >= HUGE => Threads::Rayon,
            Some(Threads::Own) => Threads::Serial,
            Some(known) => known,
            None if bound >= LARGE => Threads::Rayon,
            None => Threads::Serial,
        };
        // The later results wait here for ops of their own to fetch them.
        let later = (count > 1).then(|| Arc::new(Mutex::new(Vec::new())));
        let (shelf, dtype) = (later.clone(), self.dtype);
        let op = Op::new((Kind::Closed, threads), self.inputs, move |inputs, _| {
            let mut results = run(inputs);
            let first = results.remove(0);
            shelf.iter().for_each(|shelf| {
                *shelf.lock().unwrap_or_else(PoisonError::into_inner) = results.clone()
            });
            first.into()
        });
        let mut results = vec![if bound <= SMALL { op.soon(dtype) } else { op.defer(dtype) }];
        for (index, later) in (0..count - 1).zip(later.iter().cycle().cloned()) {
            let fetch = move |_: &mut Inputs, _: &_| {
                later.lock().unwrap_or_else(PoisonError::into_inner)[index].clone().into()
            };
            results.push(
                Op::new((Kind::Closed, Threads::Own), vec![results[0].clone()], fetch).soon(dtype),
            );
        }
        results
    }
}

/// Records an op of the member's, which decodes any packed operand. `Serial`, `Own` or `Rayon` may come first.
macro_rules! member {
    ($name:ident($($arg:ident),*)) => {
        member!(None, $name($($arg),*))
    };
    ($threads:ident $name:ident($($arg:ident),*)) => {
        member!(Some($crate::device::engine::Threads::$threads), $name($($arg),*))
    };
    ($threads:expr, $name:ident($($arg:ident),*)) => {{
        use $crate::device::engine::{Arg, Given, Recorder};
        let mut recorder = Recorder::default();
        $(let $arg = Arg::hold($arg, &mut recorder);)*
        recorder.finish($threads, move |inputs| burn::backend::Dispatch::$name($(Given::give(&$arg, inputs)),*))
    }};
}
pub(crate) use member;
