//! What the shared suite leaves to each backend: the memory of layout ops, and the words of refusals.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::ops::{IntTensorOps, QTensorOps};
use burn::backend::quantization::{QuantScheme, QuantStore, QuantizationParametersPrimitive};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Flex, Slice, TensorData, TensorPrimitive, read_sync};
use burn_quant::{Format, Packed, PackedTensor};

use crate::support::{allocations, uneven};

type B = Packed<Flex>;
type Tensor = PackedTensor<Flex>;

fn scheme(name: &str) -> QuantScheme {
    let Ok(Format::Scheme(scheme)) = name.parse() else { panic!("{name} is no scheme") };
    scheme
}

fn floats<const D: usize>(dims: [usize; D]) -> FloatTensor<B> {
    uneven(dims, 1).try_into_primitive::<Flex>().unwrap()
}

fn quantized<const D: usize>(dims: [usize; D], name: &str) -> Tensor {
    B::quantize_dynamic(floats(dims), &scheme(name))
}

fn positions(all: Vec<i32>) -> burn::backend::tensor::IntTensor<B> {
    let len = all.len();
    B::int_from_data(TensorData::new(all, [len]), &Default::default())
}

#[test]
fn whole_blocks_move_within_twice_the_memory_of_the_result() {
    for name in
        ["Q4S:block=32", "Q4F:block=32x1:scale=f16", "E2M1:block=16:scale=ue4m3:global=f32", "Q8S"]
    {
        let tensor = quantized([2048, 2048], name);
        for axis in [0, 1] {
            let mut half = [Slice::full(); 2];
            half[axis] = Slice::from(1024..2048);
            let ops: [&(dyn Fn(Tensor) -> Tensor + Sync); 6] = [
                &|x| B::q_slice(x, &half),
                &|x| B::q_select(x, axis, positions((1024..2048).chain(0..512).collect())),
                &|x| B::q_flip(x, &[axis]),
                &|x| B::q_cat(vec![x; 2], axis),
                &|x| B::q_repeat_dim(x, axis, 2),
                &|x| B::q_expand(x, [2, 2048, 2048].into()),
            ];
            for (index, op) in ops.into_iter().enumerate() {
                let mut bytes = 0;
                let peak = allocations(|| bytes = op(tensor.clone()).size_in_bytes()).bytes_max;
                assert!(
                    peak <= 2 * bytes as u64,
                    "{name}, op {index} along {axis}: {peak} for {bytes}"
                );
            }
        }
    }
}

#[test]
fn the_data_of_a_transposed_tensor_takes_at_most_twice_its_size() {
    let tensor = quantized([4096, 2048], "Q4S:block=32");
    let work = || drop(read_sync(B::q_into_data(B::q_transpose(tensor.clone()))));
    assert!(allocations(work).bytes_max <= 2 * tensor.size_in_bytes() as u64);
}

#[test]
fn regrouping_never_holds_the_tensor_in_float() {
    let tensor = quantized([4096, 2048], "Q4S:block=32");
    let ops: [&(dyn Fn(Tensor) -> Tensor + Sync); 2] =
        [&|x| B::q_slice(x, &[Slice::full(), Slice::from(1..2048)]), &|x| {
            B::q_reshape(B::q_transpose(x), [4096, 2048].into())
        }];
    for op in ops {
        let peak = allocations(|| drop(op(tensor.clone()))).bytes_max;
        assert!(peak < 4 * 4096 * 2048 * 3 / 4, "{peak}");
    }
}

#[track_caller]
fn assert_panics<T>(words: &[&str], op: impl FnOnce() -> T) {
    let payload = catch_unwind(AssertUnwindSafe(op)).err().expect("it should be refused");
    let text = payload.downcast_ref::<String>().unwrap().to_lowercase();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} should have {words:?}");
}

#[test]
fn the_backend_names_the_cause_of_a_refusal() {
    let given = |name: &str, scales| {
        let parameters = QuantizationParametersPrimitive { scales, global: None };
        B::quantize(floats([3, 8]), &scheme(name), parameters)
    };
    let huge = |len| (uneven([len], 1) * 1e12).try_into_primitive::<Flex>().unwrap();
    assert_panics(&["f16"], || B::quantize_dynamic(huge(4), &scheme("Q8S:scale=f16")));
    assert_panics(&["f16"], || given("Q8S:scale=f16", huge(1)));
    assert_panics(&["6 scales", "7"], || given("Q8S:block=4", floats([7])));
    assert_panics(&["global"], || given("Q8S:block=4:scale=f16:global=f32", floats([6])));
    assert_panics(&["packed axis", "rank"], || quantized([4, 4], "Q8S:store=u32@2"));

    let native = scheme("Q4F").with_store(QuantStore::Native);
    let data = TensorData::quantized(vec![1i8, 100], [2], native, &[1.0], None);
    assert_panics(&["100", "q4f"], || B::q_from_data(data, &Default::default()));

    let weight = quantized([16, 4], "Q8S");
    let (input, packed) =
        (TensorPrimitive::Float(floats([2, 12])), TensorPrimitive::QFloat(weight.clone()));
    assert_panics(&["12", "16"], || B::q_matmul(input, packed));
    assert_panics(&["index 16"], || B::q_select(weight.clone(), 0, positions(vec![3, 16])));
    assert_panics(&["[2, 5]", "axis 0"], || B::q_cat(vec![weight, quantized([2, 5], "Q8S")], 0));
}
