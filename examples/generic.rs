//! Code written for any `B: Backend`, run on stock Flex and on `Packed<Flex>`.

use burn::backend::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn::backend::{Backend, Flex, TensorData, TensorPrimitive, read_sync};
use burn_quant::Packed;

/// Multiplies a row of ones by a transposed 4-bit weight whose values all decode to 7.
fn first_output<B: Backend>() -> f32 {
    let floats = |dims: [usize; 2], value: f32| {
        B::float_from_data(TensorData::full(dims, value), &Default::default())
    };
    let scheme =
        QuantScheme::default().with_value(QuantValue::Q4F).per_block([32], ScaleDtype::F32);
    let weight = B::quantize_dynamic(floats([32, 64], 7.5), &scheme);

    let (input, weight) = (floats([1, 64], 1.0), B::q_transpose(weight));
    let output =
        B::q_matmul(TensorPrimitive::Float(input), TensorPrimitive::QFloat(weight)).tensor();
    let data = read_sync(B::float_into_data(output)).expect("the CPU can read its own memory");
    data.iter().next().expect("there are 32 outputs")
}

fn main() {
    println!("64 * 7 = 448");
    println!("Packed<Flex>: {}", first_output::<Packed<Flex>>());
    println!("Flex:         {}", first_output::<Flex>());
}
