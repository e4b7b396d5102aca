//! Bytes that pass to and from a store as a parameter.

use burn::module::{ModuleMapper, Param, ParamId};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::Error;

pub const CONTAINER: &str = "Struct:QTensor";

pub type Bytes = Param<Tensor<1, Int>>;

/// Host bytes that are only made if someone reads them, which most mappers never do.
pub fn lazy_bytes(
    id: ParamId,
    len: usize,
    make: impl FnOnce() -> Vec<u8> + Send + Sync + 'static,
) -> Bytes {
    let init = move |device: &Device, _| {
        let bytes = make();
        let shape = [bytes.len()];
        Tensor::from_data(TensorData::new(bytes, shape), (device, DType::U8))
    };
    Param::uninitialized(id, init, Device::flex(), false, [len].into())
}

/// `map` has no error to return, and a panic would abort inside burn-store. Asking for a tensor
/// named after the cause fails the load with that cause in its message.
pub fn fail(mapper: &mut impl ModuleMapper, error: &Error) {
    map_bytes(mapper, &format!("<{error}>"), lazy_bytes(ParamId::new(), 0, Vec::new));
}

/// The parameter's bytes, if the mapper touched or replaced it.
pub fn map_bytes(mapper: &mut impl ModuleMapper, name: &str, param: Bytes) -> Option<TensorData> {
    mapper.enter_module(name, CONTAINER);
    let param = mapper.map_int(param);
    mapper.exit_module(name, CONTAINER);
    param.is_initialized().then(|| param.into_value().into_data())
}
