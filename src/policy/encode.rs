//! Packs a layer's values, and measures what that loses.

use core::ops::Range;

use burn::tensor::{Device, Int, Tensor, TensorData};
use burn_quant_kernels::calibration::{ErrorSum, Errors, Guide, LayerStatistics};

use crate::device::to_member;
use crate::nn::{Role, without_tensor_scale};
use crate::ops::{as_f32, packed_words};
use crate::tensor::floats;
use crate::tensor::{check_device, to_host};
use crate::{Format, QTensor, Result};

/// The values that are decoded at once to measure an error.
pub const MEASURED: usize = 1 << 20;

/// [`quantize`] or [`quantize_blocks`].
pub type Packer =
    fn(Tensor<2>, Format, Role, Option<&LayerStatistics>) -> Result<(QTensor, Errors)>;

/// As [`Role::quantize`], under any statistics.
pub fn quantize(
    values: Tensor<2>,
    format: Format,
    role: Role,
    statistics: Option<&LayerStatistics>,
) -> Result<(QTensor, Errors)> {
    let (values, scale) = without_tensor_scale(values, format);
    let (packed, errors) = quantize_blocks(values, format, role, statistics)?;
    Ok((packed.with_scale(scale)?, errors))
}

/// As [`Role::quantize_blocks`], under any statistics.
pub fn quantize_blocks(
    values: Tensor<2>,
    format: Format,
    role: Role,
    statistics: Option<&LayerStatistics>,
) -> Result<(QTensor, Errors)> {
    let Some(statistics) = statistics else {
        let packed = role.quantize_blocks(values.clone(), format)?;
        let errors = Errors::of_weights(relative_error(&values, &packed));
        return Ok((packed, errors));
    };
    quantize_guided(values, format, role, &Guide::new(statistics)?)
}

/// The same, for a format that [it helps](Guide::helps).
pub fn quantize_guided(
    values: Tensor<2>,
    format: Format,
    role: Role,
    guide: &Guide<'_>,
) -> Result<(QTensor, Errors)> {
    let (layout, turned, device) =
        (role.layout(format, values.dims())?, role.turns(format), values.device());
    check_device(&device, &layout)?;
    let values = to_host(to_member(values));
    let rows =
        |rows: Range<usize>| Ok(as_f32(&values.narrow(0, rows.start, rows.len())).into_owned());
    let mut errors = Errors::of_weights(0.0);
    let words = packed_words(layout.words(), |buffer| {
        guide.encode((&layout, turned, role.taps()), &rows, buffer).map(|found| errors = found)
    })?;
    let dims = layout.matrix();
    let packed = QTensor::from_words(words, layout, dims, &device)?;
    Ok((if turned { packed.transpose()? } else { packed }, errors))
}

pub fn indices(rows: impl Iterator<Item = usize>, device: &Device) -> Tensor<1, Int> {
    let rows: Vec<_> = rows.map(|row| row as i32).collect();
    let len = rows.len();
    Tensor::from_data(TensorData::new(rows, [len]), device)
}

/// The squared error of `packed` over the square of `values`, from a few rows at a time.
pub fn relative_error(values: &Tensor<2>, packed: &QTensor) -> f64 {
    let ([rows, cols], mut sum) = (packed.dims(), ErrorSum::default());
    let at_once = MEASURED.div_ceil(cols.max(1));
    for first in (0..rows).step_by(at_once).filter(|_| cols > 0) {
        let len = at_once.min(rows - first);
        let decoded = packed
            .select_rows(indices(first..first + len, &packed.device()))
            .expect("the rows exist");
        sum.add(&floats(values.clone().narrow(0, first, len)), &floats(decoded));
    }
    sum.relative()
}
