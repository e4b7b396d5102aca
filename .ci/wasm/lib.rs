//! Loads each matrix of a fetched GGUF file, and holds its products to those with ggml's own decoding.

use burn::prelude::*;
use burn_quant::checkpoint::{Checkpoint, Loader};
use burn_quant::{Compute, QLinearConfig};

#[link(wasm_import_module = "page")]
unsafe extern "C" {
    safe fn file_len(index: u32) -> usize;
    fn read_file(index: u32, out: *mut u8);
    fn print(text: *const u8, len: usize);
}

fn say(text: String) {
    // SAFETY: the page reads so many bytes.
    unsafe { print(text.as_ptr(), text.len()) }
}

fn fetch(index: u32) -> Checkpoint {
    let mut bytes = vec![0; file_len(index)];
    // SAFETY: the page writes as many bytes as it has said.
    unsafe { read_file(index, bytes.as_mut_ptr()) };
    Checkpoint::from_bytes("fetched", bytes).unwrap()
}

/// Gives the number of matrices.
#[unsafe(no_mangle)]
pub extern "C" fn check() -> usize {
    std::panic::set_hook(Box::new(|panic| say(panic.to_string())));
    let (gguf, decoded, device) = (fetch(0), fetch(1), Device::flex());
    let matrices = Vec::from_iter(gguf.tensors().iter().filter(|entry| entry.shape.len() == 2));
    for entry in &matrices {
        let (name, outputs, inputs) = (&entry.name, entry.shape[0], entry.shape[1]);
        let mut layer = QLinearConfig::new(inputs, outputs).with_bias(false).init(&device);
        let others = gguf.tensors().iter().map(|other| &*other.name).filter(|other| other != name);
        let loader = Loader::new()
            .skip(format!("^({})$", Vec::from_iter(others).join("|")), "one at a time")
            .rename(format!("^{name}$"), "weight");
        loader.plan(&gguf, &layer).unwrap().load(&gguf, &mut layer).unwrap();
        let weight = Vec::from_iter(decoded.read_floats(name).unwrap().iter::<f32>());
        for (compute, rows) in [(Compute::Exact, 3), (Compute::Int8, 1), (Compute::Int8, 9)] {
            // Each step has 127 in it, so rounding changes nothing.
            let value = |at: usize| if at % 32 == 0 { 127.0 } else { (at * 37 % 251) as f32 - 125.0 };
            let input = Vec::from_iter((0..rows * inputs).map(value));
            let tensor = Tensor::<2>::from_data(TensorData::new(input.clone(), [rows, inputs]), &device);
            let actual = layer.clone().with_compute(compute).forward(tensor).into_data();
            for (at, actual) in actual.iter::<f32>().enumerate() {
                let (row, output) = (&input[at / outputs * inputs..], &weight[at % outputs * inputs..]);
                let terms = row.iter().zip(&output[..inputs]).map(|(x, w)| f64::from(x * w));
                let error = (terms.clone().sum::<f64>() - f64::from(actual)).abs();
                assert!(error <= 1e-5 * terms.map(f64::abs).sum::<f64>(), "{name}, {compute:?}: output {at}");
            }
        }
    }
    matrices.len()
}
