//! Builds one output from the chunks of its source.

use core::ops::Range;

use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_std::Bytes;
use bytemuck::{cast_slice, cast_slice_mut};

use crate::calibration::{Errors, LayerStatistics};
use crate::checkpoint::file::{Chunk, Entry, words_for, zeroed};
use crate::checkpoint::plan::{Made, Method, Places, Route, Target, has_own_rows, matrix};
use crate::cpu::{self, AnyIsa};
use crate::format::Layout;
use crate::nn::Role;
use crate::ops::{HostWords, as_bytes};
use crate::policy::{ErrorSum, quantize};
use crate::tensor::check_device;
use crate::{Format, QTensor, Result};

enum Store {
    Dense(Bytes, DType),
    Packed(HostWords, Layout),
}

pub struct Sink<'a> {
    entry: &'a Entry,
    route: &'a Route,
    target: Target,
    statistics: Option<&'a LayerStatistics>,
    method: Method,
    device: &'a Device,
    places: Option<Places>,
    /// The source's rows that it has any use for.
    rows: Range<usize>,
    store: Store,
    error: ErrorSum,
}

impl<'a> Sink<'a> {
    pub fn new(
        entry: &'a Entry,
        route: &'a Route,
        target: Target,
        statistics: Option<&'a LayerStatistics>,
        device: &'a Device,
    ) -> Result<Self> {
        let (method, shape) =
            (Method::of(entry, route, target, statistics.is_some()), route.shape());
        let len = shape.iter().product();
        if let Target::Packed(format, role) = target {
            check_device(device, &role.layout(format, matrix(role, &shape))?)?;
        }
        let store = match (method, target) {
            // In items of their own size, which Burn then takes without a copy.
            (Method::Gather(dtype), _) | (_, Target::Dense(dtype)) => Store::Dense(
                match dtype.size() {
                    1 => Bytes::from_elems(zeroed::<u8>(len)?),
                    2 => Bytes::from_elems(zeroed::<u16>(len)?),
                    4 => Bytes::from_elems(zeroed::<u32>(len)?),
                    _ => Bytes::from_elems(zeroed::<u64>(len)?),
                },
                dtype,
            ),
            (_, Target::Packed(format, _)) => {
                let layout = Layout::new(format, &shape)?;
                Store::Packed(words_for(&layout)?, layout)
            }
        };
        let places = (entry.values() > 0).then(|| route.places());
        Ok(Self {
            entry,
            route,
            target,
            statistics,
            method,
            device,
            rows: places.as_ref().map_or(0..0, Places::rows),
            places,
            store,
            error: ErrorSum::default(),
        })
    }

    pub fn take(&mut self, chunk: &mut Chunk<'_>) -> Result<()> {
        let (places, cols) =
            (self.places.as_ref().expect("an empty tensor has no chunks"), self.entry.matrix()[1]);
        let rows = chunk.rows.start.max(self.rows.start)..chunk.rows.end.min(self.rows.end);
        if rows.is_empty() {
            return Ok(());
        }
        let (skipped, all) = (rows.start - chunk.rows.start, chunk.rows.len());
        let own = |len: usize| skipped * (len / all)..(skipped + rows.len()) * (len / all);
        let mut order = chunk.order;
        let changed: Vec<u8>;
        let bytes = match (&self.store, self.method) {
            (_, Method::Keep) if rows == chunk.rows => chunk.bytes,
            (_, Method::Keep) if self.entry.has_separate_rows() => {
                &chunk.bytes[own(chunk.bytes.len())]
            }
            (_, Method::Keep) => {
                let format = self.entry.stored.format().expect("what is kept has a format");
                let whole = QTensor::from_bytes(chunk.bytes, [all, cols], format, &Device::flex())?;
                changed = QTensor::cat(&[whole.slice_rows(rows.clone())?])?.to_bytes();
                &changed
            }
            (Store::Dense(_, dtype), _)
                if self.route.dtype().is_none() && self.entry.dtype() == Some(*dtype) =>
            {
                &chunk.bytes[own(chunk.bytes.len())]
            }
            (store, _) => {
                let mut values = chunk.floats()?[own(all * cols)].to_vec();
                self.route.compute(&mut values);
                changed = match store {
                    Store::Dense(_, dtype) => TensorData::new(values, [rows.len(), cols])
                        .convert_dtype(*dtype)
                        .as_bytes()
                        .to_vec(),
                    Store::Packed(_, layout) => encode(
                        layout.format(),
                        &values,
                        rows.clone(),
                        &self.entry.as_stored().shape,
                        &mut self.error,
                    )?,
                };
                let order_bytes =
                    if let Store::Packed(_, own) = store { own.order_bytes() } else { 0 };
                let bytes;
                (bytes, order) = changed.split_at(changed.len() - order_bytes);
                bytes
            }
        };
        let placed = rows
            .clone()
            .zip(bytes.chunks((bytes.len() / rows.len()).max(1)))
            .filter_map(|(row, bytes)| Some((places.row(row)?, bytes)));
        match &mut self.store {
            Store::Packed(buffer, layout) if layout.format().row_block().is_none() => {
                cpu::from_file(layout, bytes, buffer.bytes_mut())
            }
            Store::Packed(buffer, layout) => {
                cpu::place_order(order, buffer.bytes_mut())?;
                let rows = placed.map(|(start, bytes)| (start / cols, bytes)).collect();
                cpu::place_rows(layout, rows, buffer.bytes_mut())
            }
            Store::Dense(out, dtype) => {
                let (out, size): (&mut [u8], _) = (out, dtype.size());
                for (start, row) in placed {
                    match &places.columns {
                        None => out[start * size..][..row.len()].copy_from_slice(row),
                        Some(columns) => {
                            for (offset, value) in columns.iter().zip(row.chunks_exact(size)) {
                                if let Some(offset) = offset {
                                    out[(start + offset) * size..][..size].copy_from_slice(value);
                                }
                            }
                        }
                    }
                }
                Ok(())
            }
        }
    }

