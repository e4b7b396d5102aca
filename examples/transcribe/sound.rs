//! Reads a sound file as one channel at Whisper's rate.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};
use symphonia::core::formats::TrackType;
use symphonia::core::io::MediaSourceStream;

pub const RATE: usize = 16_000;

pub fn read(path: &Path) -> Result<Vec<f32>> {
    let read = || {
        let (samples, rate) = mono(File::open(path)?)?;
        ensure!(!samples.is_empty(), "it has no samples");
        ensure!(samples.iter().all(|sample| sample.is_finite()), "a sample is not finite");
        ensure!((1_000..=1_000_000).contains(&rate), "it has {rate} samples a second");
        if rate == RATE {
            return Ok(samples);
        }
        let mut resampler = Fft::<f32>::new(rate, RATE, 1024, 1, FixedSync::Input)?;
        let input = InterleavedSlice::new(&samples, 1, samples.len())?;
        Ok(resampler.process_all(&input, samples.len(), None)?.take_data())
    };
    read().with_context(|| format!("cannot read the sound {}", path.display()))
}

/// The mean of the channels, and the samples in a second.
fn mono(file: File) -> Result<(Vec<f32>, usize)> {
    let source = MediaSourceStream::new(Box::new(file), Default::default());
    let mut reader = symphonia::default::get_probe().probe(
        &Default::default(),
        source,
        Default::default(),
        Default::default(),
    )?;
    let track = reader.default_track(TrackType::Audio).context("it has no sound track")?;
    let codec = track
        .codec_params
        .as_ref()
        .and_then(|codec| codec.audio())
        .context("its codec is not known")?;
    let mut decoder =
        symphonia::default::get_codecs().make_audio_decoder(codec, &Default::default())?;
    let (id, mut rate, mut samples, mut frames) = (track.id, 0, Vec::new(), Vec::<f32>::new());
    while let Some(packet) = reader.next_packet()? {
        if packet.track_id == id {
            let decoded = decoder.decode(&packet)?;
            let channels = decoded.spec().channels().count().max(1);
            rate = decoded.spec().rate() as usize;
            decoded.copy_to_vec_interleaved(&mut frames);
            samples.extend(
                frames.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32),
            );
        }
    }
    Ok((samples, rate))
}
