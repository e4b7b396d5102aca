//! Packed tensors for code that uses Burn's `Tensor<D>`.

mod bytes;
mod matrix;
mod rows;
mod scheme;
mod split;
mod training;
mod view;

use core::fmt;
use core::ops::Range;

use burn::backend::{Dispatch, DispatchTensor, Flex, GroupDevice, ops::FloatTensorOps};
use burn::tensor::{Device, FloatDType, Int, Tensor, kind::Basic};
use burn_flex::FlexTensor;
use burn_quant_kernels::cpu::{self, AnyIsa};
use burn_quant_kernels::format::Layout;

use crate::buffer::Buffer;
use crate::device::{check_kernels, from_member, group_of, member_of, members_of, to_member};
use crate::error::or_panic;
use crate::ops::{PackedMatrix, PackedOps, as_f32, packed_words};
use crate::{Error, Format, Result};

pub(crate) use matrix::{check_last_axis, checked_indices, float_linear, split_linears};
pub(crate) use training::{spread, zeros_through};

/// A tensor whose values stay packed in a [`Format`].
///
/// It is immutable, and clones share their memory. As a weight it has one row for each output, as
/// in GGUF and PyTorch.
///
/// ```
/// use burn::tensor::{kind::Basic, Device, Distribution, Tensor};
/// use burn_quant::{Compute, Format, QTensor};
///
/// let device = Device::flex();
/// let weight = Tensor::<2>::random([64, 256], Distribution::Default, &device);
/// let weight = QTensor::quantize(weight, Format::Q4_0)?;
/// assert_eq!(weight.size_in_bytes(), 64 * 256 * 9 / 16);
///
/// let output = weight.linear(Tensor::<3>::ones([2, 5, 256], &device), Compute::Int8)?;
/// assert_eq!(output.dims(), [2, 5, 64]);
/// # Ok::<(), burn_quant::Error>(())
/// ```
#[derive(Clone)]
pub struct QTensor<const D: usize = 2> {
    /// On the device's member, or split among its members.
    packed: PackedMatrix,
    dims: [usize; D],
    /// The device, if it is one of [`crate::device`]'s kind.
    group: Option<GroupDevice>,
}

impl<const D: usize> QTensor<D> {
    /// Encodes a tensor of any float type, on all cores.
    ///
    /// In [`Format::NVFP4`], values that are all below 1/16 get a [scale](QTensor::scale), since the
    /// blocks alone could not hold them.
    ///
    /// # Errors
    ///
    /// If a value is NaN, infinite or too large for the format, or the format has no encoder.
    pub fn quantize(tensor: Tensor<D>, format: Format) -> Result<Self> {
        match peak_for(format, &tensor) {
            peak if format.needs_tensor_scale(peak) => {
                let scale = format.tensor_scale(peak);
                Self::quantize_blocks(over_scale(tensor, scale), format, 1)?.with_scale(scale)
            }
            _ => Self::quantize_blocks(tensor, format, 1),
        }
    }

    /// The same with no scale for the whole tensor, for rows that have so many `taps` for each channel.
    pub(crate) fn quantize_blocks(tensor: Tensor<D>, format: Format, taps: usize) -> Result<Self> {
        format.check_encodable()?;
        let (dims, device) = (tensor.dims(), tensor.device());
        let layout = Layout::new(format, &dims)?;
        check_device(&device, &layout)?;
        let tensor = to_member(tensor);
        // Only the scale search needs the host, and naming the place of a bad value.
        if let Layout::Scheme(layout) = &layout
            && tensor.device() != Device::flex()
            && holds(format, &tensor)
        {
            let words = Dispatch::packed_encode(tensor.into_dispatch(), layout.clone(), false);
            return Self::new(Buffer::new(words, layout.clone()), dims).moved_to(&device);
        }
        let matrix = to_host(with_dims(tensor, layout.matrix()));
        // A few rows at a time, so that a half-precision or transposed tensor is never copied whole.
        let values = |rows: Range<usize>| {
            let values = as_f32(&matrix.narrow(0, rows.start, rows.len())).into_owned();
            format.check_values(&values, rows.start * dims[D - 1], &dims).map(|()| values)
        };
        let words = packed_words(layout.words(), |buffer| match &layout {
            Layout::Rotated(layout) => {
                cpu::rotated::encode(AnyIsa::selected(), layout, taps, &values, buffer)
            }
            _ => cpu::encode(AnyIsa::selected(), &layout, &values, buffer),
        })?;
        Self::from_words(words, layout, dims, &device)
    }

