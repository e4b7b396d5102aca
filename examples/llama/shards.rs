//! Reads safetensors files one tensor at a time.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::{DType, Device, Tensor, TensorData};
use safetensors::{Dtype, tensor::Metadata};
use serde::Deserialize;

use crate::files::{ModelFiles, read_json};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub struct Shards(Vec<Shard>);

struct Shard {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

impl Shards {
    pub fn open(files: &ModelFiles) -> Result<Self> {
        let index = if files.local(WHOLE).is_some() { None } else { files.optional(INDEX)? };
        let names: BTreeSet<_> = match index {
            Some(path) => read_json::<Index>(&path)?.weight_map.into_values().collect(),
            None => [WHOLE.to_owned()].into(),
        };
        let open = |name: &String| {
            ensure!(
                Path::new(name).file_name() == Some(name.as_ref()),
                "{INDEX} names {name:?}, outside its folder"
            );
            let path = files.required(name)?;
            Shard::open(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        names.iter().map(open).collect::<Result<_>>().map(Self)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.iter().any(|shard| shard.header.info(name).is_some())
    }

    /// A tensor in the float type that the file has it in.
    pub fn read<const D: usize>(
        &self,
        name: &str,
        dims: [usize; D],
        device: &Device,
    ) -> Result<Tensor<D>> {
        let shard = self.0.iter().find(|shard| shard.header.info(name).is_some());
        let shard = shard.with_context(|| format!("the model has no tensor {name}"))?;
        let data = shard
            .read(name, &dims)
            .with_context(|| format!("tensor {name} of {}", shard.path.display()))?;
        let dtype = data.dtype();
        Ok(Tensor::from_data(data, (device, dtype)))
    }
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let file_len = file.metadata()?.len();
        let mut header_len = [0; 8];
        file.read_exact(&mut header_len).context("it is too short for safetensors")?;
        let header_len = u64::from_le_bytes(header_len);
        ensure!(header_len <= file_len - 8, "it is not safetensors, or its header is cut short");

        let header: Metadata =
            serde_json::from_reader(std::io::BufReader::new((&file).take(header_len)))?;
        let data_start = 8 + header_len;
        let expected = data_start.saturating_add(header.data_len() as u64);
        ensure!(expected <= file_len, "it is cut short: {file_len} of {expected} bytes");
        Ok(Self { path: path.to_owned(), file, header, data_start })
    }

    fn read(&self, name: &str, dims: &[usize]) -> Result<TensorData> {
        let info = self.header.info(name).context("it is missing")?;
        ensure!(
            info.shape == dims,
            "its shape is {:?}, but config.json calls for {dims:?}",
            info.shape
        );
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => bail!("its type is {other}, not a float type"),
        };
        let mut bytes = vec![0; info.data_offsets.1 - info.data_offsets.0];
        let mut file = &self.file;
        file.seek(SeekFrom::Start(self.data_start + info.data_offsets.0 as u64))?;
        file.read_exact(&mut bytes)?;
        Ok(TensorData::from_bytes_vec(bytes, dims.to_vec(), dtype))
    }
}
