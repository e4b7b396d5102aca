//! Builds one output from the chunks of its source.

use core::ops::Range;

use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_quant_kernels::calibration::{ErrorSum, Errors, LayerStatistics};
use burn_quant_kernels::cpu;
use burn_quant_kernels::format::Layout;
use burn_std::Bytes;

use super::encoded::Encoded;
use crate::checkpoint::file::{Chunk, Entry, words_for, zeroed};
use crate::checkpoint::plan::{Made, Method, Places, Route, Target, has_own_rows, matrix};
use crate::nn::Role;
use crate::ops::{HostWords, as_bytes};
use crate::policy::Packer;
use crate::tensor::check_device;
use crate::{Error, QTensor, Result};

enum Store {
    Dense(Bytes, DType),
    Packed(HostWords, Layout),
    /// The source's own bytes, where several of its rows make one of the matrix.
    Joined(Vec<u8>, Layout),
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
            (_, Target::Packed(format, role)) => {
                let layout = Layout::new(format, &shape)?;
                match has_own_rows(role, &shape) {
                    true => Store::Packed(words_for(&layout)?, layout),
                    false => Store::Joined(zeroed(layout.file_bytes())?, layout),
                }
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
        let rows = chunk.rows.start.max(self.rows.start)..chunk.rows.end.min(self.rows.end);
        if rows.is_empty() {
            return Ok(());
        }
        let (skipped, all, cols) =
            (rows.start - chunk.rows.start, chunk.rows.len(), self.entry.matrix()[1]);
        let own = |len: usize| skipped * (len / all)..(skipped + rows.len()) * (len / all);
        let is_as_stored = match (&self.store, self.method) {
            (Store::Packed(_, Layout::Rotated(_)), Method::Keep) if !self.route.moves_nothing() => {
                return self.keep_rotated_rows(chunk, rows);
            }
            (_, Method::Keep) if rows != chunk.rows && !self.entry.has_separate_rows() => {
                return self.keep_part(chunk, rows);
            }
            (_, Method::Keep) if rows == chunk.rows => {
                return self.place(rows, chunk.bytes, chunk.order);
            }
            (Store::Dense(_, dtype), _) => {
                self.route.dtype().is_none() && self.entry.dtype() == Some(*dtype)
            }
            (_, method) => method == Method::Keep,
        };
        if is_as_stored {
            return self.place(rows.clone(), &chunk.bytes[own(chunk.bytes.len())], chunk.order);
        }
        let mut values = chunk.floats()?[own(all * cols)].to_vec();
        self.route.compute(&mut values);
        match &mut self.store {
            Store::Dense(_, dtype) => {
                let data = TensorData::new(values, [rows.len(), cols]).convert_dtype(*dtype);
                self.place(rows, data.as_bytes(), &[])
            }
            Store::Packed(buffer, layout) => {
                let shape = &self.entry.as_stored().shape;
                let part =
                    Encoded::new(layout.format(), &values, rows.clone(), shape, &mut self.error)?;
                let places = self.places.as_ref().expect("an empty tensor has no chunks");
                let moves =
                    rows.zip(0..).filter_map(|(row, own)| Some((places.row(row)? / cols, own)));
                cpu::copy_rows(
                    (&part.layout, part.bytes()),
                    moves.collect(),
                    layout,
                    buffer.bytes_mut(),
                );
                Ok(())
            }
            Store::Joined(..) => unreachable!("only blocks that are kept are joined"),
        }
    }

    /// Keeps any rows, in any order, of a tensor whose rows share a rotation.
    fn keep_rotated_rows(&mut self, chunk: &mut Chunk<'_>, rows: Range<usize>) -> Result<()> {
        let (Store::Packed(buffer, layout), Some(places)) = (&mut self.store, &self.places) else {
            unreachable!("it is packed, and has rows")
        };
        let moves =
            rows.filter_map(|row| Some((places.row(row)? / layout.matrix()[1], row))).collect();
        cpu::copy_rows(chunk.packed()?, moves, layout, buffer.bytes_mut());
        Ok(())
    }