    /// The values, in the device's default float type.
    pub fn dequantize(&self) -> Tensor<D> {
        self.dequantize_as(self.device().settings().float_dtype)
    }

    /// The values, in the given float type.
    pub fn dequantize_as(&self, dtype: FloatDType) -> Tensor<D> {
        let values = self.packed.decode(dtype);
        let values = Tensor::from_dispatch(Dispatch::float_reshape(values, self.dims.into()));
        from_member(values, &self.device())
    }

    /// The length of each axis.
    pub fn dims(&self) -> [usize; D] {
        self.dims
    }

    /// How the values are stored.
    pub fn format(&self) -> Format {
        self.layout().format()
    }

    /// What the values of its blocks are multiplied by. It is 1 unless [`QTensor::with_scale`], a
    /// file, or encoding in [`Format::NVFP4`] has set it.
    pub fn scale(&self) -> f32 {
        self.packed.scale
    }

    /// The same blocks under a scale for the whole tensor, which [`QTensor::to_bytes`] leaves out.
    ///
    /// # Errors
    ///
    /// If the scale is not finite, or the format is not one of GGUF's.
    pub fn with_scale(self, scale: f32) -> Result<Self> {
        if !scale.is_finite() || scale != 1.0 && self.format().gguf_id().is_none() {
            let problem = format!("a tensor in {} cannot have the scale {scale}", self.format());
            return Err(Error::InvalidData(problem));
        }
        Ok(Self { packed: PackedMatrix { scale, ..self.packed }, ..self })
    }

    /// The memory that the values take on their device, scales and padding included. A
    /// [slice](QTensor::slice_rows) counts only its own rows.
    pub fn size_in_bytes(&self) -> usize {
        let own = self.layout().is_window().then(|| Layout::new(self.format(), &self.dims).ok());
        4 * own.flatten().as_ref().unwrap_or(self.layout()).words()
    }

    /// The size of the same values in f32, over [`QTensor::size_in_bytes`].
    pub fn compression_ratio(&self) -> f64 {
        4.0 * self.dims.iter().product::<usize>() as f64 / self.size_in_bytes().max(1) as f64
    }

    /// Where the values are.
    pub fn device(&self) -> Device {
        let member = self.anchor().device();
        self.group
            .map_or(member.clone(), |group| Device::new(group).with_autodiff_context_from(&member))
    }

    /// Moves the tensor, keeping every code.
    ///
    /// # Panics
    ///
    /// If the device has no kernels in this build, or no buffer large enough, or a server fails.
    #[must_use]
    pub fn to_device(self, device: &Device) -> Self {
        or_panic(check_device(device, self.layout()), "QTensor::to_device");
        let member = member_of(device);
        let leaves_its_buffer = self.layout().is_window() && self.anchor().device() != member;
        let this = if leaves_its_buffer { self.own_rows() } else { self };
        or_panic(this.arranged_for(device), "QTensor::to_device")
            .map_words(|words| words.to_device(&member))
    }

    /// Whole or in parts, as `device` holds its weights. Its anchor has yet to move there.
    fn arranged_for(self, device: &Device) -> Result<Self> {
        let group = group_of(device);
        let this = match self.packed.split() {
            Some(_) if self.group == group => return Ok(self),
            Some(_) => self.gathered(),
            None => self,
        };
        let this = match members_of(device) {
            Some(members) => this.split_among(&members)?,
            None => this,
        };
        Ok(Self { group, ..this })
    }

    /// On the device that holds the buffer.
    fn new(packed: impl Into<PackedMatrix>, dims: [usize; D]) -> Self {
        Self { packed: packed.into(), dims, group: None }
    }

    fn layout(&self) -> &Layout {
        self.packed.layout()
    }

    /// As [`PackedMatrix::anchor`].
    fn anchor(&self) -> Tensor<1, Int> {
        Tensor::from_dispatch(self.packed.anchor().clone())
    }

    /// Takes a buffer on the host that `layout` describes.
    pub(crate) fn from_words(
        words: FlexTensor,
        layout: Layout,
        dims: [usize; D],
        device: &Device,
    ) -> Result<Self> {
        let words = Tensor::<1, Int>::from_primitive::<Flex>(words).into_dispatch();
        Self::new(Buffer::new(words, layout), dims).moved_to(device)
    }

    /// Moves a tensor from the host to a device that has been checked. Only one that splits it can fail.
    pub(crate) fn moved_to(self, device: &Device) -> Result<Self> {
        let moved =
            |words: Tensor<1, Int>| with_autodiff_of(words.to_device(&member_of(device)), device);
        Ok(self.arranged_for(device)?.map_words(moved))
    }

