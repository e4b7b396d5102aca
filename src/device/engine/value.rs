//! A tensor of the member, as this crate's CPU kernels read and make them.
//!
//! An *order* lists a tensor's axes as they lie in memory, the outermost first.

use std::sync::Arc;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{
    BackendTensor, DType, Dispatch, DispatchTensor, DispatchTensorKind, Element, Shape,
    TensorMetadata,
};
use burn_flex::{FlexTensor, Layout};
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::buffers::Buffer;
use burn_quant_kernels::cpu::dense::{self, Half, Strided};
use burn_std::Bytes;

use crate::ops::{flex, from_flex};

#[derive(Clone, Debug)]
pub struct Value {
    /// It is only absent once it has been taken.
    tensor: Option<DispatchTensor>,
    /// Whether its memory was a [`Buffer`], and is to be one again.
    is_recycled: bool,
}

pub fn half_of(dtype: DType) -> Option<Half> {
    match dtype {
        DType::F16 => Some(Half::F16),
        DType::BF16 => Some(Half::BF16),
        _ => None,
    }
}

/// Each axis in its own place.
pub fn in_rows(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

/// The order of images whose channels lie last.
pub fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain((rank > 1).then_some(1)).collect()
}

fn layout(shape: &Shape, order: &[usize], start: usize) -> Layout {
    let (mut strides, mut stride) = (vec![0; order.len()], 1);
    for &axis in order.iter().rev() {
        (strides[axis], stride) = (stride, stride * shape[axis] as isize);
    }
    Layout::new(shape.clone(), strides, start)
}

/// The same values in another shape, if no axis of that spans two that lie apart.
fn restrided(old: &Layout, shape: &Shape) -> Option<Layout> {
    let mut axes = old.shape().iter().zip(old.strides()).rev().filter(|(len, _)| **len > 1);
    // What is left of a run of values, and how far apart they lie.
    let (mut strides, mut left, mut stride) = (vec![0; shape.num_dims()], 1usize, 1);
    for (&len, own) in shape.iter().zip(&mut strides).rev() {
        while !left.is_multiple_of(len) {
            let (&more, &next) = axes.next()?;
            if left == 1 {
                stride = next;
            }
            left *= (next == stride * left as isize).then_some(more)?;
        }
        (*own, left, stride) = (stride, left / len, stride * len as isize);
    }
    Some(Layout::new(shape.clone(), strides, old.start_offset()))
}

impl From<DispatchTensor> for Value {
    fn from(tensor: DispatchTensor) -> Self {
        Self { tensor: Some(tensor), is_recycled: false }
    }
}

impl Value {
    /// An f32 tensor whose values lie in this order, and are written by `fill`.
    pub fn filled(shape: &Shape, order: &[usize], fill: impl FnOnce(&mut [f32])) -> Self {
        let mut buffer = Buffer::new(shape.num_elements());
        fill(&mut buffer);
        let (values, start) = buffer.into_parts();
        let is_recycled = Buffer::is_worth_keeping(values.len());
        let tensor =
            FlexTensor::new(Bytes::from_elems(values), layout(shape, order, start), DType::F32);
        Self { tensor: Some(from_flex(tensor)), is_recycled }
    }

    pub fn tensor(&self) -> &DispatchTensor {
        self.tensor.as_ref().expect("it has not been taken")
    }

    pub fn into_tensor(mut self) -> DispatchTensor {
        self.tensor.take().expect("it has not been taken")
    }

    /// Another view of the same memory.
    pub fn viewed(mut self, view: impl FnOnce(DispatchTensor) -> DispatchTensor) -> Self {
        let memory = |tensor: &DispatchTensor| flex(tensor).map(|tensor| tensor.bytes().as_ptr());
        let before = self.is_recycled.then(|| memory(self.tensor()));
        self.tensor = self.tensor.take().map(view);
        self.is_recycled = before.is_some_and(|before| before == memory(self.tensor()));
        self
    }

    pub fn shape(&self) -> Shape {
        self.tensor().shape()
    }

    pub fn dtype(&self) -> DType {
        self.tensor().dtype()
    }

    pub fn on_flex(&self) -> Option<&FlexTensor> {
        flex(self.tensor())
    }

    fn layout(&self) -> &Layout {
        self.on_flex().expect("it is on the CPU").layout()
    }

    /// Whether Flex might copy it on rayon's threads before an op could read it.
    pub fn is_large_view(&self) -> bool {
        self.on_flex().is_some_and(|tensor| {
            tensor.layout().num_elements() >= 32 * 1024 && !tensor.is_contiguous()
        })
    }

    /// Whether this crate's kernels could not read it where it lies.
    pub fn runs_backwards(&self) -> bool {
        self.on_flex()
            .is_some_and(|tensor| tensor.layout().strides().iter().any(|&stride| stride < 0))
    }

    /// The order in which its values fill a run of memory, if they do.
    pub fn order(&self) -> Option<Vec<usize>> {
        let (layout, mut order) = (self.layout(), Vec::from_iter(0..self.tensor().rank()));
        if !self.lies_in(&order) {
            order.sort_by_key(|&axis| core::cmp::Reverse(layout.strides()[axis]));
        }
        self.lies_in(&order).then_some(order)
    }

    pub(super) fn lies_in(&self, order: &[usize]) -> bool {
        let (layout, mut stride) = (self.layout(), 1);
        order.iter().rev().all(|&axis| {
            let len = layout.shape()[axis] as isize;
            stride *= len;
            len == 1 || layout.strides()[axis] * len == stride
        })
    }

