//! The operations on a server's device. Each is sent, and none is waited for.

mod request;

use std::sync::{Mutex, PoisonError};

use burn::backend::ir::{CustomOpIr, TensorIr};
use burn::backend::ops::IntTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{DType, Remote, Shape, TensorMetadata, read_sync};
use burn_quant_kernels::cpu::Measures;
use burn_quant_kernels::format::scheme::Transfer;
use burn_quant_kernels::format::{Layout, Memo, Product, SchemeLayout};
use burn_remote::{CustomOpClient, RemoteDevice};

use self::request::RELEASE;
pub use self::request::{OP, Request, release_digest};
use super::{PackedOps, Part};
use crate::{Error, Result};

/// A server's tensor of any kind.
type Handle = FloatTensor<Remote>;

/// The servers that are known to answer requests, each with what errors call it.
static GREETED: Mutex<Vec<(RemoteDevice, String)>> = Mutex::new(Vec::new());

fn send(
    server: &RemoteDevice,
    request: &Request,
    inputs: Vec<Handle>,
    (shape, dtype): (Shape, DType),
) -> Handle {
    let (client, inputs) =
        (CustomOpClient::new(server), Vec::from_iter(inputs.into_iter().map(Handle::into_ir)));
    let output = TensorIr::uninit(client.create_empty_handle(), shape, dtype);
    client
        .register(CustomOpIr::with_scalars(OP, &inputs, &[output], request.to_scalars()))
        .remove(0)
}

fn ask(request: Request, inputs: Vec<Handle>, shape: impl Into<Shape>, dtype: DType) -> Handle {
    send(&inputs[0].device(), &request, inputs, (shape.into(), dtype))
}

fn known_name(server: &RemoteDevice) -> Option<String> {
    let greeted = GREETED.lock().unwrap_or_else(PoisonError::into_inner);
    greeted.iter().find(|(known, _)| known == server).map(|(_, name)| name.clone())
}

pub fn name_of(server: &RemoteDevice) -> String {
    known_name(server).unwrap_or_else(|| format!("{server:?}"))
}

/// Finds out, once, whether a server is this release's.
pub fn greet(server: &RemoteDevice, name: impl FnOnce() -> String) -> Result<()> {
    if known_name(server).is_some() {
        return Ok(());
    }
    let (answer, name) =
        (send(server, &Request::Greet, Vec::new(), ([1].into(), DType::U32)), name());
    // Any other server ends the session.
    let answer = read_sync(Remote::int_into_data(answer));
    if !answer.is_ok_and(|answer| answer.iter::<u32>().eq([release_digest()])) {
        return Err(Error::Remote(format!("{name} has gone, or is not of burn-quant {RELEASE}")));
    }
    GREETED.lock().unwrap_or_else(PoisonError::into_inner).push((server.clone(), name));
    Ok(())
}

/// The server's weight for these words, which lasts as long as the memo. The first call may give it `measures`.
pub fn held(words: Handle, layout: &Layout, memo: &Memo, measures: Option<&Measures>) -> Handle {
    let hold = || {
        ask(Request::Hold(layout.clone().into(), measures.cloned()), vec![words], [1], DType::U32)
    };
    Handle::clone(&memo.get(layout, false, hold))
}

fn value_type(part: Part) -> Option<DType> {
    (part != Part::Scales).then(|| part.dtype())
}

fn encoded(layout: &SchemeLayout, request: Request, inputs: Vec<Handle>) -> Handle {
    ask(request, inputs, [layout.words()], DType::U32)
}

impl PackedOps for Remote {
    fn packed_decode(words: Handle, layout: Layout, part: Part) -> Handle {
        let dims = layout.dims();
        ask(Request::Decode(layout.into(), value_type(part)), vec![words], dims, part.dtype())
    }

    fn packed_rows(words: Handle, layout: Layout, indices: Handle, part: Part) -> Handle {
        let dims = layout.dims_of_rows(indices.shape()[0]);
        ask(
            Request::Rows(layout.into(), value_type(part)),
            vec![words, indices],
            dims,
            part.dtype(),
        )
    }

    fn packed_global(words: Handle, layout: SchemeLayout) -> Handle {
        ask(Request::Global(layout), vec![words], [1], DType::F32)
    }

    fn packed_matmul(
        input: Handle,
        words: Handle,
        layout: Layout,
        memo: Memo,
        product: Product,
    ) -> Handle {
        let (dims, dtype) = (product.output_dims(&input.shape(), &layout), input.dtype());
        ask(Request::Matmul(product), vec![input, held(words, &layout, &memo, None)], dims, dtype)
    }

    fn packed_through(
        output: Handle,
        _: Handle,
        _: Handle,
        _: Handle,
        _: Layout,
        _: Option<usize>,
    ) -> Handle {
        output
    }

    fn packed_transfer(out: Handle, words: Handle, list: Handle, transfer: Transfer) -> Handle {
        let shape = out.shape();
        ask(Request::Transfer(transfer.into()), vec![out, words, list], shape, DType::U32)
    }

    fn packed_encode(values: Handle, layout: SchemeLayout, tight: bool) -> Handle {
        encoded(&layout, Request::Encode(layout.clone(), tight), vec![values])
    }

    fn packed_encode_given(
        values: Handle,
        layout: SchemeLayout,
        scales: Handle,
        global: Handle,
    ) -> Handle {
        encoded(&layout, Request::EncodeGiven(layout.clone()), vec![values, scales, global])
    }

    fn packed_encode_moved(
        values: Handle,
        layout: SchemeLayout,
        scales: Handle,
        global: Handle,
    ) -> Handle {
        encoded(&layout, Request::EncodeMoved(layout.clone()), vec![values, scales, global])
    }
}