    /// The matrix, if it is on `device`, which is the CPU without autodiff.
    pub(crate) fn on_host(&self, device: &Device) -> Option<cpu::Matrix<'_>> {
        self.packed.on_host().filter(|_| self.device() == *device)
    }

    /// The words on the host, which are shared if they are there already.
    pub(crate) fn host_words(&self) -> FlexTensor {
        let words = self.gathered().anchor().without_autodiff().to_device(&Device::flex());
        words.try_into_primitive::<Flex>().expect("the words are on Flex")
    }

    /// Maps its words, or what stands for them if it is split.
    pub(crate) fn map_words(self, map: impl FnOnce(Tensor<1, Int>) -> Tensor<1, Int>) -> Self {
        let packed =
            self.packed.map_anchor(|words| map(Tensor::from_dispatch(words)).into_dispatch());
        Self { packed, ..self }
    }

    /// Its one buffer, which is on the host if it was split. It is outside autodiff.
    fn buffer(&self) -> Buffer<DispatchTensor> {
        let packed = self.gathered().map_words(Tensor::without_autodiff).packed;
        packed.whole().expect("it has been gathered").clone()
    }
}

impl<const D: usize> fmt::Debug for QTensor<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("QTensor");
        fields
            .field("dims", &self.dims)
            .field("format", &self.format())
            .field("device", &self.device())
            .finish()
    }
}

/// A reshape in which zero means an empty axis. Burn reads it as "keep this axis".
pub(crate) fn with_dims<const FROM: usize, const TO: usize, K: Basic>(
    tensor: Tensor<FROM, K>,
    dims: [usize; TO],
) -> Tensor<TO, K> {
    match dims.contains(&0) {
        true => Tensor::empty(dims, (&tensor.device(), tensor.dtype())),
        false => tensor.reshape(dims),
    }
}

/// The largest magnitude, or zero if `format` has no use for it.
pub(crate) fn peak_for<const D: usize>(format: Format, tensor: &Tensor<D>) -> f32 {
    match format.wants_tensor_scale() && !tensor.dims().contains(&0) {
        true => tensor.clone().dequantize().cast(FloatDType::F32).abs().max().into_scalar(),
        false => 0.0,
    }
}

pub(crate) fn over_scale<const D: usize>(tensor: Tensor<D>, scale: f32) -> Tensor<D> {
    if scale == 1.0 { tensor } else { tensor.dequantize().cast(FloatDType::F32) / scale }
}

fn holds<const D: usize>(format: Format, tensor: &Tensor<D>) -> bool {
    let magnitudes = tensor.clone().cast(FloatDType::F32).abs();

    tensor.shape().num_elements() > 0
        && magnitudes.clone().is_finite().all().into_scalar::<bool>()
        && format.limit().is_ok_and(|(limit, _)| magnitudes.max().into_scalar::<f32>() <= limit)
}

pub(crate) fn check_device(device: &Device, layout: &Layout) -> Result<()> {
    if let Some(members) = members_of(device) {
        let share = split::largest_share(layout, members.len())?;
        return members.iter().try_for_each(|member| check_device(member, &share));
    }
    #[cfg(feature = "cubecl")]
    if let burn::backend::DispatchDevice::Cube(device) =
        member_of(device).without_autodiff().as_dispatch()
    {
        return crate::ops::check_buffer(device, layout);
    }
    check_kernels(device)
}

pub(crate) fn floats<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    let tensor = to_member(tensor.without_autodiff()).to_device(&Device::flex());
    tensor.cast(FloatDType::F32).into_data().try_into_vec().expect("the cast gave f32")
}

/// Shares the memory of a tensor that is on the host already.
pub(crate) fn to_host<const D: usize>(tensor: Tensor<D>) -> FlexTensor {
    let tensor = tensor.without_autodiff().to_device(&Device::flex());
    tensor.try_into_primitive::<Flex>().expect("the tensor is a float tensor on Flex")
}

#[cfg_attr(not(feature = "autodiff"), allow(unused_variables))]
pub(crate) fn with_autodiff_of<const D: usize, K: Basic + burn::tensor::kind::Autodiff>(
    tensor: Tensor<D, K>,
    device: &Device,
) -> Tensor<D, K> {
    #[cfg(feature = "autodiff")]
    if let Some(strategy) = device.gradient_checkpointing_strategy() {
        return tensor.autodiff().with_gradient_checkpointing_strategy(strategy);
    }
    tensor
}
