//! A packed matrix whose rows lie on several devices.
//!
//! Its operands come from one device, the *lead*, and its results return there. Every member gets its
//! work before any is waited for, so they run side by side.

use core::ops::Range;
use std::sync::Arc;

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{
    Backend, Dispatch, DispatchDevice, DispatchTensor, ExecutionError, FloatDType, Slice,
    TensorData, TensorMetadata, read_sync,
};
use burn_quant_kernels::format::{Layout, Product};

use super::{PackedMatrix, positions};
use crate::buffer::Buffer;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct Split {
    /// It stands for the words on the lead, and so says whether they are under autodiff.
    pub anchor: DispatchTensor,
    /// That of the parts once they are joined.
    pub layout: Layout,
    /// In the order of their rows. None is empty.
    pub parts: Arc<[Buffer<DispatchTensor>]>,
    /// Double-quantized scales cannot be cut. The parts have them decoded, so they and their table are kept for saving.
    pub scales: Arc<[u8]>,
}

pub fn member_failed(member: &DispatchDevice, cause: &ExecutionError) -> Error {
    #[cfg(feature = "remote")]
    if let DispatchDevice::Remote(server) = member {
        let name = super::remote::name_of(server);
        return Error::Remote(format!(
            "{name}, which holds a part of a weight, has gone or has refused a request: {cause}"
        ));
    }
    Error::Device(format!("{member:?}, which holds a part of a weight, has failed: {cause}"))
}

fn is_cpu(device: &DispatchDevice) -> bool {
    matches!(device, DispatchDevice::Flex(_))
}

fn brought(tensors: Vec<DispatchTensor>, lead: &DispatchDevice) -> Result<Vec<DispatchTensor>> {
    // All servers are asked before any has answered, which takes one round trip.
    #[cfg(feature = "remote")]
    if tensors.iter().any(|tensor| matches!(tensor.device(), DispatchDevice::Remote(_))) {
        let fetch = async |tensor: DispatchTensor| match tensor.device() {
            member @ DispatchDevice::Remote(_) => match Dispatch::float_into_data(tensor).await {
                Ok(data) => Ok(Dispatch::float_from_data(data, lead)),
                Err(cause) => Err(member_failed(&member, &cause)),
            },
            _ => Ok(Dispatch::float_to_device(tensor, lead)),
        };
        return read_sync(futures_util::future::try_join_all(tensors.into_iter().map(fetch)));
    }
    Ok(tensors.into_iter().map(|tensor| Dispatch::float_to_device(tensor, lead)).collect())
}

/// What `work` gives for each part and its index, on the lead.
fn on_members(
    parts: &[PackedMatrix],
    lead: &DispatchDevice,
    mut work: impl FnMut(usize, &PackedMatrix) -> Result<DispatchTensor>,
) -> Result<Vec<DispatchTensor>> {
    let members = Vec::from_iter(parts.iter().map(|part| part.anchor().device()));
    // The CPU works as soon as it is asked, so it is asked last.
    let (here, away): (Vec<_>, Vec<_>) = (0..parts.len()).partition(|&at| is_cpu(&members[at]));
    let mut results = vec![None; parts.len()];
    for &at in &away {
        results[at] = Some(work(at, &parts[at])?);
    }
    for member in away.iter().map(|&at| &members[at]).filter(|_| !here.is_empty()) {
        Dispatch::flush(member).map_err(|cause| member_failed(member, &cause))?;
    }
    for at in here {
        results[at] = Some(work(at, &parts[at])?);
    }
    brought(results.into_iter().flatten().collect(), lead)
}

/// The forward product of each matrix with one input, which goes to each member once.
pub fn split_products(
    matrices: &[(&Split, f32, Product)],
    input: &DispatchTensor,
) -> Result<Vec<DispatchTensor>> {
    let (mut parts, mut products) = (Vec::new(), Vec::new());
    for &(split, scale, product) in matrices {
        parts.extend(split.matrices(scale));
        products.resize(parts.len(), product);
    }
    let mut copies: Vec<DispatchTensor> = Vec::new();
    let outputs = on_members(&parts, &input.device(), |at, part| {
        let member = part.anchor().device();
        let copy = copies.iter().position(|copy| copy.device() == member).unwrap_or_else(|| {
            copies.push(Dispatch::float_to_device(input.clone(), &member));
            copies.len() - 1
        });
        part.try_product(copies[copy].clone(), products[at])
    })?;
    let mut outputs = outputs.into_iter();
    let joined = |(split, ..): &(&Split, _, _)| {
        Dispatch::float_cat(outputs.by_ref().take(split.parts.len()).collect(), input.rank() - 1)
    };
    Ok(matrices.iter().map(joined).collect())
}

