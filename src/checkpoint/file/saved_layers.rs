//! The packed layers in a file that burn-store wrote, each of which is a header and its blocks.

use burn::tensor::DType;

use super::entry::Extent;
use super::{Checkpoint, Entry};
use crate::nn::{HEADER, HEADER_BYTES, Header};
use crate::{Error, Result};

impl Checkpoint {
    /// Lists each as one entry, under the name of its weight.
    pub(crate) fn join_saved_layers(&mut self) -> Result<()> {
        let (suffix, mut headers) = (format!(".{HEADER}"), Vec::new());
        for index in 0..self.entries.len() {
            let Entry { name, shape, stored, .. } = self.entries[index].clone();
            let is_header = stored == DType::U8.into() && shape == [HEADER_BYTES];
            let Some(name) = name.strip_suffix(&suffix).filter(|_| is_header) else { continue };
            let Extent { file, offset, len } = self.extents[index][0];
            let bytes = self.files[file].read_some(offset, len)?;
            if Header::starts(&bytes) {
                self.join_saved_layer(name, &bytes).map_err(|error| error.in_tensor(name))?;
                headers.push(index);
            }
        }
        self.forget(&headers);
        Ok(())
    }

    fn join_saved_layer(&mut self, name: &str, header: &[u8]) -> Result<()> {
        let Header { format, dims, scale, .. } = Header::read(header)?;
        let blocks = self.index(&format!("{name}.{format}"))?;
        let mut entry = Entry::new(name, dims.to_vec(), format);
        let (expected, found) = (entry.stored.bytes(&dims)?, self.extents[blocks][0].len);
        if expected != found {
            return Err(Error::byte_length(format, entry.shape, expected, found));
        }
        if self.tensor(name).is_some() {
            return Err(Error::InvalidData("it is there both packed and not".to_owned()));
        }
        entry.set_scales(Some(scale).filter(|&scale| scale != 1.0).as_slice());
        self.entries[blocks] = entry;
        self.saved_layers.insert(name.to_owned());
        Ok(())
    }

    /// Such a layer may lie either way round, which only the module that it came from can tell.
    pub(crate) fn refuse_saved_layer(&self, name: &str) -> Result<()> {
        let problem =
            "burn-store saved it packed; load that file with load_quantized, or dequantize it";
        match self.saved_layers.contains(name) {
            true => Err(Error::InvalidData(problem.to_owned()).in_tensor(name)),
            false => Ok(()),
        }
    }
}
