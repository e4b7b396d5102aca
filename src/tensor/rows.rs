//! Slices and joins the rows of packed matrices.

use core::ops::Range;

use burn::backend::ops::QTensorOps;
use burn::backend::{Dispatch, Slice};
use burn::tensor::Device;
use burn_flex::FlexTensor;
use burn_quant_kernels::cpu::{self, AnyIsa};
use burn_quant_kernels::format::{Absmax, AbsmaxLayout, Family, Layout};

use super::{QTensor, check_device, check_last_axis};
use crate::device::members_of;
use crate::error::or_panic;
use crate::ops::{as_bytes, filled_words, packed_words};
use crate::{Error, Packed, PackedTensor, Result};

/// Some rows of a matrix.
type Rows<'a> = (&'a QTensor, Range<usize>);

impl QTensor<2> {
    /// Some rows, still packed.
    ///
    /// The result shares the tensor's memory if the range starts at a multiple of 16 that also
    /// starts a block. Otherwise it is a copy, as [`QTensor::cat`] makes them.
    ///
    /// ```
    /// use burn::tensor::{Device, Distribution, Tensor};
    /// use burn_quant::{Format, QTensor};
    ///
    /// let weight = Tensor::<2>::random([96, 256], Distribution::Default, &Device::flex());
    /// let fused = QTensor::quantize(weight, Format::Q4_K)?;
    /// let (query, rest) = (fused.slice_rows(0..64)?, fused.slice_rows(64..96)?);
    /// assert_eq!(QTensor::cat(&[query, rest])?.to_bytes(), fused.to_bytes());
    /// # Ok::<(), burn_quant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the range ends before it starts, or beyond the last row.
    pub fn slice_rows(&self, rows: Range<usize>) -> Result<Self> {
        let [len, cols] = self.dims;
        if rows.start > rows.end || rows.end > len {
            return Err(Error::InvalidData(format!("{rows:?} is no range of {len} rows")));
        }
        match self.packed.window(rows.clone()) {
            Some(packed) => Ok(Self { packed, dims: [rows.len(), cols], group: self.group }),
            None => join(&[(self, rows)]),
        }
    }

    /// The rows of several matrices, one after the other, in memory of their own.
    ///
    /// Every block that stays whole keeps its values bit for bit, and GGUF's always do. A block
    /// that crosses rows and is cut is encoded again. Four things cannot be kept:
    ///
    /// - Double quantization ties all of a tensor's scales together, so whole blocks come out with
    ///   f32 scales, and the format says so.
    /// - Matrices in a scheme with a scale for the whole tensor are encoded again under one such scale.
    /// - Matrices in `rotated8` or a trellis format are encoded again under one rotation, unless they are slices of one matrix.
    /// - [Graded](crate::Trellis::graded) rows keep their values, and come out in `rotated8`.
    ///
    /// Only a [`Format::Scheme`](crate::Format::Scheme) is copied on a GPU itself. The others go by way of the host.
    ///
    /// # Errors
    ///
    /// If there is no matrix, or they differ in format, columns, [scale](QTensor::scale),
    /// order of inputs or device.
    pub fn cat(tensors: &[Self]) -> Result<Self> {
        let first = tensors.first();
        let first =
            first.ok_or_else(|| Error::InvalidData("there is no matrix to join".to_owned()))?;
        for other in tensors {
            check_last_axis("matrix to join", &other.dims, first.dims[1])?;
            first.check_same_device("matrix to join", other.device())?;
            if (other.format(), other.scale()) != (first.format(), first.scale()) {
                let [first, other] = [first, other]
                    .map(|one| format!("{} under the scale {}", one.format(), one.scale()));
                return Err(Error::InvalidData(format!("{first} cannot be joined with {other}")));
            }
        }
        join(&Vec::from_iter(tensors.iter().map(|tensor| (tensor, 0..tensor.dims[0]))))
    }
}

impl QTensor<3> {
    /// One position of the first axis, as [`QTensor::slice_rows`] makes it.
    pub(crate) fn matrix(&self, index: usize) -> Result<QTensor> {
        let [count, rows, cols] = self.dims;
        if let Layout::Scheme(_) = self.layout() {
            let buffer = self.buffer();
            let one = Packed::<Dispatch>::q_slice(
                PackedTensor { buffer },
                &[Slice::from(index..index + 1)],
            );
            let PackedTensor { buffer } = Packed::<Dispatch>::q_reshape(one, [rows, cols].into());
            return QTensor::new(buffer, [rows, cols]).moved_to(&self.device());
        }
        let all =
            QTensor { packed: self.packed.clone(), dims: [count * rows, cols], group: self.group };
        all.slice_rows(index * rows..(index + 1) * rows)
    }
}

impl<const D: usize> QTensor<D> {
    /// A slice, without the rest of its buffer.
    pub(super) fn own_rows(self) -> Self {
        let dims = self.layout().matrix();
        let slice = QTensor { packed: self.packed, dims, group: self.group };
        let QTensor { packed, .. } = or_panic(join(&[(&slice, 0..dims[0])]), "QTensor::to_device");
        Self { packed, ..self }
    }
}

