//! Turns an image file into a network's input, as timm does.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::tensor::TensorData;
use image::imageops::{FilterType, crop_imm, resize};
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage};

/// The keys of `pretrained_cfg` that say how images were prepared in training.
#[derive(serde::Deserialize)]
pub struct Preparation {
    input_size: [u32; 3],
    crop_pct: f64,
    interpolation: Interpolation,
    mean: [f32; 3],
    std: [f32; 3],
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Interpolation {
    Bilinear,
    Bicubic,
}

/// A camera leaves it to the reader to turn its picture upright.
fn upright(path: &Path) -> Result<RgbImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

impl Preparation {
    /// The middle of the picture, as `[1, 3, side, side]`.
    pub fn read(&self, path: &Path) -> Result<TensorData> {
        let [channels, side, width] = self.input_size;
        ensure!(
            channels == 3 && side == width && (1..=4096).contains(&side),
            "this example cannot make an input of {:?}",
            self.input_size
        );
        let image =
            upright(path).with_context(|| format!("cannot read the image {}", path.display()))?;
        let shorter = image.width().min(image.height());
        let kept = ((f64::from(shorter) * self.crop_pct).round() as u32).max(1).min(shorter);
        let middle =
            crop_imm(&image, (image.width() - kept) / 2, (image.height() - kept) / 2, kept, kept);
        let filter = match self.interpolation {
            Interpolation::Bilinear => FilterType::Triangle,
            Interpolation::Bicubic => FilterType::CatmullRom,
        };
        let pixels = resize(&*middle, side, side, filter);
        let plane = |channel: usize| {
            pixels.pixels().map(move |pixel| {
                (f32::from(pixel[channel]) / 255.0 - self.mean[channel]) / self.std[channel]
            })
        };
        Ok(TensorData::new((0..3).flat_map(plane).collect(), [1, 3, side as usize, side as usize]))
    }
}
