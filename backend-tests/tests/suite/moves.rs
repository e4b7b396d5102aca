//! Layout ops on the GPU against the CPU, at sizes that take several pieces.

use burn::backend::ops::{IntTensorOps, QTensorOps};
use burn::backend::{Dispatch, Slice, TensorMetadata, read_sync};
use burn::prelude::*;
use burn_quant::{Format, Packed, PackedTensor, QTensor};

use crate::kernels::{packed, uneven};

type B = Packed<Dispatch>;
type Quantized = PackedTensor<Dispatch>;

pub fn large_moves(gpu: &Device) {
    let select = |tensor: Quantized, positions: Vec<i32>| {
        let (len, device) = (positions.len(), tensor.device());
        B::q_select(tensor, 1, B::int_from_data(TensorData::new(positions, [len]), &device))
    };
    let columns = |range: std::ops::Range<usize>| [Slice::full(), Slice::from(range)];
    let ops: [&dyn Fn(Quantized, Quantized) -> Quantized; 7] = [
        &|a, _| B::q_slice(a, &columns(32..1056)),
        &|a, _| B::q_slice(a, &columns(3..1056)),
        &|a, _| B::q_flip(B::q_transpose(a), &[0, 1]),
        &|a, _| select(a, (512..1056).chain(0..512).collect()),
        &|a, _| B::q_cat(vec![a; 2], 1),
        &|a, b| B::q_cat(vec![a, b], 0),
        &|a, b| B::q_cat(vec![B::q_slice(a, &columns(0..1001)), b], 1),
    ];
    for name in ["Q4S:block=32", "Q8S", "Q2F:block=8x16:scale=f16:global=f32"] {
        let format: Format = name.parse().unwrap();
        let data = [1.0, 3.0]
            .map(|size| packed(&(uneven([1040, 1056], 1) * size), format).to_data().unwrap());
        for (index, op) in ops.iter().enumerate() {
            let [on_gpu, on_cpu] = [gpu, &Device::flex()].map(|device| {
                let [a, b] = data.clone().map(|data| B::q_from_data(data, device.as_dispatch()));
                read_sync(B::q_into_data(op(a, b))).unwrap()
            });
            assert!(on_gpu == on_cpu, "{name}, op {index}");
        }
    }
}

pub fn rows(gpu: &Device) {
    for name in ["Q4_K", "IQ2_XS", "F16", "NF4", "Q4S:block=32"] {
        let matrix = packed(&uneven([70, 256], 2), name.parse().unwrap());
        let on_gpu = matrix.clone().to_device(gpu);
        let parts = [0..16, 16..37, 37..70].map(|rows| {
            let (slice, expected) =
                (on_gpu.slice_rows(rows.clone()).unwrap(), matrix.slice_rows(rows).unwrap());
            assert_eq!(slice.dequantize().into_data(), expected.dequantize().into_data(), "{name}");
            assert_eq!(
                slice.clone().to_device(&Device::flex()).to_bytes(),
                expected.to_bytes(),
                "{name}"
            );
            slice
        });
        let joined = QTensor::cat(&parts).unwrap();
        assert_eq!((&joined.device(), joined.to_bytes()), (gpu, matrix.to_bytes()), "{name}");
    }
}
