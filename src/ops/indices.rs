//! Refuses indices that are out of range, which a GPU's kernel cannot do.

use burn::backend::tensor::IntTensor;
use burn::backend::{Backend, DType, TensorData, try_read_sync};

use crate::{Error, Result};

/// Positions along an axis of length `len`.
pub fn positions(indices: &TensorData, len: usize) -> Result<Vec<usize>> {
    let checked = |index: i128| {
        let inside = usize::try_from(index).ok().filter(|&index| index < len);
        inside.ok_or_else(|| Error::index_out_of_range(index, len))
    };
    match indices.dtype() {
        _ if indices.num_elements() == 0 => Ok(Vec::new()),
        DType::U64 => indices.iter::<u64>().map(i128::from).map(checked).collect(),
        _ => indices.iter::<i64>().map(i128::from).map(checked).collect(),
    }
}

/// The same from a device, unless that cannot be waited for, as in a browser or while a graph is recorded.
pub fn read_positions<B: Backend>(
    indices: &IntTensor<B>,
    len: usize,
) -> Result<Option<Vec<usize>>> {
    let data = try_read_sync(B::int_into_data(indices.clone())).and_then(Result::ok);
    data.map(|data| positions(&data, len)).transpose()
}