pub(super) fn join(parts: &[Rows<'_>]) -> Result<QTensor> {
    let (first, rows) = (parts[0].0, parts.iter().map(|(_, rows)| rows.len()).sum());
    let (dims, device) = ([rows, first.dims[1]], first.device());
    if let [(whole, _)] = parts
        && rows == whole.dims[0]
        && first.format() != first.format().for_other_rows()
    {
        return Ok(QTensor::clone(whole));
    }
    let layout = Layout::new(first.format().for_other_rows(), &dims)?;
    check_device(&device, &layout)?;
    // One of them that is split would otherwise be fetched several times, or meet one that is elsewhere.
    let is_split = members_of(&device).is_some();
    let near = |&(tensor, _): &Rows<'_>| match is_split {
        true => tensor.gathered().moved_to(&Device::flex()),
        false => Ok(tensor.clone()),
    };
    let tensors = parts.iter().map(near).collect::<Result<Vec<_>>>()?;
    let parts =
        &Vec::from_iter(tensors.iter().zip(parts).map(|(own, (_, rows))| (own, rows.clone())));
    let joined = match first.format().family() {
        Family::Scheme(_) => join_schemes(parts, dims),
        Family::Absmax(format) => join_absmax(parts, format, dims)?,
        Family::Rotated(_) if !share_rotation(parts) => encode_again(parts, layout)?,
        _ => join_separate_rows(parts, layout)?,
    };
    joined.moved_to(&device)?.with_scale(first.scale())
}

fn join_schemes(parts: &[Rows<'_>], dims: [usize; 2]) -> QTensor {
    let sliced = |(tensor, rows): &Rows<'_>| {
        let buffer = tensor.buffer();
        match rows.len() == tensor.dims[0] {
            true => PackedTensor { buffer },
            false => {
                Packed::<Dispatch>::q_slice(PackedTensor { buffer }, &[Slice::from(rows.clone())])
            }
        }
    };
    QTensor::new(PackedTensor::cat(&Vec::from_iter(parts.iter().map(sliced)), 0).buffer, dims)
}

/// For the formats whose rows a file stores one by one.
pub(super) fn join_separate_rows(parts: &[Rows<'_>], layout: Layout) -> Result<QTensor> {
    let words = packed_words(layout.words(), |out| {
        let mut done = 0;
        for (index, (tensor, rows)) in parts.iter().filter(|_| layout.file_bytes() > 0).enumerate()
        {
            let words = tensor.host_words();
            let order = layout.split_order(as_bytes(&words)).1;
            if index > 0 && order != layout.split_order(out).1 {
                let problem = "matrices whose inputs have different orders cannot be joined";
                return Err(Error::InvalidData(problem.to_owned()));
            }
            let moves = (done..).zip(rows.clone()).collect();
            cpu::copy_rows((tensor.layout(), as_bytes(&words)), moves, &layout, out);
            done += rows.len();
        }
        Ok::<_, Error>(())
    })?;
    Ok(on_host(words, layout))
}

fn join_absmax(parts: &[Rows<'_>], format: Absmax, dims: [usize; 2]) -> Result<QTensor> {
    let words = Vec::from_iter(parts.iter().map(|(tensor, _)| tensor.host_words()));
    let (rows, cols) = (sources_of(parts), dims[1]);
    let starts_a_block =
        |row: usize| format.block().is_none_or(|block| (row * cols).is_multiple_of(block));
    // A block can only break where the result passes from one part to the next.
    let is_whole = |index: usize| {
        let (part, row) = rows[index];
        index > 0 && rows[index - 1].0 == part || starts_a_block(index) && starts_a_block(row)
    };
    if (0..rows.len()).all(is_whole) {
        let layout = AbsmaxLayout::new(format.with_f32_scales(), &dims);
        let sources = parts.iter().zip(&words).map(|((tensor, _), words)| match tensor.layout() {
            Layout::Absmax(layout) => (layout, as_bytes(words)),
            _ => unreachable!("the parts have one format"),
        });
        let (sources, len) = (Vec::from_iter(sources), Layout::from(layout).words());
        let words = filled_words(len, |out| cpu::absmax::join_rows(&layout, &sources, &rows, out));
        return Ok(on_host(words, layout.into()));
    }
    encode_again(parts, Layout::new(format.into(), &dims)?)
}

/// The part that each row of the result is in, and its row there.
fn sources_of(parts: &[Rows<'_>]) -> Vec<(usize, usize)> {
    let rows = |(index, (_, rows)): (usize, &Rows<'_>)| rows.clone().map(move |row| (index, row));
    parts.iter().enumerate().flat_map(rows).collect()
}

fn share_rotation(parts: &[Rows<'_>]) -> bool {
    let rotation = |(tensor, _): &Rows<'_>| match tensor.layout() {
        Layout::Rotated(layout) => layout.split(as_bytes(&tensor.host_words())).1.to_vec(),
        _ => unreachable!("the parts have one format"),
    };
    let first = rotation(&parts[0]);
    parts[1..].iter().all(|part| rotation(part) == first)
}

fn encode_again(parts: &[Rows<'_>], layout: Layout) -> Result<QTensor> {
    let words = Vec::from_iter(parts.iter().map(|(tensor, _)| tensor.host_words()));
    let (rows, cols) = (sources_of(parts), layout.matrix()[1]);
    let values = |wanted: Range<usize>| {
        let mut values = vec![0.0; wanted.len() * cols];
        for (&(part, row), out) in rows[wanted].iter().zip(values.chunks_mut(cols)) {
            cpu::decode(parts[part].0.layout(), as_bytes(&words[part]), Some(&[row]), out);
        }
        Ok(values)
    };
    let words =
        packed_words(layout.words(), |out| cpu::encode(AnyIsa::selected(), &layout, &values, out))?;
    Ok(on_host(words, layout))
}

pub(super) fn on_host(words: FlexTensor, layout: Layout) -> QTensor {
    let dims = layout.matrix();
    QTensor::from_words(words, layout, dims, &Device::flex()).expect("it is there already")
}
