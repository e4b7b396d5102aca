//! GGUF's `NAME.scale` beside `NAME.weight`, by which llama.cpp multiplies the weight's product.

use burn::tensor::DType;

use super::{Checkpoint, Entry};
use crate::{Error, Format, Result};

/// The tensors that stand for an entry with scales.
pub(crate) fn parts(entry: &Entry) -> Option<Vec<Entry>> {
    let layer = entry.name.strip_suffix(".weight").filter(|_| !entry.scales().is_empty())?;
    let scales = Entry::new(format!("{layer}.scale"), vec![entry.scales().len()], DType::F32);
    Some(vec![entry.without_scales(), scales])
}

impl Checkpoint {
    /// Gives each weight its scales, and lists those no more.
    pub(crate) fn join_tensor_scales(&mut self) -> Result<()> {
        let mut joined = Vec::new();
        for index in 0..self.entries.len() {
            let own = &self.entries[index];
            let Some(layer) = own.name.strip_suffix(".scale") else { continue };
            let Ok(found) = self.index(&format!("{layer}.weight")) else { continue };
            let weight = &self.entries[found];
            let fits = match weight.shape[..] {
                [experts, _, _] if own.shape == [experts] && experts > 0 => true,
                [_, _, ..] => own.values() == 1,
                _ => false,
            };
            let refuse = |problem: String| {
                let problem = format!("its companion {:?} {problem}", own.name);
                Err(Error::InvalidData(problem).in_tensor(&weight.name))
            };
            if !(fits && own.stored.is_float() && weight.stored.format().is_some()) {
                // Beside other types it can be a parameter of its own, as in Gemma's routers.
                if matches!(weight.stored.format(), Some(Format::NVFP4 | Format::F8_E4M3)) {
                    return refuse(format!(
                        "is {} of shape {:?}, and should be one float, or one for each expert",
                        own.stored, own.shape
                    ));
                }
                continue;
            }
            let scales = self.values(&own.name)?;
            if !scales.iter().all(|scale| scale.is_finite()) {
                return refuse("holds a NaN or an infinity".to_owned());
            }
            self.entries[found].set_scales(&scales);
            joined.push(index);
        }
        self.forget(&joined);
        Ok(())
    }
}
