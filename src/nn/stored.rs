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

pub const HEADER_BYTES: usize = 128;
const MAGIC: &str = "burn-quant";
const CONTAINER: &str = "Struct:QTensor";

type Bytes = Param<Tensor<1, Int>>;

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub format: Format,
    pub dims: [usize; 2],
    pub scale: f32,
    /// Whether an adapter's alpha is saved too. A load cannot ask for a tensor that may be absent.
    pub has_alpha: bool,
}

impl Header {
    fn of(weight: &Weight, packed: &QTensor) -> Self {
        let (format, dims, scale) = (packed.format(), packed.dims(), packed.scale());
        Self { format, dims, scale, has_alpha: weight.adapter.is_some() }
    }

    /// In version 1 wherever that can say it all, so that older releases read it.
    fn to_bytes(self) -> Vec<u8> {
        let Self { format, dims: [rows, cols], scale, has_alpha } = self;
        let text = match scale == 1.0 && !has_alpha {
            true => format!("{MAGIC} 1 {format} {rows} {cols}"),
            false => format!("{MAGIC} 2 {format} {rows} {cols} {scale:e} {has_alpha}"),
        };
        format!("{text:HEADER_BYTES$}").into_bytes()
    }

    pub fn starts(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC.as_bytes())
    }

    pub fn read(bytes: &[u8]) -> Result<Self> {
        let refuse = |problem: String| Err(Error::Checkpoint(problem));
        let text = String::from_utf8_lossy(bytes);
        let words: Vec<_> = text.split_ascii_whitespace().collect();
        let [format, rows, cols, scale, has_alpha] = match words[..] {
            [MAGIC, "1", format, rows, cols] => [format, rows, cols, "1", "false"],
            [MAGIC, "2", format, rows, cols, scale, has_alpha] => {
                [format, rows, cols, scale, has_alpha]
            }
            [MAGIC, version, ..] if !["1", "2"].contains(&version) => {
                return refuse(format!(
                    "it has version {version:?}, and this release reads 1 and 2"
                ));
            }
            _ => return refuse("the format header is damaged".to_owned()),
        };
        match (rows.parse(), cols.parse(), scale.parse(), has_alpha.parse()) {
            (Ok(rows), Ok(cols), Ok(scale), Ok(has_alpha)) if f32::is_finite(scale) => {
                Ok(Self { format: format.parse()?, dims: [rows, cols], scale, has_alpha })
            }
            _ => refuse("the shape or the scale in the format header is damaged".to_owned()),
        }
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

/// A packed weight that a store has, and that a load is to put in a layer.
#[derive(Clone, Copy, Debug)]
pub struct Awaited {
    pub header: Header,
    pub role: Role,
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

/// Host bytes that are only made if someone reads them, which most mappers never do.
pub(super) fn lazy_bytes(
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
        Ok(Some(loaded)) => weight.set_stored(&loaded),
        Err(error) => fail(mapper, &error),
    }
    (Weight { awaited: None, ..weight }, has_alpha)
}

/// `map` has no error to return, and a panic would abort inside burn-store. Asking for a tensor
/// named after the cause fails the load with that cause in its message.
pub(super) fn fail(mapper: &mut impl ModuleMapper, error: &Error) {
    offer(mapper, &format!("<{error}>"), lazy_bytes(ParamId::new(), 0, Vec::new));
}

fn try_map(
    weight: &Weight,
    mapper: &mut impl ModuleMapper,
    has_alpha: &mut bool,
) -> Result<Option<QTensor>> {
    let (id, packed) = (weight.id(), weight.stored().filter(|_| weight.awaited.is_none()));
    let own = weight.awaited.or_else(|| Some(Header::of(weight, packed.as_ref()?)));
    let Some(own) = own.map(|own| Header { has_alpha: false, ..own }) else { return Ok(None) };
    let header = match offer(mapper, &below(weight, HEADER), header_param(id, own)) {
        Some(data) => Header::parse(&data, weight)?,
        None => own,
    };
    *has_alpha = header.has_alpha;
    let name = weight.blocks_name(header.format);
    let blocks = offer(mapper, &name, blocks_param(id, header, packed.as_ref()));
    blocks
        .map(|data| {
            QTensor::from_bytes(data.as_bytes(), header.dims, header.format, &weight.device())?
                .with_scale(header.scale)
        })
        .transpose()
}

/// The parameter's bytes, if the mapper touched or replaced it.
pub(super) fn offer(
    mapper: &mut impl ModuleMapper,
    name: &str,
    param: Bytes,
) -> Option<TensorData> {
    mapper.enter_module(name, CONTAINER);
    let param = mapper.map_int(param);
    mapper.exit_module(name, CONTAINER);
    param.is_initialized().then(|| param.into_value().into_data())
}
