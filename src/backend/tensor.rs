//! The quantized primitive, and the ways into and out of it.

use burn::backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{DType, ExecutionError, FloatDType, Shape, TensorData, TensorMetadata};

use super::PackedBackend;
use crate::cpu::grid::{Reader, write_parts};
use crate::format::{Grid, Layout, Parts};
use crate::ops::{Part, filled_words, largest_finite};
use crate::{Error, Result};

/// A quantized tensor of [`Packed<B>`](crate::Packed).
#[derive(Clone, Debug)]
pub struct PackedTensor<B: PackedBackend> {
    pub(crate) words: IntTensor<B>,
    pub(crate) grid: Grid,
}

impl<B: PackedBackend> PackedTensor<B> {
    /// The memory that its codes and scales take, which views of one tensor share.
    pub fn size_in_bytes(&self) -> usize {
        4 * self.grid.words()
    }

    pub(super) fn from_data(data: &TensorData, device: &B::Device) -> Result<Self> {
        let DType::QFloat(scheme) = data.dtype() else {
            return Err(Error::NotAScheme(format!("{:?}", data.dtype())));
        };
        let grid = Grid::new(&scheme, data.shape())?;
        Layout::Grid(grid.clone()).check_file(data.as_bytes(), data.shape())?;
        let parts = Parts::read(&grid, data.as_bytes())?;
        let words = filled_words(grid.words(), |buffer| write_parts(&grid, &parts, buffer));
        Ok(Self { words: B::int_from_data(words.into_data(), device), grid })
    }

    pub(super) async fn into_data(self) -> Result<TensorData, ExecutionError> {
        let words = B::int_into_data(self.words).await?;
        Ok(Reader::new(&self.grid, words.as_bytes()).parts().into_data(&self.grid))
    }

    pub(super) fn encode(
        values: FloatTensor<B>,
        scheme: &QuantScheme,
        tight: bool,
    ) -> Result<Self> {
        let grid = Grid::new(scheme, &values.shape())?;
        check_reach::<B>("value", &values, grid.coding().limit().0, &grid)?;
        Ok(Self { words: B::packed_encode(values, grid.clone(), tight), grid })
    }

    pub(super) fn encode_given(
        values: FloatTensor<B>,
        scheme: &QuantScheme,
        QuantizationParametersPrimitive { scales, global }: QuantizationParametersPrimitive<B>,
    ) -> Result<Self> {
        let grid = Grid::new(scheme, &values.shape())?;
        let refuse = |problem: String| {
            let format = crate::Format::Scheme(*scheme);
            Err(Error::InvalidData(format!("{format} on shape {:?} {problem}", grid.dims())))
        };
        let count = |scales: &FloatTensor<B>| scales.shape().num_elements();
        if count(&scales) != grid.scales {
            return refuse(format!(
                "takes {} scales, but {} were given",
                grid.scales,
                count(&scales)
            ));
        }
        let global = match (global, grid.coding().two_level) {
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
        check_reach::<B>("scale", &scales, 1.01 * grid.coding().scale.max_representable(), &grid)?;
        Ok(Self { words: B::packed_encode_given(values, grid.clone(), scales, global), grid })
    }

    pub(super) fn layout(&self) -> Layout {
        Layout::Grid(self.grid.clone())
    }

    /// Another view of the same words.
    pub(super) fn view(&self, grid: Grid) -> Self {
        Self { words: self.words.clone(), grid }
    }

    pub(super) fn decode(&self, part: Part) -> FloatTensor<B> {
        B::packed_decode(self.words.clone(), self.layout(), part)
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
    grid: &Grid,
) -> Result<()> {
    match (limit < f32::MAX / 4.0).then(|| largest_finite::<B>(numbers.clone())) {
        Some(largest) if largest > limit => Err(Error::InvalidData(format!(
            "a {what} of {largest:e} is too large for {}",
            grid.coding().limit().1
        ))),
        _ => Ok(()),
    }
}

impl<B: PackedBackend> TensorMetadata for PackedTensor<B> {
    type Device = B::Device;

    fn dtype(&self) -> DType {
        DType::QFloat(self.grid.scheme)
    }

    fn shape(&self) -> Shape {
        self.grid.dims().into()
    }

    fn rank(&self) -> usize {
        self.grid.axes.len()
    }

    fn device(&self) -> B::Device {
        self.words.device()
    }

    fn can_mut(&self) -> bool {
        self.words.can_mut()
    }
}
