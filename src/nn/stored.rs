//! A packed weight as the two byte tensors that burn-store saves. `docs/checkpoints.md` has the format.
//!
//! The blocks go under the name of their format, so no load can take them for another one.

use burn::module::{ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::{Role, Weight};
use crate::format::Layout;
use crate::{Error, Format, QTensor, Result};

/// The name of the header, below the weight's.
pub const HEADER: &str = "format";

/// What stands between a bare parameter's name and those two, if its blocks run along its own rows.
pub const AS_ROWS: &str = "rows";

const HEADER_BYTES: usize = 128;
const MAGIC: &str = "burn-quant";
const VERSION: &str = "1";
const CONTAINER: &str = "Struct:QTensor";

type Bytes = Param<Tensor<1, Int>>;

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub format: Format,
    pub dims: [usize; 2],
}

impl Header {
    fn of(packed: &QTensor) -> Self {
        Self { format: packed.format(), dims: packed.dims() }
    }

    fn to_bytes(self) -> Vec<u8> {
        let Self { format, dims: [rows, cols] } = self;
        format!("{:HEADER_BYTES$}", format!("{MAGIC} {VERSION} {format} {rows} {cols}"))
            .into_bytes()
    }

    /// Reads a header that must fit `weight`.
    pub fn parse(data: &TensorData, weight: &Weight) -> Result<Self> {
        let refuse = |problem: String| Err(Error::Checkpoint(problem));
        let text = String::from_utf8_lossy(data.as_bytes());
        let words: Vec<_> = text.split_ascii_whitespace().collect();
        let (format, dims) = match words[..] {
            [MAGIC, VERSION, format, rows, cols] => {
                (format.parse()?, [rows, cols].map(str::parse::<usize>))
            }
            [MAGIC, version, ..] if version != VERSION => {
                return refuse(format!(
                    "it has version {version:?}, and this release reads {VERSION}"
                ));
            }
            _ => return refuse("the format header is damaged".to_owned()),
        };
        let layer_dims = weight.stored_dims(format);
        match dims {
            [Ok(rows), Ok(cols)] if [rows, cols] == layer_dims => {
                Ok(Self { format, dims: layer_dims })
            }
            [Ok(rows), Ok(cols)] => {
                refuse(format!("its weight is {:?}, and the layer's {layer_dims:?}", [rows, cols]))
            }
            _ => refuse("the shape in the format header is damaged".to_owned()),
        }
    }
}

/// Host bytes that are only made if someone reads them, which most mappers never do.
fn lazy_bytes(
    id: ParamId,
    len: usize,
    make: impl FnOnce() -> Vec<u8> + Send + Sync + 'static,
) -> Bytes {
    let init = move |device: &Device, _| {
        let bytes = make();
        let shape = [bytes.len()];
        Tensor::from_data(TensorData::new(bytes, shape), (device, DType::U8))
    };
    Param::uninitialized(id, init, Device::flex(), false, [len].into())
}

fn header_param(id: ParamId, header: Header) -> Bytes {
    lazy_bytes(ParamId::from(!id.val()), HEADER_BYTES, move || header.to_bytes())
}

/// The blocks that `header` calls for. They are empty unless `packed` has them.
fn blocks_param(id: ParamId, header: Header, packed: &QTensor) -> Bytes {
    let len = Layout::new(header.format, &header.dims).map_or(0, |layout| layout.file_bytes());
    let own = (packed.format() == header.format && !packed.is_awaiting()).then(|| packed.clone());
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
    let header = Header::of(packed);
    let blocks = (header.format.to_string(), blocks_param(id, header, packed));
    for (name, param) in [(HEADER.to_owned(), header_param(id, header)), blocks] {
        let name = below(weight, &name);
        visitor.enter_module(&name, CONTAINER);
        visitor.visit_int(&param);
        visitor.exit_module(&name, CONTAINER);
    }
}

pub(super) fn map(mut weight: Weight, mapper: &mut impl ModuleMapper) -> Weight {
    match try_map(&weight, mapper) {
        Ok(None) => {}
        Ok(Some(loaded)) => weight.set_stored(&loaded),
        Err(error) => {
            // `map` has no error to return, and a panic would abort inside burn-store. Asking for
            // a tensor named after the cause fails the load with that cause in its message.
            offer(mapper, &format!("<{error}>"), lazy_bytes(weight.id(), 0, Vec::new));
        }
    }
    weight
}

fn try_map(weight: &Weight, mapper: &mut impl ModuleMapper) -> Result<Option<QTensor>> {
    let (id, Some(packed)) = (weight.id(), &weight.stored()) else { return Ok(None) };
    let own = Header::of(packed);
    let header = match offer(mapper, &below(weight, HEADER), header_param(id, own)) {
        Some(data) => Header::parse(&data, weight)?,
        None => own,
    };
    let name = below(weight, &header.format.to_string());
    let blocks = offer(mapper, &name, blocks_param(id, header, packed));
    blocks
        .map(|data| {
            QTensor::from_bytes(data.as_bytes(), header.dims, header.format, &packed.device())
        })
        .transpose()
}

/// The parameter's bytes, if the mapper touched or replaced it.
fn offer(mapper: &mut impl ModuleMapper, name: &str, param: Bytes) -> Option<TensorData> {
    mapper.enter_module(name, CONTAINER);
    let param = mapper.map_int(param);
    mapper.exit_module(name, CONTAINER);
    param.is_initialized().then(|| param.into_value().into_data())
}
