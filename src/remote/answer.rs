//! Checks a client's request against its tensors, and runs it.

use burn::backend::ir::{CustomOpIr, HandleContainer, HandleKind};
use burn::backend::ops::IntTensorOps;
use burn::backend::{DType, Dispatch, DispatchDevice, DispatchTensor, TensorData, TensorMetadata};
use burn::tensor::Device;
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::format::{Layout, SchemeLayout};

use super::room::{Guarded, check_room};
use crate::buffer::Buffer;
use crate::error::or_panic;
use crate::ops::remote::{Request, release_digest};
use crate::ops::{PackedMatrix, PackedOps, Part, read_positions};
use crate::tensor::check_device;
use crate::{Error, Packed, PackedTensor, Result};

pub type Served = Packed<Dispatch, Guarded>;
type Handle = HandleKind<Served>;

/// A refusal is a panic. Burn logs its reason, and ends the session of that client alone.
pub fn answer(handles: &mut HandleContainer<Handle>, op: &CustomOpIr, device: &DispatchDevice) {
    let [output] = &op.outputs[..] else { panic!("a request has one result") };
    let inputs =
        op.inputs.iter().map(|input| handles.get_handle(&input.id, &input.status)).collect();
    let result =
        Request::from_scalars(&op.scalars).and_then(|request| run(request, inputs, device));
    handles.register_handle(output.id, or_panic(result, "a request is refused"));
}

fn require(holds: bool, problem: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Remote(format!("a request {problem}"))) }
}

fn check_words(words: &DispatchTensor, layout: &Layout) -> Result<()> {
    let (needed, shape, dtype) = (layout.words(), words.shape(), words.dtype());
    match (&shape[..], dtype) == (&[needed][..], DType::U32) {
        true => check_device(&Device::new(words.device()), layout),
        false => Err(Error::Remote(format!(
            "a layout in {} needs {needed} words, and its buffer is {shape} of {dtype:?}",
            layout.format()
        ))),
    }
}

fn part(dtype: Option<DType>, layout: &Layout) -> Result<Part> {
    let exists = dtype.map_or(matches!(layout, Layout::Scheme(_)), |dtype| dtype.is_float());
    require(exists, "asks for what its layout cannot give")?;
    Ok(dtype.map_or(Part::Scales, |dtype| Part::Values(dtype.into())))
}

/// Each tensor comes with the count of values that it must have.
fn check_encoding(layout: &SchemeLayout, floats: &[(&DispatchTensor, usize)]) -> Result<()> {
    layout.check_new()?;
    let fits = |&(tensor, count): &(&DispatchTensor, _)| tensor.shape().num_elements() == count;
    require(floats.iter().all(fits), "to encode has other values than its layout")?;
    check_room(&layout.dims())
}

pub fn run(request: Request, inputs: Vec<Handle>, device: &DispatchDevice) -> Result<Handle> {
    use HandleKind::{Float, Int, Quantized};

    let count = |layout: &SchemeLayout| layout.dims().into_iter().fold(1, usize::saturating_mul);
    let mut inputs = inputs.into_iter();
    Ok(match (request, [(); 4].map(|()| inputs.next())) {
        (Request::Greet, [None, ..]) => {
            Int(Dispatch::int_from_data(TensorData::from([release_digest()]), device))
        }
        (Request::Hold(layout, measures), [Some(Int(words)), None, ..]) => {
            let layout = layout.checked()?;
            check_words(&words, &layout)?;
            let dims = layout.dims();
            let is_matrix = dims.len() >= 2 && dims[..dims.len() - 2].iter().all(|&len| len == 1);
            require(is_matrix, "to multiply has no matrix")?;
            let buffer = Buffer::new(words, layout);
            if let Some((matrix, measures)) =
                PackedMatrix::from(buffer.clone()).on_host().zip(measures)
            {
                matrix.take_measures(AnyIsa::selected(), &measures);
            }
            // No other kind of handle holds a layout.
            Quantized(PackedTensor { buffer })
        }
        (Request::Matmul(product), [Some(Float(input)), Some(Quantized(weight)), None, ..]) => {
            let (shape, layout) = (input.shape(), weight.buffer.layout());
            let len = product.lengths(layout.matrix()).0;
            require(shape.last() == Some(&len), "to multiply has an input that does not fit")?;
            check_room(&shape)?;
            check_room(&product.output_dims(&shape, layout))?;
            Float(PackedMatrix::from(weight.buffer).try_product(input, product)?)
        }
        (Request::Decode(layout, dtype), [Some(Int(words)), None, ..]) => {
            let layout = layout.checked()?;
            check_words(&words, &layout)?;
            check_room(&layout.dims())?;
            let part = part(dtype, &layout)?;
            Float(Dispatch::packed_decode(words, layout, part))
        }
        (Request::Rows(layout, dtype), [Some(Int(words)), Some(Int(indices)), None, ..]) => {
            let layout = layout.checked()?;
            check_words(&words, &layout)?;
            require(indices.rank() == 1 && !layout.dims().is_empty(), "for rows names none")?;
            check_room(&layout.dims_of_rows(indices.shape()[0]))?;
            read_positions::<Dispatch>(&indices, layout.dims()[0])?;
            let part = part(dtype, &layout)?;
            Float(Dispatch::packed_rows(words, layout, indices, part))
        }
        (Request::Global(layout), [Some(Int(words)), None, ..]) => {
            layout.check_view()?;
            check_words(&words, &layout.clone().into())?;
            Float(Dispatch::packed_global(words, layout))
        }
        (
            Request::Transfer(transfer),
            [Some(Int(out)), Some(Int(words)), Some(Int(list)), None],
        ) => {
            transfer.check(list.shape().num_elements())?;
            check_words(&words, &transfer.from.clone().into())?;
            check_words(&out, &transfer.to.clone().into())?;
            Int(Dispatch::packed_transfer(out, words, list, *transfer))
        }
        (Request::Encode(layout, tight), [Some(Float(values)), None, ..]) => {
            check_encoding(&layout, &[(&values, count(&layout))])?;
            Int(Dispatch::packed_encode(values, layout, tight))
        }
        (
            Request::EncodeGiven(layout),
            [Some(Float(values)), Some(Float(scales)), Some(Float(global)), None],
        ) => {
            check_encoding(
                &layout,
                &[(&values, count(&layout)), (&scales, layout.scales), (&global, 1)],
            )?;
            Int(Dispatch::packed_encode_given(values, layout, scales, global))
        }
        (
            Request::EncodeMoved(layout),
            [Some(Float(values)), Some(Float(scales)), Some(Float(global)), None],
        ) => {
            check_encoding(
                &layout,
                &[(&values, count(&layout)), (&scales, count(&layout)), (&global, 1)],
            )?;
            Int(Dispatch::packed_encode_moved(values, layout, scales, global))
        }
        _ => return Err(Error::Remote("a request has other tensors than it needs".to_owned())),
    })
}
