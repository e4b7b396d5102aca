//! Packed matrices as the float tensors of [`crate::device`], with their memory shared.

use burn::tensor::{FloatDType, Tensor};

use super::{QTensor, with_autodiff_of};
use crate::Compute;
use crate::device::{View, from_view, group_of, to_view};

/// What a packed float tensor is made of.
pub struct Behind {
    pub matrix: QTensor,
    /// Whether the tensor holds the matrix's transpose.
    pub transposed: bool,
    pub compute: Compute,
}

impl Behind {
    /// The matrix of which the tensor holds the transpose, or else the matrix that it holds.
    pub fn turned(self, transposed: bool) -> Option<QTensor> {
        if transposed == self.transposed { Some(self.matrix) } else { self.matrix.transpose().ok() }
    }
}

impl QTensor<2> {
    /// A float tensor that stays packed. The matrix must be on one of this crate's devices.
    pub(crate) fn as_float<const D: usize>(
        &self,
        transposed: bool,
        dims: [usize; D],
        dtype: FloatDType,
        compute: Compute,
    ) -> Tensor<D> {
        from_view(self.view(transposed, dims, dtype, compute), &self.device())
    }

    /// What is behind [`QTensor::as_float`].
    pub(crate) fn view<const D: usize>(
        &self,
        transposed: bool,
        dims: [usize; D],
        dtype: FloatDType,
        compute: Compute,
    ) -> View {
        let packed = self.clone().map_words(Tensor::without_autodiff).packed;
        let mut view = View::new(packed, dtype, compute);
        (view.transposed, view.shape) = (transposed, dims.into());
        view
    }

    /// The matrix behind a tensor that is packed, if the tensor's first axis is one of the matrix's.
    pub(crate) fn behind<const D: usize>(tensor: &Tensor<D>) -> Option<Behind> {
        let view = to_view(tensor).filter(View::is_bare)?;
        view.matrix().filter(|matrix| matrix[0] == view.shape[0])?;
        let dims = view.packed.layout().matrix();
        let (device, matrix) = (tensor.device(), Self::new(view.packed, dims));
        let matrix = matrix.map_words(|words| with_autodiff_of(words, &device));
        let matrix = Self { group: group_of(&device), ..matrix };
        Some(Behind { matrix, transposed: view.transposed, compute: view.compute })
    }
}
