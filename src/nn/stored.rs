//! A packed weight as the two byte tensors that burn-store saves. `docs/stored.md` has the format.
//!
//! The blocks go under the name of their format, so no load can take them for another one.

use burn::module::{ModuleMapper, ModuleVisitor, ParamId};
use burn::tensor::{DType, TensorData};
use burn_quant_kernels::format::Layout;

use super::bytes::{Bytes, CONTAINER, fail, lazy_bytes, map_bytes};
use super::{AS_ROWS, Awaited, HEADER, HEADER_BYTES, Header, Role, Weight};
use crate::{Error, Format, QTensor, Result};

impl Header {
    fn of(weight: &Weight, packed: &QTensor) -> Self {
        let (format, dims, scale) = (packed.format(), packed.dims(), packed.scale());
        let float = weight.stock.as_ref().map(|stock| stock.dtype);
        let (compute, float) = (Some(weight.compute), float.filter(|&float| float != DType::F32));
        Self { format, dims, scale, has_alpha: weight.adapter.is_some(), compute, float }
    }

    /// Reads a header that must fit `weight`.
    pub fn parse(data: &TensorData, weight: &Weight) -> Result<Self> {
        let header = Self::read(data.as_bytes())?;
        match weight.stored_dims(header.format) {
            dims if dims == header.dims => Ok(header),
            dims => Err(Error::Checkpoint(format!(
                "its weight is {:?}, and the layer's {dims:?}",
                header.dims
            ))),
        }
    }
}

impl Weight {
    pub(super) fn await_load(&mut self, awaited: Option<&Awaited>) {
        if let Some(&Awaited { header, role }) = awaited {
            self.set_role(role);
            self.awaited = Some(header);
        }
    }

    /// The name of its blocks in `format`, below its own.
    pub fn blocks_name(&self, format: Format) -> String {
        below(self, &format.to_string())
    }
}

fn header_param(id: ParamId, header: Header) -> Bytes {
    lazy_bytes(ParamId::from(!id.val()), HEADER_BYTES, move || header.to_bytes())
}

/// The blocks that `header` calls for. They are empty unless `packed` has them.
fn blocks_param(id: ParamId, header: Header, packed: Option<&QTensor>) -> Bytes {
    let len = Layout::new(header.format, &header.dims).map_or(0, |layout| layout.file_bytes());
    let own = packed.filter(|packed| packed.format() == header.format).cloned();
    lazy_bytes(id, len, move || own.map_or(Vec::new(), |packed| packed.to_bytes()))
}

fn below(weight: &Weight, name: &str) -> String {
    match weight.is_bare() && weight.role == Role::Rows {
        true => format!("{AS_ROWS}.{name}"),
        false => name.to_owned(),
    }
}

pub(super) fn visit(weight: &Weight, visitor: &mut impl ModuleVisitor) {
    let (id, Some(packed)) = (weight.id(), &weight.stored()) else { return };
    let header = Header::of(weight, packed);
    let blocks = (header.format.to_string(), blocks_param(id, header, Some(packed)));
    for (name, param) in [(HEADER.to_owned(), header_param(id, header)), blocks] {
        let name = below(weight, &name);
        visitor.enter_module(&name, CONTAINER);
        visitor.visit_int(&param);
        visitor.exit_module(&name, CONTAINER);
    }
}

/// Also gives whether the mapper is a load that has an adapter's alpha.
pub(super) fn map(mut weight: Weight, mapper: &mut impl ModuleMapper) -> (Weight, bool) {
    let mut has_alpha = false;
    match try_map(&weight, mapper, &mut has_alpha) {
        Ok(None) => {}
        Ok(Some((header, loaded))) => {
            weight.set_stored(&loaded);
            weight.compute = header.compute.unwrap_or(weight.compute);
            if let (Some(stock), Some(float)) = (&mut weight.stock, header.float) {
                stock.dtype = float;
            }
        }
        Err(error) => fail(mapper, &error),
    }
    (Weight { awaited: None, ..weight }, has_alpha)
}

fn try_map(
    weight: &Weight,
    mapper: &mut impl ModuleMapper,
    has_alpha: &mut bool,
) -> Result<Option<(Header, QTensor)>> {
    let (id, packed) = (weight.id(), weight.stored().filter(|_| weight.awaited.is_none()));
    let own = weight.awaited.or_else(|| Some(Header::of(weight, packed.as_ref()?)));
    let Some(own) = own.map(|own| Header { has_alpha: false, ..own }) else { return Ok(None) };
    let header = match map_bytes(mapper, &below(weight, HEADER), header_param(id, own)) {
        Some(data) => Header::parse(&data, weight)?,
        None => own,
    };
    *has_alpha = header.has_alpha;
    let name = weight.blocks_name(header.format);
    let blocks = map_bytes(mapper, &name, blocks_param(id, header, packed.as_ref()));
    blocks
        .map(|data| {
            QTensor::from_bytes(data.as_bytes(), header.dims, header.format, &weight.device())?
                .with_scale(header.scale)
                .map(|loaded| (header, loaded))
        })
        .transpose()
}