impl Split {
    fn matrices(&self, scale: f32) -> Vec<PackedMatrix> {
        self.parts.iter().map(|part| PackedMatrix { scale, ..part.clone().into() }).collect()
    }

    /// The rows of each part.
    pub fn ranges(&self) -> Vec<Range<usize>> {
        let mut end = 0;
        let range = |part: &Buffer<_>| {
            let start = end;
            end += part.layout().matrix()[0];
            start..end
        };
        self.parts.iter().map(range).collect()
    }

    /// A view of some rows, if the parts have one.
    pub fn window(&self, rows: Range<usize>) -> Option<Self> {
        let (format, [_, cols]) = (self.layout.format(), self.layout.matrix());
        if rows.is_empty() || self.parts.iter().any(|part| part.layout().format() != format) {
            return None;
        }
        let own = self.parts.iter().zip(self.ranges()).filter_map(|(part, own)| {
            let (start, end) = (own.start.max(rows.start), own.end.min(rows.end));
            (start < end).then(|| part.rows(start - own.start..end - own.start))
        });
        let (parts, layout) =
            (own.collect::<Option<_>>()?, Layout::new(format, &[rows.len(), cols]));
        Some(Self { parts, layout: layout.ok()?, ..self.clone() })
    }

    pub(super) fn product(
        &self,
        scale: f32,
        input: DispatchTensor,
        product: Product,
    ) -> Result<DispatchTensor> {
        let (lead, dtype, shape) = (input.device(), input.dtype().into(), input.shape());
        if shape.contains(&0) {
            let dims = product.output_dims(&shape, &self.layout);
            return Ok(Dispatch::float_zeros(dims.into(), &lead, dtype));
        }
        if !product.sums_rows {
            return Ok(split_products(&[(self, scale, product)], &input)?.remove(0));
        }
        // Each member gives a term of the sum, which a 16-bit type would round.
        let (input, ranges) = (Dispatch::float_cast(input, FloatDType::F32), self.ranges());
        let terms = on_members(&self.matrices(scale), &lead, |at, part| {
            let mut slices = vec![Slice::full(); shape.num_dims()];
            slices[shape.num_dims() - 1] = ranges[at].clone().into();
            let own = Dispatch::float_slice(input.clone(), &slices);
            part.try_product(Dispatch::float_to_device(own, &part.anchor().device()), product)
        })?;
        let sum = terms.into_iter().reduce(Dispatch::float_add).expect("there is a part");
        Ok(Dispatch::float_cast(sum, dtype))
    }

    pub(super) fn decode(&self, scale: f32, dtype: FloatDType) -> Result<DispatchTensor> {
        let (parts, lead) = (self.matrices(scale), self.anchor.device());
        Ok(Dispatch::float_cat(on_members(&parts, &lead, |_, part| Ok(part.decode(dtype)))?, 0))
    }

    pub(super) fn rows(
        &self,
        scale: f32,
        indices: DispatchTensor,
        dtype: FloatDType,
    ) -> Result<DispatchTensor> {
        let (lead, [len, cols]) = (self.anchor.device(), self.layout.matrix());
        let data = read_sync(Dispatch::int_into_data(indices));
        let rows = positions(&data.map_err(|cause| member_failed(&lead, &cause))?, len)?;
        if rows.is_empty() {
            return Ok(Dispatch::float_zeros([0, cols].into(), &lead, dtype));
        }
        let tensor = |indices: &[usize], device: &DispatchDevice| {
            let indices = Vec::from_iter(indices.iter().map(|&index| index as i32));
            Dispatch::int_from_data(TensorData::from(&indices[..]), device)
        };
        // The parts that have any of the rows, which those are, and where each row comes to lie among them.
        let (mut parts, mut wanted) = (Vec::new(), Vec::new());
        let (mut places, mut count) = (vec![0; rows.len()], 0);
        for (part, range) in self.matrices(scale).into_iter().zip(self.ranges()) {
            let mut own = Vec::new();
            for (place, row) in places.iter_mut().zip(&rows).filter(|(_, row)| range.contains(row))
            {
                own.push(row - range.start);
                (*place, count) = (count, count + 1);
            }
            if !own.is_empty() {
                parts.push(part);
                wanted.push(own);
            }
        }
        let found = on_members(&parts, &lead, |at, part| {
            part.try_rows(tensor(&wanted[at], &part.anchor().device()), dtype)
        })?;
        Ok(Dispatch::float_select(Dispatch::float_cat(found, 0), 0, tensor(&places, &lead)))
    }
}
