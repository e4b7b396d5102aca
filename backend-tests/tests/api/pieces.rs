//! Every layout op against the plainest way to do it: decode all, apply the float op, and pack again.
//!
//! Pieces are made tiny, so these small tensors take many.

use burn::backend::ops::{FloatTensorOps, IntTensorOps, QTensorOps};
use burn::backend::quantization::{QuantScheme, QuantStore, QuantValue};
use burn::backend::{Flex, Slice, TensorData, TensorMetadata, read_sync};
use burn_flex::FlexTensor;
use burn_quant::testing::{Inside, PIECE_SIZE, Scaling, VALUES, layout_of};
use burn_quant::{Format, Packed, PackedTensor};
use fastrand::Rng;

type B = Packed<Flex>;
type Tensor = PackedTensor<Flex>;

const SCHEMES: [&str; 9] = [
    "Q4S:block=4",
    "Q4F:block=32:scale=f16",
    "Q2F:block=4x1:scale=ue8m0",
    "Q8F:block=2x8:scale=bf16",
    "E2M1:block=2x2x4:scale=ue4m3:global=f32",
    "E4M3:block=16:scale=f16:global=f32",
    "Q8S:block=1",
    "Q8S",
    "Q4F:scale=f16",
];

fn scheme(name: &str) -> QuantScheme {
    let Ok(Format::Scheme(scheme)) = name.parse() else { panic!("{name} is no scheme") };
    scheme
}

fn quantized(dims: &[usize], scheme: &QuantScheme, rng: &mut Rng) -> Tensor {
    PIECE_SIZE.set(96);
    let value = |_| (3.0 * rng.f32()).exp() * (rng.f32() - 0.5);
    let values: Vec<f32> = (0..dims.iter().product()).map(value).collect();
    let data = TensorData::new(values, dims.to_vec());
    B::quantize_dynamic(Flex::float_from_data(data, &Default::default()), scheme)
}

/// Whole blocks or not, lines long enough to be padded or not, and half of them transposed.
fn operand(name: &str, rng: &mut Rng) -> Tensor {
    let dims = [[2, 8, 64], [4, 4, 32], [3, 5, 11], [1, 3, 330], [2, 70, 8], [1, 1, 96]];
    let tensor = quantized(&dims[rng.usize(..dims.len())], &scheme(name), rng);
    let mut order = [0, 1, 2];
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    B::q_permute(tensor, &order)
}

fn indices(positions: Vec<usize>, dims: &[usize]) -> FlexTensor {
    let positions = Vec::from_iter(positions.into_iter().map(|position| position as i32));
    Flex::int_from_data(TensorData::new(positions, dims.to_vec()), &Default::default())
}

#[track_caller]
fn assert_same(actual: &Tensor, expected: &Tensor, what: &str) {
    assert_eq!(actual.layout(), expected.layout(), "{what}");
    assert!(actual.bytes() == expected.bytes(), "{what}");
}

#[track_caller]
fn assert_moved(
    actual: Tensor,
    tensor: &Tensor,
    what: &str,
    op: impl Fn(FlexTensor) -> FlexTensor,
) {
    let layout = layout_of(&actual.scheme(), &op(tensor.decode(VALUES)).shape());
    let expected = Scaling::Kept(tensor.global()).pack(layout, |part| op(tensor.decode(part)));
    assert_same(&actual, &expected, &format!("{what} of {:?}", tensor.layout()));
}

fn for_many_operands(seed: u64, check: impl Fn(Tensor, usize, &mut Rng)) {
    let rng = &mut Rng::with_seed(seed);
    for name in SCHEMES {
        for _ in 0..60 {
            check(operand(name, rng), rng.usize(..3), rng);
        }
    }
}

#[test]
fn slices_flips_and_repetitions_are_the_float_ops() {
    for_many_operands(1, |tensor, axis, rng| {
        let slice = |&len: &usize| {
            let start = [0, len / 2, rng.usize(..len)][rng.usize(..3)];
            let end = [len, rng.usize(start..=len)][rng.usize(..4) / 3];
            Slice::with_step(
                start as isize,
                Some(end as isize),
                [1, 1, 1, -1, 2, -3][rng.usize(..6)],
            )
        };
        let slices = Vec::from_iter(tensor.shape().iter().map(slice));
        let what = format!("{slices:?}");
        assert_moved(B::q_slice(tensor.clone(), &slices), &tensor, &what, |x| {
            Flex::float_slice(x, &slices)
        });

        let axes = Vec::from_iter((0..3).filter(|&other| other == axis || rng.bool()));
        assert_moved(B::q_flip(tensor.clone(), &axes), &tensor, "flip", |x| {
            Flex::float_flip(x, &axes)
        });
        assert_moved(B::q_repeat_dim(tensor.clone(), axis, 3), &tensor, "repeat", |x| {
            Flex::float_repeat_dim(x, axis, 3)
        });

        let own = tensor.shape();
        let dims = Vec::from_iter(
            [2].into_iter().chain(own.iter().map(|&len| if len == 1 { 5 } else { len })),
        );
        assert_moved(B::q_expand(tensor.clone(), dims.clone().into()), &tensor, "expand", |x| {
            Flex::float_expand(x, dims.clone().into())
        });
    });
}

