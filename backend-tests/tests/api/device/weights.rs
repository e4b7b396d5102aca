//! What ops do with a float tensor that is packed.

use burn::tensor::{DType, s};
use burn_quant::{QEmbedding, QLinear};

use super::*;
use crate::support::{formats, open, values};

fn every_encoded_format() -> impl Iterator<Item = Format> {
    let others = [
        "NF4",
        "FP4:double",
        "FP8",
        "Q4S:block=32",
        "Q8S",
        "E2M1:block=16x1:scale=ue4m3:global=f32",
    ];
    formats().chain(others.map(|name| name.parse().unwrap()))
}

#[test]
fn every_kind_of_weight_holds_every_format() {
    for format in every_encoded_format() {
        let mut model = packed(Stock::new(&device()), format, Compute::Exact);
        assert_eq!(formats_of(&model), [Some(format); 5]);
        let expected = decoded(&model).run();
        assert_close(model.run(), expected.clone(), EXACT, format);
        model.set_compute(Compute::Int8);
        assert_close(model.run(), expected, 4.0 * INT8, format);
    }
}

#[test]
fn formats_that_can_only_be_read_stay_packed_too() {
    let file = open("every-type.gguf");
    for entry in file.tensors().iter().filter(|entry| entry.shape.len() == 2) {
        let Ok(weight) = file.read_packed(&entry.name, &device()) else { continue };
        let layer = nn::Linear::from(
            QLinear::from_packed(weight.clone(), None).unwrap().with_compute(Compute::Exact),
        );
        let table = nn::Embedding::from(QEmbedding::from_packed(weight.clone()));
        assert_eq!(formats_of(&(layer.clone(), table.clone())), [Some(weight.format()); 2]);
        let run = |layer: &nn::Linear, table: &nn::Embedding| {
            layer.forward(table.forward(Tensor::from_data([[1, 0]], &table.weight.device())))
        };
        assert_close(
            run(&layer, &table),
            run(&decoded(&layer), &decoded(&table)),
            EXACT,
            &entry.name,
        );
        let columns = |table: nn::Embedding| {
            let indices = Tensor::from_data([33, 0, 255], &table.weight.device());
            values(table.weight.val().select(1, indices))
        };
        assert_eq!(columns(table.clone()), columns(decoded(&table)), "{}", entry.name);
    }
}

type Op = fn(Tensor<2>) -> Tensor<1>;

/// On a weight of 70 x 40. The indices cross a step and a tile.
const OPS: [Op; 20] = [
    |w| w.flatten(0, 1),
    |w| w.transpose().flatten(0, 1),
    |w| w.reshape([7, 10, 40]).permute([1, 0, 2]).flatten(0, 2),
    |w| w.reshape([40, 70]).transpose().flatten(0, 1),
    |w| w.reshape([70, 1, 40, 1]).permute([3, 2, 1, 0]).flatten(0, 3),
    |w| w.unsqueeze::<3>().expand([3, 70, 40]).transpose().flatten(0, 2),
    |w| w.unsqueeze::<3>().expand([3, 70, 40]).swap_dims(0, 1).flatten(0, 2),
    |w| w.unsqueeze_dim::<3>(1).expand([70, 2, 40]).flatten(0, 2),
    |w| w.clone().select(0, Tensor::from_data([69, 0, 33, 33], &w.device())).flatten(0, 1),
    |w| w.clone().select(1, Tensor::from_data([39, 0, 17], &w.device())).flatten(0, 1),
    |w| w.clone().transpose().select(0, Tensor::from_data([39, 16], &w.device())).flatten(0, 1),
    |w| w.slice(s![5..41;-3, 2..9]).flatten(0, 1),
    |w| w.narrow(1, 3, 30).flatten(0, 1),
    |w| w.flip([0]).flatten(0, 1),
    |w| Tensor::cat(vec![w.clone(), w], 1).flatten(0, 1),
    |w| w.cast(DType::F16).cast(DType::F32).flatten(0, 1),
    |w| (w.clone() * w + 1.0).flatten(0, 1),
    |w| w.argmax(1).float().flatten(0, 1),
    |w| w.clone().mask_fill(w.lower_elem(0.0), 2.0).flatten(0, 1),
    |w| w.slice_assign([0..1, 0..1], Tensor::from_data([[5.0]], &device())).flatten(0, 1),
];

#[test]
fn any_other_op_gives_what_it_would_on_the_decoded_weight() {
    for name in ["Q4_K", "Q8_0", "F16", "NF4", "Q4S:block=32"] {
        let format = name.parse().unwrap();
        let layer = packed(nn::LinearConfig::new(70, 40).init(&device()), format, Compute::Int8);
        let table = packed(nn::EmbeddingConfig::new(70, 40).init(&device()), format, Compute::Int8);
        for weight in [layer.weight.val(), table.weight.val()] {
            let float = Tensor::<2>::from_data(weight.to_data(), &device());
            for (index, op) in OPS.iter().enumerate() {
                assert_eq!(
                    values(op(weight.clone())),
                    values(op(float.clone())),
                    "{name}, op {index}"
                );
            }
        }
    }
}

