//! Times an example's model, for the scripts that compare it with a peer.

use std::io::{Write, stdout};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use burn::tensor::{Device, Tensor};
use burn_quant::checkpoint::Checkpoint;

const TIMED_FOR: Duration = Duration::from_secs(2);
const FEWEST_SAMPLES: usize = 9;

/// The median time of a call, after one that warms up.
pub fn millis<T>(mut work: impl FnMut() -> T) -> f64 {
    work();
    let (mut times, start) = (Vec::new(), Instant::now());
    while times.len() < FEWEST_SAMPLES || start.elapsed() < TIMED_FOR {
        let start = Instant::now();
        work();
        times.push(start.elapsed());
    }
    times.sort();
    1e3 * times[times.len() / 2].as_secs_f64()
}

/// Prints the time for a file's `input`, and the relative squared error from its `output`.
pub fn print_figures<const D: usize, const E: usize>(
    path: &Path,
    device: &Device,
    forward: impl Fn(Tensor<D>) -> Tensor<E>,
) -> Result<()> {
    let file = Checkpoint::open(path)?;
    let (input, expected) = (file.read_floats("input")?, file.read_floats("output")?);
    ensure!(input.rank() == D, "the input in {} should have {D} axes", path.display());
    let run = || forward(Tensor::from_data(input.clone(), device)).into_data();
    let output = run();
    ensure!(
        output.shape() == expected.shape(),
        "the output in {} has another shape",
        path.display()
    );
    let pairs = output.iter::<f64>().zip(expected.iter::<f64>());
    let (error, size) =
        pairs.fold((0.0, 0.0), |(error, size), (a, e)| (error + (a - e).powi(2), size + e * e));
    Ok(writeln!(stdout(), "millis={:.3} error={:.3e}", millis(run), error / size)?)
}
