//! Times a product through `QExperts`.

use anyhow::{Result, ensure};
use burn::tensor::{Int, Tensor, TensorData};
use burn_quant::{Format, QExperts, QTensor};

use crate::{Args, MANY_ROWS, copies, median_micros, weight_bytes};

pub fn micros(args: &Args, experts: usize, format: Format, input: &Tensor<2>) -> Result<f64> {
    let (&Args { k, n, rows, chosen, .. }, device) = (args, input.device());
    ensure!(chosen <= experts, "a row cannot have {chosen} of {experts} experts");
    let bytes = weight_bytes(format, [experts * n, k], &device)?;
    let copy = |_| {
        let weight = QTensor::from_bytes(&bytes, [experts, n, k], format, &device)?;
        Ok(QExperts::from_packed(weight, None)?.with_compute(args.compute()))
    };
    let layers: Vec<_> = (0..copies(args, bytes.len())).map(copy).collect::<Result<_>>()?;

    // As in `peers/ggml_matmul.c`. Each turn takes other experts, so that one row reads memory too.
    let choices = |turn: usize| {
        let expert =
            |row, slot| (row * (row + 1) / 2 + slot * (2 * row + 1) + turn * chosen) % experts;
        let all = (0..rows * chosen).map(|at| expert(at / chosen, at % chosen) as i32);
        Tensor::<2, Int>::from_data(TensorData::new(all.collect(), [rows, chosen]), &device)
    };
    let turns = (0..if rows > MANY_ROWS { 1 } else { experts / chosen }).map(choices);
    let products = Vec::from_iter(
        turns.flat_map(|turn| layers.iter().map(move |layer| (layer, turn.clone()))),
    );
    Ok(median_micros(&products, |(layer, chosen)| layer.forward(input.clone(), chosen.clone())))
}