#[test]
fn a_product_takes_the_type_that_its_weight_is_cast_to() {
    let layer = packed(nn::LinearConfig::new(64, 40).init(&device()), Format::Q5_0, Compute::Exact);
    let input = on(&device(), [3, 64], 1);
    for (dtype, bound) in [(DType::F16, 1e-6), (DType::BF16, 1e-4), (DType::F64, EXACT)] {
        let output = input.clone().cast(dtype).matmul(layer.weight.val().cast(dtype));
        assert_eq!(output.dtype(), dtype);
        assert_close(output, input.clone().matmul(layer.weight.val()), bound, dtype);
    }
}

#[test]
fn products_lookups_and_convolutions_never_build_the_float_matrix() {
    let device = private_device();
    for name in ["Q4_K", "NF4", "F16", "Q4S:block=32"] {
        let format = name.parse().unwrap();
        let layer = packed(nn::LinearConfig::new(1024, 1024).init(&device), format, Compute::Int8);
        let table =
            packed(nn::EmbeddingConfig::new(1024, 1024).init(&device), format, Compute::Int8);
        let conv =
            packed(nn::conv::Conv1dConfig::new(512, 1024, 2).init(&device), format, Compute::Int8);
        let (input, indices) =
            (on(&device, [1, 4, 1024], 1), Tensor::from_data([[5, 900]], &device));
        let (peak, _) = allocated(|| {
            values(layer.forward(input.clone()));
            values(table.forward(indices.clone()));
            values(input.clone().matmul(table.weight.val().transpose().unsqueeze()));
            values(input.clone().matmul(table.weight.val().unsqueeze()));
            values(table.weight.val().narrow(0, 0, 8));
            values(burn::tensor::module::embedding(layer.weight.val(), indices.clone()));
            values(conv.forward(input.clone().reshape([1, 512, 8])));
        });
        assert!((16 * 1024..512 * 1024).contains(&peak), "{name}: {peak} bytes");
    }
}

#[test]
fn a_packed_layer_takes_its_formats_size_in_memory() {
    let device = private_device();
    let layer = |outputs| {
        packed(
            nn::LinearConfig::new(1024, outputs).with_bias(false).init(&device),
            Format::Q4_K,
            Compute::Int8,
        )
    };
    drop(layer(16));
    let mut kept = None;
    let (_, left) = allocated(|| kept = Some(layer(1024)));
    let nominal = 1024.0 * 1024.0 * 4.5 / 8.0;
    assert!((1.0..1.05).contains(&(left as f64 / nominal)), "{left} bytes");
}

#[test]
fn a_head_that_is_its_tables_parameter_shares_the_packed_memory() {
    let device = private_device();
    let tied = |rows| {
        let table = seeded(nn::EmbeddingConfig::new(rows, 1024).init(&device));
        let mut model =
            (nn::Linear { weight: table.weight.clone().map(Tensor::transpose), bias: None }, table);
        model.quantize(Format::Q8_0).unwrap();
        model
    };
    drop(tied(16));
    let mut kept = None;
    let (_, left) = allocated(|| kept = Some(tied(1024)));
    assert!(left < 1024 * 1024 * 5 / 4, "{left} bytes");
}

#[test]
fn an_empty_batch_gives_an_empty_result() {
    let float = seeded(nn::LinearConfig::new(64, 40).init(&device()));
    for layer in [packed(float.clone(), Format::Q4_0, Compute::Int8), float] {
        for dims in [[0, 2, 64], [2, 0, 64]] {
            let output = layer.forward(Tensor::<3>::zeros(dims, &device()));
            assert_eq!(output.into_data().shape()[..], [dims[0], dims[1], 40]);
        }
    }
    let output =
        Tensor::<3>::zeros([0, 2, 3], &device()).matmul(Tensor::zeros([1, 3, 4], &device()));
    assert_eq!(output.into_data().shape()[..], [0, 2, 4]);
}

#[test]
fn an_index_beyond_the_table_is_named_and_the_device_goes_on() {
    let table =
        packed(nn::EmbeddingConfig::new(50, 64).init(&device()), Format::Q4_0, Compute::Int8);
    let look_up = |index: i32| table.forward(Tensor::from_data([[index]], &device()));
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| look_up(50))).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains("index 50 is out of range"));
    assert_eq!(look_up(49).dims(), [1, 1, 64]);
}
