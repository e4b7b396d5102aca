//! Tries a mode on a device before a model is given over to it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use burn::tensor::{DType, Device, Tensor, TensorData};

use super::Mode;
use crate::nn::Role;
use crate::{Compute, Error, Result};

const OUTPUTS: usize = 24;
const INPUTS: usize = 256;

/// Whether a small product in `mode` matches the reference. Each device is asked once for each mode.
pub fn probe(device: &Device, mode: Mode) -> Result<()> {
    static RESULTS: Mutex<Vec<(Device, Mode, Result<()>)>> = Mutex::new(Vec::new());
    let results = || RESULTS.lock().unwrap_or_else(PoisonError::into_inner);
    let device = device.clone().without_autodiff();
    if let Some((.., result)) = results().iter().find(|known| known.0 == device && known.1 == mode)
    {
        return result.clone();
    }
    let result = catch_unwind(AssertUnwindSafe(|| trial(&device, mode)))
        .unwrap_or_else(|_| Err(failure(&device, mode, "a kernel panicked".to_owned())));
    results().push((device, mode, result.clone()));
    result
}

fn failure(device: &Device, mode: Mode, problem: String) -> Error {
    Error::probe(mode.to_string(), format!("{device:?}"), problem)
}

fn trial(device: &Device, mode: Mode) -> Result<()> {
    let Some(format) = mode.format() else { return Ok(()) };
    let waves = |rows: usize, pace: f32| -> Vec<f32> {
        (0..rows * INPUTS).map(|i| (pace * i as f32).sin() * (1 + i / 48 % 5) as f32).collect()
    };
    let tensor = |values: Vec<f32>, device: &Device| {
        let rows = values.len() / INPUTS;
        Tensor::<2>::from_data(TensorData::new(values, [rows, INPUTS]), (device, DType::F32))
    };
    let floats = |tensor: Tensor<2>| Vec::from_iter(tensor.into_data().iter::<f64>());

    let weight = Role::RowLinear.quantize(tensor(waves(OUTPUTS, 0.37), &Device::flex()), format)?;
    let decoded = floats(weight.dequantize());
    crate::tensor::check_device(device, &Role::RowLinear.layout(format, weight.dims())?)?;
    let (weight, compute) = (weight.to_device(device), mode.compute().unwrap_or_default());
    // E4M3 keeps four bits of each activation.
    let bound = match compute {
        Compute::Exact => 1e-9,
        Compute::Int8 => 5e-4,
        Compute::Fp8 => 4e-3,
        _ => 1e-3,
    };
    // Few rows and many take different kernels.
    for rows in [1, 20] {
        let input = waves(rows, 0.371);
        let actual = floats(weight.linear(tensor(input.clone(), device), compute)?);
        let dot =
            |x: &[f32], w: &[f64]| x.iter().zip(w).map(|(&x, w)| f64::from(x) * w).sum::<f64>();
        let expected =
            input.chunks(INPUTS).flat_map(|x| decoded.chunks(INPUTS).map(move |w| dot(x, w)));
        let (error, size) = expected
            .zip(actual)
            .fold((0.0, 0.0), |(error, size), (e, a)| (error + (a - e).powi(2), size + e * e));
        if error.is_nan() || error > bound * size {
            return Err(failure(
                device,
                mode,
                format!(
                    "the product of {rows} rows has a relative squared error of {:e}",
                    error / size
                ),
            ));
        }
    }
    Ok(())
}
