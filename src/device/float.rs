//! The device's float tensor.

use std::sync::{Arc, OnceLock};

use burn::backend::{DType, DispatchDevice, DispatchTensor, Shape, TensorMetadata};

use super::View;
use super::engine::{Arg, Lazy, Recorder, Slot};
use super::ops::product_of;
use crate::backend::forward::Convert;

/// Ops that have no use for the other kinds call [`Float::dense`].
#[derive(Clone, Debug)]
pub enum Float {
    Dense(Lazy),
    /// As dense, and made from something that an optimizer must not combine.
    Marked(Lazy, Origin),
    Packed(Arc<View>),
    Factored(Arc<Factored>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    PackedWeight,
    /// Two of its axes have just been swapped, as a layer's input is for the weight's gradient.
    Transposed,
    WeightGradient,
    /// Such a gradient, last multiplied by a number such as the learning rate.
    Step,
}

/// A product of two thin matrices, which is only made once something needs its values.
///
/// Burn's LoRA computes `weight + a · b` before it meets the input, and the gradient of that sum on
/// the way back. Left as factors, neither ever takes the memory of the float weight.
#[derive(Clone, Debug)]
pub struct Factored {
    pub factors: [Lazy; 2],
    /// What the product is multiplied by afterwards.
    pub scale: Option<f64>,
    /// Whether it is a weight's gradient. Only that is multiplied factor by factor, which rounds and overflows otherwise.
    pub is_gradient: bool,
    pub origin: Option<Origin>,
    pub product: OnceLock<Lazy>,
}

impl Factored {
    pub fn shape(&self) -> Shape {
        Shape::new([self.factors[0].shape()[0], self.factors[1].shape()[1]])
    }
}

impl Float {
    pub fn dense(self) -> Lazy {
        match self {
            Self::Dense(tensor) | Self::Marked(tensor, _) => tensor,
            Self::Packed(view) => view.decoded(),
            Self::Factored(factored) => match Arc::try_unwrap(factored) {
                Ok(mut own) => own.product.take().unwrap_or_else(|| product_of(&own)),
                Err(shared) => shared.product.get_or_init(|| product_of(&shared)).clone(),
            },
        }
    }

    pub fn view(&self) -> Option<&Arc<View>> {
        if let Self::Packed(view) = self { Some(view) } else { None }
    }

    pub fn factored(&self) -> Option<&Factored> {
        if let Self::Factored(factored) = self { Some(factored) } else { None }
    }

    pub fn with_shape(self, shape: Shape) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.with_shape(shape)),
            Self::Marked(tensor, origin) => Self::Marked(tensor.with_shape(shape), origin),
            _ => self,
        }
    }
}

impl TensorMetadata for Float {
    type Device = DispatchDevice;

    fn dtype(&self) -> DType {
        match self {
            Self::Dense(tensor) | Self::Marked(tensor, _) => tensor.dtype(),
            Self::Packed(view) => view.dtype.into(),
            Self::Factored(factored) => factored.factors[0].dtype(),
        }
    }

    fn shape(&self) -> Shape {
        match self {
            Self::Dense(tensor) | Self::Marked(tensor, _) => tensor.shape(),
            Self::Packed(view) => view.shape.clone(),
            Self::Factored(factored) => factored.shape(),
        }
    }

    fn device(&self) -> DispatchDevice {
        match self {
            Self::Dense(tensor) | Self::Marked(tensor, _) => tensor.device(),
            Self::Packed(view) => view.packed.anchor().device(),
            Self::Factored(factored) => factored.factors[0].device(),
        }
    }

    fn can_mut(&self) -> bool {
        matches!(self, Self::Dense(tensor) | Self::Marked(tensor, _) if tensor.can_mut())
    }
}

impl Arg for Float {
    type Held = Slot;

    fn hold(self, recorder: &mut Recorder) -> Slot {
        self.dense().hold(recorder)
    }
}

impl From<Lazy> for Float {
    fn from(tensor: Lazy) -> Self {
        Self::Dense(tensor)
    }
}

impl From<DispatchTensor> for Float {
    fn from(tensor: DispatchTensor) -> Self {
        Self::Dense(tensor.into())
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
    Lazy => Float: |tensor| tensor.into();
    DispatchTensor => Float: |tensor| tensor.into();
    Option<DispatchTensor> => Option<Float>: |tensor| tensor.map(Float::from);
    (Lazy, Lazy) => (Float, Lazy): |(a, b)| (a.into(), b);
    (Lazy, Lazy) => (Float, Float): |(a, b)| (a.into(), b.into());
}
