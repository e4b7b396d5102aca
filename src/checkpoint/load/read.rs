//! Reads one tensor whole.

use burn::tensor::{DType, Device, TensorData};
use burn_quant_kernels::calibration::LayerStatistics;

use super::sink::Sink;
use crate::checkpoint::file::Checkpoint;
use crate::checkpoint::plan::{Made, Route, Target};
use crate::nn::Role;
use crate::policy::{Packer, quantize};
use crate::{Error, Format, QTensor, Result};

impl Checkpoint {
    /// A tensor in the format that the file has it in. Its leading axes all count as rows.
    /// Experts always have a row for each output.
    ///
    /// # Errors
    ///
    /// As [`Checkpoint::read_bytes`], or if it is in no [`Format`] or is not finite.
    pub fn read_packed(&self, name: &str, device: &Device) -> Result<QTensor> {
        let entry = &self.entries[self.index(name)?];
        let read = || {
            entry.stored.bytes(&entry.shape)?;
            let format = entry.stored.format().ok_or_else(|| {
                Error::InvalidData(format!("it is {}, which cannot be held packed", entry.stored))
            })?;
            if entry.scales().len() > 1
                || matches!(format, Format::Scheme(_)) && entry.shape.len() != 2
            {
                let (shape, problem) =
                    (entry.shape.clone(), "has scales that one matrix cannot hold");
                return Err(Error::invalid_shape(shape, problem));
            }
            let target = Target::Packed(format, Role::Embedding);
            self.read_by(
                self.index(name)?,
                &Route::new(&entry.as_stored()),
                target,
                (None, quantize),
                device,
            )
        };
        let Made::Packed(packed, _) = read().map_err(|error| error.in_tensor(name))? else {
            unreachable!("the target is packed")
        };
        Ok(packed)
    }

    /// A tensor's values as f32, in its own shape.
    ///
    /// # Errors
    ///
    /// As [`Checkpoint::read_bytes`], or if packed blocks are not finite.
    pub fn read_floats(&self, name: &str) -> Result<TensorData> {
        let (index, target) = (self.index(name)?, Target::Dense(DType::F32));
        let mut route = Route::new(&self.entries[index]);
        route.filters = self.filter_shape(&self.entries[index])?;
        let made = self.read_by(index, &route, target, (None, quantize), &Device::flex());
        let Made::Dense(data) = made.map_err(|error| error.in_tensor(name))? else {
            unreachable!("the target is dense")
        };
        Ok(data)
    }

    pub(super) fn read_by(
        &self,
        index: usize,
        route: &Route,
        target: Target,
        (statistics, pack): (Option<&LayerStatistics>, Packer),
        device: &Device,
    ) -> Result<Made> {
        let entry = &self.entries[index];
        self.refuse_foreign(&entry.name)?;
        entry.stored.bytes(&entry.shape)?;
        let mut sink = Sink::new(entry, route, target, statistics, device)?;
        self.for_each_chunk(index, None, |chunk| sink.take(chunk))?;
        sink.finish(pack)
    }
}
