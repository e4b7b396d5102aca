//! The device's float tensor.

use std::sync::Arc;

use burn::backend::{DType, DispatchDevice, DispatchTensor, Shape, TensorMetadata};

use super::factored::Factored;
use super::shield::Operand;
use super::{View, tuned};
use crate::backend::forward::Convert;

/// Ops that have no use for the last two kinds call [`Float::dense`].
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // Nearly all are dense, and a box would cost each op.
pub enum Float {
    /// A tensor of the member.
    Dense(DispatchTensor),
    Packed(Arc<View>),
    Factored(Arc<Factored>),
}

impl Float {
    /// `left · right`, left as its factors where that saves memory.
    pub fn product(left: DispatchTensor, right: DispatchTensor) -> Self {
        match Factored::new(&left, &right) {
            Some(factored) => Self::Factored(Arc::new(factored)),
            None => tuned::matmul(left, right).into(),
        }
    }

    pub fn dense(self) -> DispatchTensor {
        match self {
            Self::Dense(tensor) => tensor,
            Self::Packed(view) => view.decode(),
            Self::Factored(factored) => factored.into_dense(),
        }
    }

    pub fn view(&self) -> Option<&View> {
        if let Self::Packed(view) = self { Some(view) } else { None }
    }

    /// The two factors, unless their product has been made.
    pub fn factors(&self) -> Option<[DispatchTensor; 2]> {
        if let Self::Factored(factored) = self { factored.factors() } else { None }
    }
}

impl TensorMetadata for Float {
    type Device = DispatchDevice;

    fn dtype(&self) -> DType {
        match self {
            Self::Dense(tensor) => tensor.dtype(),
            Self::Packed(view) => view.dtype.into(),
            Self::Factored(factored) => factored.left().dtype(),
        }
    }

    fn shape(&self) -> Shape {
        match self {
            Self::Dense(tensor) => tensor.shape(),
            Self::Packed(view) => view.shape.clone(),
            Self::Factored(factored) => factored.shape(),
        }
    }

    fn device(&self) -> DispatchDevice {
        match self {
            Self::Dense(tensor) => tensor.device(),
            Self::Packed(view) => view.packed.words().device(),
            Self::Factored(factored) => factored.left().device(),
        }
    }

    fn can_mut(&self) -> bool {
        matches!(self, Self::Dense(tensor) if tensor.can_mut())
    }
}

impl Operand for Float {
    fn operand_shape(&self) -> Option<Shape> {
        Some(self.shape())
    }
}

impl From<DispatchTensor> for Float {
    fn from(tensor: DispatchTensor) -> Self {
        Self::Dense(tensor)
    }
}

impl From<View> for Float {
    fn from(view: View) -> Self {
        Self::Packed(Arc::new(view))
    }
}

macro_rules! conversions {
    ($($from:ty => $to:ty: |$value:pat_param| $result:expr;)*) => {$(
        impl Convert<$to> for $from {
            #[inline]
            fn convert(self) -> $to {
                let $value = self;
                $result
            }
        }
    )*};
}

conversions! {
    Float => DispatchTensor: |float| float.dense();
    Option<Float> => Option<DispatchTensor>: |float| float.map(Float::dense);
    Vec<Float> => Vec<DispatchTensor>: |floats| floats.into_iter().map(Float::dense).collect();
    DispatchTensor => Float: |tensor| tensor.into();
    Option<DispatchTensor> => Option<Float>: |tensor| tensor.map(Float::from);
    (DispatchTensor, DispatchTensor) => (Float, DispatchTensor): |(a, b)| (a.into(), b);
    (DispatchTensor, DispatchTensor) => (Float, Float): |(a, b)| (a.into(), b.into());
}
