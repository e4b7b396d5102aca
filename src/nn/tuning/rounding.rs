//! The codes of a weight whose floats are being trained.

use std::sync::{Arc, OnceLock};

use burn::module::{ModuleMapper, ModuleVisitor, ParamId};
use burn::tensor::Tensor;

use crate::nn::Role;
use crate::nn::bytes::{Bytes, CONTAINER, fail, lazy_bytes, map_bytes};
use crate::tensor::floats;
use crate::{Error, Format, QTensor, Result};

/// The changes of the floats after which the scales are looked at again.
const CHECK_EVERY: u32 = 16;
/// They are searched again once the error is so many times what their search left, or the floats so many times their codes.
const WORN: f32 = 1.5;
const VERSION: u32 = 1;
/// The version, the three numbers of [`Codes`], and the scale of the whole tensor.
type Head = [[u8; 4]; 5];

#[derive(Clone, Debug)]
struct Codes {
    /// Outside autodiff.
    packed: QTensor,
    /// Of the floats that they are for.
    digest: u32,
    /// The changes since the scales were looked at.
    age: u32,
    /// The relative squared error that the last search left. It is infinite for scales that stay until the floats outgrow them.
    error: f32,
}

#[derive(Clone, Debug)]
pub struct Rounding {
    pub format: Format,
    id: ParamId,
    last: Codes,
    /// Made at the first use after a mapper, which may have changed the floats.
    current: Arc<OnceLock<Codes>>,
}

fn digest(values: &[f32]) -> u32 {
    crc32fast::hash(bytemuck::cast_slice(values))
}

fn error(values: &[f32], packed: &QTensor) -> f32 {
    let mut sum = burn_quant_kernels::calibration::ErrorSum::default();
    sum.add(values, &floats(packed.dequantize()));
    sum.relative() as f32
}

/// As [`Codes::error`], after a plain search.
fn searched_error(values: &[f32], packed: &QTensor) -> f32 {
    // Floats drift to make up for a trellis code's path, and a new path would expose that.
    if matches!(packed.format(), Format::Trellis(_)) {
        f32::INFINITY
    } else {
        error(values, packed)
    }
}

fn is_worn(values: &[f32], packed: &QTensor, last_error: f32) -> bool {
    if last_error.is_finite() {
        return error(values, packed) > WORN * last_error;
    }
    let size = |values: &[f32]| values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
    let [own, held] = [size(values), size(&floats(packed.dequantize()))];
    own.max(held) > f64::from(WORN) * own.min(held)
}

impl Rounding {
    /// Starts from the codes of `rows`. Unless a plain search made them, a new one could only do worse.
    pub fn new(
        (format, id): (Format, ParamId),
        packed: QTensor,
        rows: Tensor<2>,
        is_plain: bool,
    ) -> Self {
        let (packed, values) = (packed.map_words(Tensor::without_autodiff), floats(rows));
        let error = if is_plain { searched_error(&values, &packed) } else { f32::INFINITY };
        let last = Codes { packed, digest: digest(&values), age: 0, error };
        Self { format, id: ParamId::from(id.val().rotate_left(1)), last, current: Arc::default() }
    }

    /// The codes for the floats that `rows` gives, with a row for each output.
    pub fn codes(&self, role: Role, rows: impl FnOnce() -> Tensor<2>) -> Result<&QTensor> {
        if let Some(codes) = self.current.get() {
            return Ok(&codes.packed);
        }
        let codes = self.next(role, rows().without_autodiff())?;
        Ok(&self.current.get_or_init(|| codes).packed)
    }

    fn next(&self, role: Role, rows: Tensor<2>) -> Result<Codes> {
        let (last, values) = (&self.last, floats(rows.clone()));
        let (digest, age) = (digest(&values), (last.age + 1) % CHECK_EVERY);
        if digest == last.digest {
            return Ok(last.clone());
        }
        if !last.packed.keeps_scales() {
            return Ok(Codes { packed: role.quantize(rows, self.format)?, digest, ..*last });
        }
        let packed = last.packed.rounded_again(&values)?;
        if age > 0 || !is_worn(&values, &packed, last.error) {
            return Ok(Codes { packed, digest, age, ..*last });
        }
        let packed = role.quantize(rows, self.format)?;
        Ok(Codes { error: searched_error(&values, &packed), packed, digest, age })
    }

    fn newest(&self) -> &Codes {
        self.current.get().unwrap_or(&self.last)
    }

    /// For floats that may have changed, or moved.
    pub fn renewed(&self, map: impl FnOnce(QTensor) -> QTensor) -> Self {
        let packed = map(self.newest().packed.clone()).map_words(Tensor::without_autodiff);
        Self { last: Codes { packed, ..*self.newest() }, current: Arc::default(), ..*self }
    }

    /// What a run needs to go on as it would have. Other codes follow from the floats alone.
    fn saved(&self) -> Option<Bytes> {
        let Codes { packed, digest, age, error } = self.newest().clone();
        let len =
            size_of::<Head>() + Role::Rows.layout(self.format, packed.dims()).ok()?.file_bytes();
        let head: Head =
            [VERSION, digest, age, error.to_bits(), packed.scale().to_bits()].map(u32::to_le_bytes);
        packed.keeps_scales().then(|| {
            lazy_bytes(self.id, len, move || [head.as_flattened(), &packed.to_bytes()].concat())
        })
    }

    fn read(&self, bytes: &[u8]) -> Result<Codes> {
        let (own, damaged) = (&self.last.packed, || {
            Error::Checkpoint("its codes are damaged, or of a later release".to_owned())
        });
        let (head, blocks) = bytes.split_at_checked(size_of::<Head>()).ok_or_else(damaged)?;
        let head = bytemuck::pod_read_unaligned::<Head>(head).map(u32::from_le_bytes);
        let [VERSION, digest, age @ ..CHECK_EVERY, error, scale] = head else {
            return Err(damaged());
        };
        let packed = QTensor::from_bytes(blocks, own.dims(), self.format, &own.device())?;
        Ok(Codes {
            packed: packed.with_scale(f32::from_bits(scale))?,
            digest,
            age,
            error: f32::from_bits(error),
        })
    }

    pub fn visit(&self, visitor: &mut impl ModuleVisitor) {
        let (name, Some(param)) = (self.format.to_string(), self.saved()) else { return };
        visitor.enter_module(&name, CONTAINER);
        visitor.visit_int(&param);
        visitor.exit_module(&name, CONTAINER);
    }

    pub fn map(&self, mapper: &mut impl ModuleMapper) -> Self {
        let mut own = self.renewed(|packed| packed);
        let data = own.saved().and_then(|param| map_bytes(mapper, &self.format.to_string(), param));
        match data.map(|data| own.read(data.as_bytes())) {
            Some(Ok(codes)) => own.last = codes,
            Some(Err(error)) => fail(mapper, &error),
            None => {}
        }
        own
    }
}
