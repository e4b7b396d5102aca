//! Adapters as the PEFT library saves them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use burn::module::Param;
use burn::tensor::{DType, Tensor, TensorData};

use super::options::Options;
use crate::checkpoint::{Checkpoint, Entry, OutputFile, Writer};
use crate::nn::join;
use crate::nn::{Adapter, FACTORS, Weight};
use crate::{Error, Format, Result};

const CONFIG: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";
const NOT_FINITE: &str = "its adapter holds a NaN or an infinity";

fn name(path: &str, part: &str) -> String {
    format!("{}.{part}.weight", join("base_model.model", path))
}

fn names(path: &str) -> [String; 2] {
    FACTORS.map(|factor| name(path, factor))
}

/// PEFT's factors of a convolution are convolutions, and the second has a window of one.
fn shapes(weight: &Weight, rank: usize) -> [Vec<usize>; 2] {
    let ([outputs, inputs], window) = (weight.dims(), weight.window());
    let channels = inputs / window.iter().product::<usize>();
    [[&[rank, channels], window].concat(), [vec![outputs, rank], vec![1; window.len()]].concat()]
}

fn is_finite(data: &TensorData) -> bool {
    data.iter::<f32>().all(f32::is_finite)
}

pub fn save(weights: &[(String, Weight)], folder: &Path) -> Result<()> {
    let adapters: Vec<_> = weights
        .iter()
        .filter_map(|(path, weight)| Some((path.as_str(), weight.adapter.as_ref()?)))
        .collect();
    if adapters.is_empty() {
        return Err(Error::InvalidData("the module has no adapters to save".to_owned()));
    }
    let (mut entries, mut factors) = (Vec::new(), Vec::new());
    for (path, weight) in weights {
        let Some(adapter) = &weight.adapter else { continue };
        for ((name, shape), factor) in
            names(path).into_iter().zip(shapes(weight, adapter.rank())).zip(&adapter.factors)
        {
            let data = factor.val().cast(DType::F32).into_data();
            if !is_finite(&data) || !adapter.alpha.is_finite() {
                return Err(Error::Save(NOT_FINITE.to_owned()).in_layer(path));
            }
            entries.push(Entry::new(name, shape, Format::F32));
            factors.push(data);
        }
    }

    // Neither file is replaced until both are written.
    fs::create_dir_all(folder).map_err(|error| Error::io(folder, error))?;
    let mut options = OutputFile::create(folder.join(CONFIG))?;
    options.append(Options::text_for(&adapters).as_bytes())?;
    let mut writer = Writer::safetensors(folder.join(TENSORS), entries)?;
    factors.iter().try_for_each(|factor| writer.write(factor.as_bytes()))?;
    writer.finish()?;
    options.finish()
}

pub struct Saved {
    options: Options,
    tensors: Checkpoint,
    left: BTreeSet<String>,
}

impl Saved {
    pub fn open(folder: &Path) -> Result<Self> {
        let options = Options::read(&folder.join(CONFIG))?;
        let tensors = Checkpoint::open(folder.join(TENSORS))?;
        let left = tensors.tensors().iter().map(|entry| entry.name.clone()).collect();
        Ok(Self { options, tensors, left })
    }

    /// The layer's adapter, if there is one.
    pub fn take(&mut self, path: &str, weight: &mut Weight) -> Result<Option<Adapter>> {
        let names = names(path);
        if !super::takes_adapter(weight) || !names.iter().any(|name| self.left.contains(name)) {
            return Ok(None);
        }
        let (a, b) = (self.tensors.read_floats(&names[0])?, self.tensors.read_floats(&names[1])?);
        let rank = a.shape().first().copied().unwrap_or(0);
        if rank == 0 || [a.shape().to_vec(), b.shape().to_vec()] != shapes(weight, rank) {
            return Err(Error::Checkpoint(format!(
                "its factors are {:?} and {:?}, and its weight is {:?}",
                &a.shape()[..],
                &b.shape()[..],
                weight.dims()
            )));
        }
        if !is_finite(&a) || !is_finite(&b) {
            return Err(Error::Checkpoint(NOT_FINITE.to_owned()));
        }
        let alpha = self.options.alpha(path, rank)?;
        names.iter().for_each(|name| _ = self.left.remove(name));
        if let Some(name) = self.left.take(&name(path, "base_layer")) {
            self.replace_base(&name, weight)?;
        }
        let factors = [a, b].map(|data| {
            let shape = [data.shape()[0], data.shape()[1..].iter().product()];
            let data = TensorData::new(Vec::from_iter(data.iter::<f32>()), shape);
            Param::from_tensor(Tensor::from_data(data, &weight.device()))
        });
        Ok(Some(Adapter { factors, alpha }))
    }

    /// With an adapter on a model's head PEFT saves the head too, and loads it over the model's.
    fn replace_base(&self, name: &str, weight: &mut Weight) -> Result<()> {
        let data = self.tensors.read_floats(name)?;
        if data.shape()[..] != weight.dims() || !is_finite(&data) {
            let problem =
                format!("{name:?} is not finite, or not of the shape {:?}", weight.dims());
            return Err(Error::Checkpoint(problem));
        }
        let values = Tensor::from_data(data, &weight.device());
        match weight.format().filter(|format| format.can_encode()) {
            Some(format) => {
                let packed = weight.role.quantize(values, format)?;
                // Most often it has not changed, and may go on sharing a table's memory.
                if !weight.packed().is_some_and(|own| own.is_same_as(&packed)) {
                    weight.set_packed(packed);
                }
            }
            None => weight.set_float(values),
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        match self.left.first() {
            Some(name) => Err(Error::Checkpoint(format!(
                "{name:?} fits no linear layer of the module, and would be dropped"
            ))),
            None => Ok(()),
        }
    }
}
