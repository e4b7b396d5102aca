//! The quantized primitive, and the ways into and out of it.

use burn::backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{DType, ExecutionError, FloatDType, Shape, TensorData, TensorMetadata};
use burn_quant_kernels::cpu::{self, scheme::write_parts};
use burn_quant_kernels::format::scheme::Parts;
use burn_quant_kernels::format::{Layout, SchemeLayout};
use burn_std::Bytes;

use super::PackedBackend;
use crate::buffer::Buffer;
use crate::ops::{Part, filled_words, largest_finite};
use crate::{Error, Result};

/// A quantized tensor of [`Packed<B>`](crate::Packed).
#[derive(Clone, Debug)]
pub struct PackedTensor<B: PackedBackend> {
    /// Its layout is a scheme's.
    pub(crate) buffer: Buffer<IntTensor<B>>,
}

impl<B: PackedBackend> PackedTensor<B> {
    /// The memory that its codes and scales take, which views of one tensor share.
    pub fn size_in_bytes(&self) -> usize {
        4 * self.layout().words()
    }

    pub(super) fn new(words: IntTensor<B>, layout: SchemeLayout) -> Self {
        Self { buffer: Buffer::new(words, layout) }
    }

    pub(super) fn from_data(data: &TensorData, device: &B::Device) -> Result<Self> {
        let DType::QFloat(scheme) = data.dtype() else {
            return Err(Error::NotAScheme(format!("{:?}", data.dtype())));
        };
        let layout = SchemeLayout::new(&scheme, data.shape())?;
        Layout::Scheme(layout.clone()).check_file(data.as_bytes(), data.shape())?;
        let parts = Parts::read(&layout, data.as_bytes())?;
        let words = filled_words(layout.words(), |buffer| write_parts(&layout, &parts, buffer));
        Ok(Self::new(B::int_from_data(words.into_data(), device), layout))
    }

    pub(super) async fn into_data(self) -> Result<TensorData, ExecutionError> {
        let (shape, dtype, (words, layout)) =
            (self.shape(), self.dtype(), self.buffer.into_parts());
        let words = B::int_into_data(words).await?;
        let bytes = Bytes::from_elems(cpu::to_file(&layout, words.as_bytes()));
        Ok(TensorData::from_bytes(bytes, shape, dtype))
    }

    pub(super) fn encode(
        values: FloatTensor<B>,
        scheme: &QuantScheme,
        tight: bool,
    ) -> Result<Self> {
        let layout = SchemeLayout::new(scheme, &values.shape())?;
        check_reach::<B>("value", &values, layout.spec().limit().0, &layout)?;
        Ok(Self::new(B::packed_encode(values, layout.clone(), tight), layout))
    }

    pub(super) fn encode_given(
        values: FloatTensor<B>,
        scheme: &QuantScheme,
        QuantizationParametersPrimitive { scales, global }: QuantizationParametersPrimitive<B>,
    ) -> Result<Self> {
        let layout = SchemeLayout::new(scheme, &values.shape())?;
        let refuse = |problem: String| {
            let format = crate::Format::Scheme(*scheme);
            Err(Error::InvalidData(format!("{format} on shape {:?} {problem}", layout.dims())))
        };
        let count = |scales: &FloatTensor<B>| scales.shape().num_elements();
        if count(&scales) != layout.scales {
            return refuse(format!(
                "takes {} scales, but {} were given",
                layout.scales,
                count(&scales)
            ));
        }
        let global = match (global, layout.spec().two_level) {
            (None, false) => B::float_ones(Shape::new([1]), &values.device(), FloatDType::F32),
            (Some(global), true) if count(&global) == 1 => global,
            (Some(global), true) => {
                return refuse(format!(
                    "takes one global scale, but {} were given",
                    count(&global)
                ));
            }
            (None, true) => {
                return refuse("has two levels, but the global scale is missing".to_owned());
            }
            (Some(_), false) => {
                return refuse("has one level, but a global scale was given".to_owned());
            }
        };
        // Calibration in a half type can overshoot the largest scale by a rounding.
        check_reach::<B>(
            "scale",
            &scales,
            1.01 * layout.spec().scale.max_representable(),
            &layout,
        )?;
        Ok(Self::new(B::packed_encode_given(values, layout.clone(), scales, global), layout))
    }

    pub(crate) fn layout(&self) -> &SchemeLayout {
        match self.buffer.layout() {
            Layout::Scheme(layout) => layout,
            _ => unreachable!("a quantized tensor is in a scheme"),
        }
    }

    pub(super) fn words(&self) -> IntTensor<B> {
        self.buffer.words().clone()
    }

    /// Another view of the same words.
    pub(super) fn view(&self, layout: SchemeLayout) -> Self {
        Self { buffer: self.buffer.with_layout(layout) }
    }

    pub(crate) fn decode(&self, part: Part) -> FloatTensor<B> {
        B::packed_decode(self.words(), self.buffer.layout().clone(), part)
    }

    /// The global scale as a vector. It is 1 in a scheme of one level.
    pub(crate) fn global(&self) -> FloatTensor<B> {
        B::packed_global(self.words(), self.layout().clone())
    }

    /// The values in f32, which holds every one of them exactly.
    pub(super) fn values(&self) -> FloatTensor<B> {
        self.decode(Part::Values(FloatDType::F32))
    }
}

/// Refuses finite numbers beyond what a narrow scale type reaches. Wide types cost no readback.
fn check_reach<B: PackedBackend>(
    what: &str,
    numbers: &FloatTensor<B>,
    limit: f32,
    layout: &SchemeLayout,
) -> Result<()> {
    match (limit < f32::MAX / 4.0).then(|| largest_finite::<B>(numbers.clone())) {
        Some(largest) if largest > limit => Err(Error::InvalidData(format!(
            "a {what} of {largest:e} is too large for {}",
            layout.spec().limit().1
        ))),
        _ => Ok(()),
    }
}

impl<B: PackedBackend> TensorMetadata for PackedTensor<B> {
    type Device = B::Device;

    fn dtype(&self) -> DType {
        DType::QFloat(self.layout().scheme)
    }

    fn shape(&self) -> Shape {
        self.layout().dims().into()
    }

    fn rank(&self) -> usize {
        self.layout().axes.len()
    }

    fn device(&self) -> B::Device {
        self.buffer.words().device()
    }

    fn can_mut(&self) -> bool {
        self.buffer.words().can_mut()
    }
}
