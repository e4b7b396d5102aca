//! Whisper's input: the logarithm of a sound's power in bands of the mel scale.

use core::f64::consts::PI;

use burn::tensor::TensorData;
use realfft::RealFftPlanner;

use crate::sound::RATE;

const WINDOW: usize = 400;
/// The samples from one frame to the next.
pub const HOP: usize = 160;

/// Slaney's scale is linear up to 15 mels, which are 1 kHz, and logarithmic beyond.
fn hertz(mels: f64) -> f64 {
    if mels < 15.0 { mels * 200.0 / 3.0 } else { 1000.0 * 6.4f64.powf((mels - 15.0) / 27.0) }
}

/// For each band, a triangle of area one over the frequencies.
fn triangles(bands: usize) -> Vec<Vec<f32>> {
    let top = 15.0 + 27.0 * (RATE as f64 / 2000.0).log(6.4);
    let triangle = |band: usize| {
        let [low, middle, high] =
            [0, 1, 2].map(|edge| hertz(top * (band + edge) as f64 / (bands + 1) as f64));
        let height =
            |at: f64| ((at - low) / (middle - low)).min((high - at) / (high - middle)).max(0.0);
        (0..=WINDOW / 2)
            .map(|bin| (height((bin * RATE) as f64 / WINDOW as f64) * 2.0 / (high - low)) as f32)
            .collect()
    };
    (0..bands).map(triangle).collect()
}

/// `[1, bands, frames]`. Silence follows the samples.
pub fn of(samples: &[f32], bands: usize, frames: usize) -> TensorData {
    let (transform, triangles) =
        (RealFftPlanner::<f32>::new().plan_fft_forward(WINDOW), triangles(bands));
    let hann =
        Vec::from_iter((0..WINDOW).map(|at| (PI * at as f64 / WINDOW as f64).sin().powi(2) as f32));
    // The sound is mirrored at both ends.
    let sample = |at: usize| {
        let (at, last) = (at.abs_diff(WINDOW / 2), frames * HOP - 1);
        samples.get(last - at.abs_diff(last)).copied().unwrap_or(0.0)
    };
    let (mut logs, mut bins) = (vec![0.0; bands * frames], transform.make_output_vec());
    for frame in 0..frames {
        let mut window =
            Vec::from_iter((frame * HOP..).zip(&hann).map(|(at, weight)| sample(at) * weight));
        transform.process(&mut window, &mut bins).expect("the lengths are the transform's");
        for (band, triangle) in triangles.iter().enumerate() {
            let power: f32 =
                bins.iter().zip(triangle).map(|(bin, weight)| bin.norm_sqr() * weight).sum();
            logs[band * frames + frame] = power.max(1e-10).log10();
        }
    }
    let floor = logs.iter().copied().fold(f32::MIN, f32::max) - 8.0;
    TensorData::new(
        logs.into_iter().map(|log| (log.max(floor) + 4.0) / 4.0).collect(),
        [1, bands, frames],
    )
}