    pub fn finish(self) -> Result<Made> {
        let shape = self.route.shape();
        Ok(match (self.store, self.target) {
            (Store::Packed(buffer, layout), target) => {
                let error = (self.method == Method::Encode)
                    .then(|| Errors::of_weights(self.error.relative()));
                let dims = layout.matrix();
                let packed = match target {
                    // Whole blocks are the same bytes however many of them make a row.
                    Target::Packed(format, role) if !has_own_rows(role, &shape) => {
                        let bytes = cpu::to_file(&layout, as_bytes(&buffer.into_tensor()));
                        QTensor::from_bytes(&bytes, matrix(role, &shape), format, self.device)?
                    }
                    _ => QTensor::from_words(buffer.into_tensor(), layout, dims, self.device),
                };
                match (self.method, self.route.scale(self.entry)) {
                    (Method::Keep, Some(scale)) => Made::Packed(packed.with_scale(scale)?, error),
                    _ => Made::Packed(packed, error),
                }
            }
            (Store::Dense(bytes, dtype), Target::Packed(format, role)) => {
                let stored = if role == Role::Columns { Role::Rows } else { role };
                let data = TensorData::from_bytes(bytes, matrix(stored, &shape), dtype);
                let values = Tensor::<2>::from_data(data, (&Device::flex(), dtype));
                let values = if role == Role::Columns { values.transpose() } else { values };
                let (packed, errors) = quantize(values, format, role, self.statistics)?;
                Made::Packed(packed.moved_to(self.device), Some(errors))
            }
            (Store::Dense(mut bytes, dtype), Target::Dense(_)) => {
                if dtype.is_bool() {
                    bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
                }
                Made::Dense(TensorData::from_bytes(bytes, shape, dtype))
            }
        })
    }
}

/// Some rows of a tensor of this `shape`, as a file has them in `format`.
pub fn encode(
    format: Format,
    values: &[f32],
    rows: Range<usize>,
    shape: &[usize],
    error: &mut ErrorSum,
) -> Result<Vec<u8>> {
    let cols = values.len() / rows.len();
    format.check_values(values, rows.start * cols, shape)?;
    let layout = Layout::new(format, &[rows.len(), cols])?;
    let (mut words, mut decoded) = (zeroed::<u32>(layout.words())?, zeroed(values.len())?);
    let part = |rows: Range<usize>| Ok(values[rows.start * cols..rows.end * cols].to_vec());
    cpu::encode(AnyIsa::selected(), &layout, part, cast_slice_mut(&mut words))?;
    cpu::decode(&layout, cast_slice(&words), None, &mut decoded);
    error.add(values, &decoded);
    Ok(cpu::to_file(&layout, cast_slice(&words)))
}