#[test]
fn selections_and_gathers_are_the_float_ops() {
    for_many_operands(2, |tensor, axis, rng| {
        let mut dims = tensor.shape().to_vec();
        let (len, block) = (dims[axis], tensor.layout().axes[axis].block.min(dims[axis]));
        let scattered = Vec::from_iter((0..len + 3).map(|_| rng.usize(..len)));
        let blocks = (0..3).map(|_| rng.usize(..len / block) * block);
        for positions in [scattered, blocks.flat_map(|first| first..first + block).collect()] {
            let list = indices(positions.clone(), &[positions.len()]);
            let actual = B::q_select(tensor.clone(), axis, list.clone());
            assert_moved(actual, &tensor, "select", |x| Flex::float_select(x, axis, list.clone()));
        }
        dims[axis] = rng.usize(1..len + 4);
        let list = indices((0..dims.iter().product()).map(|_| rng.usize(..len)).collect(), &dims);
        assert_moved(B::q_gather(axis, tensor.clone(), list.clone()), &tensor, "gather", |x| {
            Flex::float_gather(axis, x, list.clone())
        });
    });
}

#[test]
fn reshapes_and_magnitudes_are_the_float_ops() {
    for_many_operands(3, |tensor, axis, rng| {
        let mut dims = tensor.shape().to_vec();
        rng.shuffle(&mut dims);
        if rng.bool() {
            let merged = dims.remove(axis);
            dims[rng.usize(..2)] *= merged;
        }
        if tensor.layout().reshaped(&dims).is_none() {
            let actual = B::q_reshape(tensor.clone(), dims.clone().into());
            assert_moved(actual, &tensor, "reshape", |x| {
                Flex::float_reshape(x, dims.clone().into())
            });
        }
        if matches!(tensor.scheme().value, QuantValue::Q2F | QuantValue::Q4F | QuantValue::Q8F) {
            let layout = layout_of(&tensor.scheme(), &tensor.shape());
            let expected = Scaling::Tight.pack(layout, |part| Flex::float_abs(tensor.decode(part)));
            assert_same(&B::q_abs(tensor.clone()), &expected, "abs");
        } else {
            assert_moved(B::q_abs(tensor.clone()), &tensor, "abs", Flex::float_abs);
        }
    });
}

#[test]
fn cat_is_the_float_op_whatever_the_other_schemes() {
    for_many_operands(4, |first, axis, rng| {
        let mut tensors = vec![first.clone()];
        for _ in 0..rng.usize(1..4) {
            let mut dims = first.shape().to_vec();
            dims[axis] = [0, 1, 8, dims[axis]][rng.usize(..4)];
            tensors.push(match rng.usize(..6) {
                0 => quantized(&dims, &scheme(SCHEMES[rng.usize(..SCHEMES.len())]), rng),
                1 | 2 => quantized(&dims, &first.scheme(), rng),
                _ => B::q_flip(first.clone(), &[axis]),
            });
        }
        let all = |of: &dyn Fn(&Tensor) -> FlexTensor, axis| {
            Flex::float_cat(tensors.iter().map(of).collect(), axis)
        };
        let scaling = match tensors.iter().all(|one| one.layout().spec() == first.layout().spec()) {
            true => Scaling::Kept(Flex::float_max(all(&Inside::global, 0))),
            false => Scaling::Tight,
        };
        let layout = layout_of(&first.scheme(), &all(&|one| one.decode(VALUES), axis).shape());
        let expected = scaling.pack(layout, |part| all(&|one| one.decode(part), axis));
        let what = format!("{axis} of {:#?}", Vec::from_iter(tensors.iter().map(Inside::layout)));
        assert_same(&B::q_cat(tensors.clone(), axis), &expected, &what);
    });
}

#[test]
fn a_value_that_is_not_finite_in_any_piece_spoils_a_shared_scale() {
    let (rng, scheme) = (&mut Rng::with_seed(5), scheme("Q8S"));
    let nan = Flex::float_from_data(TensorData::full([1, 64], f32::NAN), &Default::default());
    let parts = [quantized(&[9, 64], &scheme, rng), B::quantize_dynamic(nan, &scheme)];
    assert!(B::q_cat(parts.to_vec(), 0).decode(VALUES).into_data().iter::<f32>().all(f32::is_nan));
}

/// These are several parts of the copy kernel, and several of its squares.
#[test]
fn large_tensors_move_and_are_stored_as_burn_stores_them() {
    let rng = &mut Rng::with_seed(6);
    let stores = [
        QuantStore::Native,
        QuantStore::PackedU32(0),
        QuantStore::PackedU32(1),
        QuantStore::PackedNative(1),
    ];
    for (name, store) in SCHEMES.into_iter().zip(stores.into_iter().cycle()) {
        let dims = [[2, 192, 352], [1, 333, 205]][rng.usize(..2)];
        let plain = quantized(&dims, &scheme(name).with_store(store), rng);
        for tensor in [B::q_swap_dims(plain.clone(), 1, 2), plain] {
            let data = read_sync(B::q_into_data(tensor.clone())).unwrap();
            let read_back = B::q_from_data(data, &Default::default());
            assert_moved(read_back, &tensor, "data", |x| x);
            let twice = B::q_repeat_dim(tensor.clone(), 0, 2);
            assert_moved(twice, &tensor, "repeat", |x| Flex::float_repeat_dim(x, 0, 2));
        }
    }
}
