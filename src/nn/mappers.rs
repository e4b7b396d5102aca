//! What the functions that a `Param` runs on saving and loading say about it.
//!
//! They are the only sign of `LinearLayout::Col`. They are also the only part of a parameter that
//! outlasts a load, so a float layer's [`Compute`] waits in one until the layer is packed.

use std::any::Any;
use std::cell::Cell;
use std::convert::identity;
use std::sync::Arc;

use burn::module::{Module, Param, ParamMapper};
use burn::tensor::Tensor;

use crate::Compute;

/// What a save function of this crate's says of itself.
struct Note {
    compute: Compute,
    /// The parameter's own functions, as a `ParamMapper` of its rank.
    own: Arc<dyn Any>,
}

thread_local! {
    static NOTED: Cell<Option<Note>> = const { Cell::new(None) };
}

/// The parameter with a value. A lazy one gets zeros that take no memory, and stays lazy elsewhere.
pub fn initialized<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    if param.is_initialized() {
        return param;
    }
    let (zeros, id) =
        (Tensor::<D>::zeros([1; D], &param.lazy_device()).expand(param.lazy_shape()), param.id);
    param.transform_for_load(zeros, id)
}

/// The parameter's functions, and zeros of its shape to try them on, which take no memory.
fn of<const D: usize>(param: &Param<Tensor<D>>) -> (ParamMapper<Tensor<D>>, Tensor<D>) {
    let (_, values, mapper) = initialized(param.clone()).consume();
    (mapper, Tensor::<D>::zeros([1; D], &values.device().without_autodiff()).expand(values.shape()))
}

/// Whether a matrix is saved as its transpose.
pub fn stores_transposed<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    let (mapper, zeros) = of(param);
    let (dims, mut first) = (zeros.dims(), [1; D]);
    if dims[0] != dims[D - 1] || dims[0] == 1 {
        return mapper.on_save(zeros).dims() != dims;
    }
    // A ramp along the rows of a square then runs down, so the first row is all zeros.
    first[D - 1] = dims[D - 1];
    let ramp = Tensor::arange(0..dims[D - 1] as i64, &zeros.device()).float();
    let saved = mapper.on_save(ramp.reshape(first).expand(dims));
    saved.narrow(0, 0, 1).sum().into_scalar::<f32>() == 0.0
}

/// The weight of a `LinearLayout::Col` layer as `[outputs, inputs]`, which it then saves and loads as it is.
pub fn as_stored(param: Param<Tensor<2>>) -> Param<Tensor<2>> {
    let turn = |values: Tensor<2>| {
        let tracked = values.is_require_grad();
        values.transpose().detach().set_require_grad(tracked)
    };
    param.materialize().init_mapper(turn).load_mapper(identity).save_mapper(identity)
}

fn note<const D: usize>(param: &Param<Tensor<D>>) -> Option<Note> {
    let (mapper, zeros) = of(param);
    NOTED.set(None);
    mapper.on_save(zeros);
    NOTED.take()
}

pub fn noted_compute<const D: usize>(param: &Param<Tensor<D>>) -> Option<Compute> {
    Some(note(param)?.compute)
}

/// It takes the place of an earlier note, so that notes do not pile up.
pub fn with_noted_compute<const D: usize>(
    param: Param<Tensor<D>>,
    compute: Compute,
) -> Param<Tensor<D>> {
    let earlier =
        note(&param).and_then(|note| note.own.downcast_ref::<ParamMapper<Tensor<D>>>().cloned());
    let own = Arc::new(earlier.unwrap_or_else(|| of(&param).0));
    param.save_mapper(move |values| {
        let values = own.on_save(values);
        NOTED.set(Some(Note { compute, own: own.clone() }));
        values
    })
}