    /// A view with its axes in this order, as part of a tensor of `shape` that it broadcasts to.
    pub fn strided<T: Element + bytemuck::Pod>(
        &self,
        shape: &[usize],
        order: &[usize],
    ) -> Strided<'_, T> {
        let (layout, tensor) = (self.layout(), self.on_flex().expect("it is on the CPU"));
        let missing = shape.len() - layout.num_dims();
        let stride = |&axis: &usize| match axis
            .checked_sub(missing)
            .filter(|&own| layout.shape()[own] > 1)
        {
            Some(own) => usize::try_from(layout.strides()[own]).expect("it has been made readable"),
            None => 0,
        };
        Strided {
            values: &bytemuck::cast_slice(tensor.bytes())[layout.start_offset()..],
            dims: order.iter().map(|&axis| shape[axis]).collect(),
            strides: order.iter().map(stride).collect(),
        }
    }

    /// The run of memory that it fills.
    pub fn values<T: bytemuck::Pod>(&self) -> &[T] {
        let (layout, tensor) = (self.layout(), self.on_flex().expect("it is on the CPU"));
        &bytemuck::cast_slice(tensor.bytes())[layout.start_offset()..][..layout.num_elements()]
    }

    /// The same for f32 values that nothing else can see.
    pub fn values_mut(&mut self) -> Option<&mut [f32]> {
        let (start, len) = (self.layout().start_offset(), self.layout().num_elements());
        match &mut self.tensor.as_mut()?.kind {
            DispatchTensorKind::Flex(BackendTensor::Float(tensor)) if tensor.is_unique() => {
                Some(&mut tensor.try_storage_mut()?[start..][..len])
            }
            _ => None,
        }
    }

    /// As kernels take it: floats in f32, and no axis backwards. It is on the CPU and not empty.
    pub fn readable(self) -> Self {
        let contiguous = |value: Self| {
            let own = value.on_flex().expect("it is on the CPU").to_contiguous();
            Self::from(from_flex(own))
        };
        let Some(half) = half_of(self.dtype()) else {
            return if self.runs_backwards() { contiguous(self) } else { self };
        };
        let value = if self.order().is_some() { self } else { contiguous(self) };
        let order = value.order().expect("it fills its memory");
        Self::filled(&value.shape(), &order, |out| {
            dense::widen(AnyIsa::selected(), half, value.values(), out)
        })
    }

    /// Readable, and filling its memory in this order.
    pub fn in_order(self, order: &[usize]) -> Self {
        let (shape, value) = (self.shape(), self.readable());
        if value.lies_in(order) {
            return value;
        }
        let source = value.strided(&shape, order);
        Self::filled(&shape, order, |out| {
            dense::map(AnyIsa::selected(), Some(&source), &Vec::new(), &source.dims, out)
        })
    }

    /// The same, row by row.
    pub fn in_rows(self) -> Self {
        let order = Vec::from_iter(0..self.tensor().rank());
        self.in_order(&order)
    }

    /// It is a float on the CPU, and not empty.
    pub fn reshaped(self, shape: &Shape) -> Self {
        let own = self.order().and_then(|_| restrided(self.layout(), shape));
        let value = if own.is_some() { self } else { self.in_rows() };
        let layout = own.unwrap_or_else(|| {
            layout(shape, &in_rows(shape.num_dims()), value.layout().start_offset())
        });
        value.viewed(|tensor| {
            from_flex(flex(&tensor).expect("it is on the CPU").clone().with_layout(layout))
        })
    }

    /// In this float type, with its axes in the order that they have.
    pub fn stored_as(self, dtype: Option<DType>) -> Self {
        let Some(dtype) = dtype.filter(|&dtype| dtype != self.dtype() && self.dtype().is_float())
        else {
            return self;
        };
        let Some(order) =
            self.order().filter(|_| self.dtype() == DType::F32 && half_of(dtype).is_some())
        else {
            return Dispatch::float_cast(self.into_tensor(), dtype.into()).into();
        };
        use half::slice::HalfFloatSliceExt;
        let (values, mut bits) = (self.values(), vec![0u16; self.layout().num_elements()]);
        match dtype {
            DType::F16 => {
                bytemuck::cast_slice_mut::<_, half::f16>(&mut bits).convert_from_f32_slice(values)
            }
            _ => {
                bytemuck::cast_slice_mut::<_, half::bf16>(&mut bits).convert_from_f32_slice(values)
            }
        }
        from_flex(FlexTensor::new(Bytes::from_elems(bits), layout(&self.shape(), &order, 0), dtype))
            .into()
    }

    /// As the member's ops take it. Those must not see which order a kernel happened to leave, since
    /// their rounding may depend on it.
    pub fn for_member(self, dtype: Option<DType>) -> Self {
        let is_turned = self
            .on_flex()
            .is_some_and(|own| !own.is_contiguous() && own.layout().num_elements() > 0)
            && matches!(self.dtype(), DType::F32 | DType::F16 | DType::BF16)
            && self.order().is_some();
        let dtype = dtype.or(is_turned.then(|| self.dtype()));
        if is_turned { self.in_rows() } else { self }.stored_as(dtype)
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        let Some(tensor) = self.tensor.take().filter(|_| self.is_recycled) else { return };
        let bytes = flex(&tensor).map(FlexTensor::data_arc);
        drop(tensor);
        if let Some(Ok(values)) = bytes.and_then(Arc::into_inner).map(Bytes::try_into_vec) {
            Buffer::recycle(values);
        }
    }
}