    /// Keeps some rows of a tensor whose blocks cross rows, which comes as one chunk.
    fn keep_part(&mut self, chunk: &Chunk<'_>, rows: Range<usize>) -> Result<()> {
        let format = self.entry.stored.format().expect("what is kept has a format");
        let whole = QTensor::from_bytes(chunk.bytes, self.entry.matrix(), format, &Device::flex())?;
        let part = QTensor::cat(&[whole.slice_rows(rows)?])?;
        match &mut self.store {
            Store::Packed(buffer, _) => {
                buffer.bytes_mut().copy_from_slice(as_bytes(&part.host_words()))
            }
            Store::Joined(bytes, _) => *bytes = part.to_bytes(),
            Store::Dense(..) => unreachable!("what is kept is packed"),
        }
        Ok(())
    }

    /// Puts rows in their places, given in the store's type or as a file has them in its format.
    fn place(&mut self, rows: Range<usize>, bytes: &[u8], order: &[u8]) -> Result<()> {
        let (places, cols) =
            (self.places.as_ref().expect("an empty tensor has no chunks"), self.entry.matrix()[1]);
        let placed = rows
            .clone()
            .zip(bytes.chunks((bytes.len() / rows.len()).max(1)))
            .filter_map(|(row, bytes)| Some((places.row(row)?, bytes)));
        match &mut self.store {
            Store::Packed(buffer, layout) if layout.format().row_block().is_none() => {
                return cpu::from_file(layout, bytes, buffer.bytes_mut());
            }
            Store::Packed(buffer, layout) => {
                cpu::place_order(order, buffer.bytes_mut())?;
                let rows = placed.map(|(start, bytes)| (start / cols, bytes)).collect();
                return cpu::place_rows(layout, rows, buffer.bytes_mut());
            }
            Store::Joined(out, layout) if layout.format().row_block().is_none() => {
                out.copy_from_slice(bytes);
            }
            Store::Joined(out, _) => {
                let end = out.len() - order.len();
                out[end..].copy_from_slice(order);
                for (start, row) in placed {
                    out[start / cols * row.len()..][..row.len()].copy_from_slice(row);
                }
            }
            Store::Dense(out, dtype) => {
                let (out, size): (&mut [u8], _) = (out, dtype.size());
                for (start, row) in placed {
                    let Some(columns) = &places.columns else {
                        out[start * size..][..row.len()].copy_from_slice(row);
                        continue;
                    };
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

    /// `pack` encodes values that were gathered.
    pub fn finish(self, pack: Packer) -> Result<Made> {
        let shape = self.route.shape();
        let streamed = |packed: QTensor| match (self.method, self.route.scale(self.entry)) {
            (Method::Keep, scale) => {
                Ok(Made::Packed(packed.with_scale(scale.unwrap_or(1.0))?, None))
            }
            _ => Ok::<_, Error>(Made::Packed(
                packed,
                Some(Errors::of_weights(self.error.relative())),
            )),
        };
        Ok(match (self.store, self.target) {
            (Store::Packed(buffer, layout), _) => {
                let dims = layout.matrix();
                streamed(QTensor::from_words(buffer.into_tensor(), layout, dims, self.device)?)?
            }
            // Whole blocks are the same bytes however many of them make a row.
            (Store::Joined(bytes, _), Target::Packed(format, role)) => {
                streamed(QTensor::from_bytes(&bytes, matrix(role, &shape), format, self.device)?)?
            }
            (Store::Joined(..), Target::Dense(_)) => unreachable!("only blocks are joined"),
            (Store::Dense(bytes, dtype), Target::Packed(format, role)) => {
                let stored = if role == Role::Columns { Role::Rows } else { role };
                let data = TensorData::from_bytes(bytes, matrix(stored, &shape), dtype);
                let values = Tensor::<2>::from_data(data, (&Device::flex(), dtype));
                let values = if role == Role::Columns { values.transpose() } else { values };
                let (packed, errors) = pack(values, format, role, self.statistics)?;
                Made::Packed(packed.moved_to(self.device)?, Some(errors))
            }
            (Store::Dense(mut bytes, dtype), Target::Dense(_)) => {
                if dtype.is_bool() {
                    bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
                }
                Made::Dense(TensorData::from_bytes(
                    bytes,
                    self.route.filters.clone().unwrap_or(shape),
                    dtype,
                ))
            }
        })
    }
}
