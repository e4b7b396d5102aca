//! The operations on the CubeCL GPU backend.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{FloatDType, IntDType, read_sync};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_quant_kernels::format::scheme::Transfer;
use burn_quant_kernels::format::{Layout, Memo, Product, SchemeLayout};

use super::{PackedOps, Part};
use crate::buffer::Buffer;
use crate::cube::{self, Scales};
use crate::{Error, Result};

const _: () = assert!(
    !burn_cubecl::FUSED || cfg!(feature = "fusion"),
    "Burn's `fusion` feature is on, so burn-quant needs its own `fusion` feature too"
);

/// Refuses a card whose kernels cannot be compiled here, which would otherwise show only when a result is read.
pub fn check_toolkit(device: &CubeDevice) -> Result<()> {
    static IS_FOUND: AtomicBool = AtomicBool::new(false);
    let client = device.client();
    if IS_FOUND.load(Relaxed) || !cube::needs_libdevice(&client) || !cube::can_wait(&client) {
        return Ok(());
    }
    let one = CubeBackend::float_ones([1].into(), device, FloatDType::F32);
    read_sync(CubeBackend::float_into_data(CubeBackend::float_exp(one))).map_err(|cause| {
        Error::Device(format!(
            "{device:?} cannot run a kernel, for which the `cuda` feature needs the CUDA toolkit's libdevice: {cause}"
        ))
    })?;
    IS_FOUND.store(true, Relaxed);
    Ok(())
}

/// Refuses a tensor that one buffer of the device cannot hold, or that kernels cannot index.
pub fn check_buffer(device: &CubeDevice, layout: &Layout) -> Result<()> {
    let (needed, limit) =
        (4 * layout.words() as u64, device.client().properties().memory.max_page_size);
    let [rows, cols] = layout.matrix();
    let problem = match rows as u64 * cols as u64 {
        _ if needed > limit => {
            format!("takes {needed} bytes, and a buffer of {device:?} holds {limit}")
        }
        values if values >= 1 << 31 => {
            format!("has {values} values, and a GPU kernel reaches {}", (1u64 << 31) - 1)
        }
        _ => return check_toolkit(device),
    };
    Err(Error::Device(format!("a {} tensor of {rows} x {cols} {problem}", layout.format())))
}

fn as_f32(tensor: CubeTensor) -> CubeTensor {
    CubeBackend::float_cast(tensor, FloatDType::F32)
}

fn value_type(part: Part) -> Option<burn::tensor::DType> {
    (part != Part::Scales).then(|| part.dtype())
}

impl PackedOps for CubeBackend {
    fn packed_decode(words: CubeTensor, layout: Layout, part: Part) -> CubeTensor {
        cube::decode(&Buffer::new(words, layout), None, value_type(part))
    }

    fn packed_rows(
        words: CubeTensor,
        layout: Layout,
        indices: CubeTensor,
        part: Part,
    ) -> CubeTensor {
        let indices = Self::int_cast(indices, IntDType::I32);
        cube::decode(&Buffer::new(words, layout), Some(&indices), value_type(part))
    }

    fn packed_global(words: CubeTensor, layout: SchemeLayout) -> CubeTensor {
        cube::global_scale(&words, &layout)
    }

    fn packed_through(
        output: CubeTensor,
        _: CubeTensor,
        _: CubeTensor,
        _: CubeTensor,
        _: Layout,
        _: Option<usize>,
    ) -> CubeTensor {
        output
    }

    fn packed_matmul(
        input: CubeTensor,
        words: CubeTensor,
        layout: Layout,
        memo: Memo,
        product: Product,
    ) -> CubeTensor {
        cube::matmul(input, &Buffer::new(words, layout).with_memo(memo), product)
    }

    fn packed_transfer(
        out: CubeTensor,
        words: CubeTensor,
        list: CubeTensor,
        transfer: Transfer,
    ) -> CubeTensor {
        let list = match transfer.listed_len() {
            Some(_) => Self::int_cast(list, IntDType::I32),
            None => list,
        };
        cube::transfer(&transfer, &list, &words, out)
    }

    fn packed_encode(values: CubeTensor, layout: SchemeLayout, tight: bool) -> CubeTensor {
        cube::encode(as_f32(values), &layout, if tight { Scales::Tight } else { Scales::Dynamic })
    }

    fn packed_encode_given(
        values: CubeTensor,
        layout: SchemeLayout,
        scales: CubeTensor,
        global: CubeTensor,
    ) -> CubeTensor {
        cube::encode(as_f32(values), &layout, Scales::Given(as_f32(scales), as_f32(global)))
    }

    fn packed_encode_moved(
        values: CubeTensor,
        layout: SchemeLayout,
        scales: CubeTensor,
        global: CubeTensor,
    ) -> CubeTensor {
        cube::encode(as_f32(values), &layout, Scales::Kept(as_f32(scales), as_f32(global)))
    }
}
