//! A tensor of any kind whose values may still have to be made.

use std::fmt;
use std::sync::Arc;

use burn::backend::{DType, DispatchDevice, DispatchTensor, Shape, TensorMetadata};
use burn_flex::FlexDevice;

use super::Value;
use super::node::Node;

#[derive(Clone)]
pub(super) enum Source {
    /// Burn clones and moves a tensor many times for each op, and a value is large.
    Ready(Arc<Value>),
    Pending(Arc<Node>),
}

#[derive(Clone)]
pub struct Lazy {
    pub(super) source: Source,
    /// Burn tells a backend a tensor's shape whenever it hands the tensor back, so no op has to work it out.
    pub(super) shape: Option<Shape>,
    /// Only a float has it. Between kernels, the values of a 16-bit type are kept in f32.
    pub(super) dtype: Option<DType>,
}

impl Lazy {
    /// A new tensor from outside.
    pub fn made(tensor: DispatchTensor) -> Self {
        let value = Value::from(tensor);
        super::backlog::count(&value);
        value.into()
    }

    pub fn with_shape(self, shape: Shape) -> Self {
        Self { shape: Some(shape), ..self }
    }

    /// A result of the member's has the type of its op's floats, until this says that it is none.
    pub fn not_float(self) -> Self {
        Self { dtype: None, ..self }
    }

    pub fn is_on_flex(&self) -> bool {
        match &self.source {
            Source::Ready(value) => value.on_flex().is_some(),
            Source::Pending(_) => true,
        }
    }

    /// Whether this crate's CPU kernels take it.
    pub fn suits_kernels(&self) -> bool {
        self.is_on_flex()
            && matches!(self.dtype, Some(DType::F32 | DType::F16 | DType::BF16))
            && self.len() > 0
    }

    /// Whether its values are there, row by row.
    pub fn is_ready_in_rows(&self) -> bool {
        let is_so = |value: &Value| value.on_flex().is_some_and(|tensor| tensor.is_contiguous());
        match &self.source {
            Source::Ready(value) => is_so(value),
            Source::Pending(node) => node.is_ready() && node.with_value(is_so),
        }
    }

    pub fn len(&self) -> usize {
        self.shape.as_ref().map_or_else(|| self.shape().num_elements(), Shape::num_elements)
    }

    pub(super) fn node(&self) -> Option<&Arc<Node>> {
        if let Source::Pending(node) = &self.source { Some(node) } else { None }
    }

    /// The node, unless it has its value.
    pub(super) fn waiting(&self) -> Option<&Arc<Node>> {
        self.node().filter(|node| !node.is_ready())
    }

    /// It is not [waiting](Lazy::waiting). The last holder gets the memory to itself.
    pub(super) fn into_value(self) -> Value {
        match self.source {
            Source::Ready(value) => Arc::unwrap_or_clone(value),
            Source::Pending(node) => node.into_value(),
        }
    }

    /// Makes its values, under the device's lock. That holds up all other threads, so it is for rare ops.
    pub fn now(self) -> DispatchTensor {
        if self.waiting().is_some() {
            return super::aside(|| super::read(self));
        }
        let dtype = self.dtype;
        self.into_value().stored_as(dtype).into_tensor()
    }
}

impl From<Value> for Lazy {
    fn from(value: Value) -> Self {
        let dtype = Some(value.dtype()).filter(DType::is_float);
        Self { source: Source::Ready(Arc::new(value)), shape: None, dtype }
    }
}

impl From<DispatchTensor> for Lazy {
    fn from(tensor: DispatchTensor) -> Self {
        Value::from(tensor).into()
    }
}

impl TensorMetadata for Lazy {
    type Device = DispatchDevice;

    fn dtype(&self) -> DType {
        self.dtype.unwrap_or_else(|| self.clone().now().dtype())
    }

    fn shape(&self) -> Shape {
        match (&self.shape, &self.source) {
            (Some(shape), _) => shape.clone(),
            (None, Source::Ready(value)) => value.shape(),
            (None, Source::Pending(_)) => self.clone().now().shape(),
        }
    }

    fn device(&self) -> DispatchDevice {
        match &self.source {
            Source::Ready(value) => value.tensor().device(),
            Source::Pending(_) => DispatchDevice::Flex(FlexDevice),
        }
    }

    fn can_mut(&self) -> bool {
        match &self.source {
            Source::Ready(value) => Arc::strong_count(value) == 1 && value.tensor().can_mut(),
            Source::Pending(node) => Arc::strong_count(node) == 1,
        }
    }
}

impl fmt::Debug for Lazy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lazy")
            .field("shape", &self.shape)
            .field("dtype", &self.dtype)
            .finish_non_exhaustive()
    }
}
