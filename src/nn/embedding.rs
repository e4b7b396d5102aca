use burn::config::Config;
use burn::module::{Content, Initializer, ParamId};
use burn::nn::Embedding;
use burn::tensor::{Device, Int, Tensor, module::embedding};

use super::weight::{Values, Weight};
use super::{Role, layer_module};
use crate::error::or_panic;
use crate::tensor::{checked_indices, with_dims};
use crate::{Compute, Format, QTensor};

/// The settings of a [`QEmbedding`], which are those of Burn's `EmbeddingConfig`.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct QEmbeddingConfig {
    /// The number of rows.
    pub n_embedding: usize,
    /// The length of a row.
    pub d_model: usize,
    /// How the float table starts.
    #[config(default = "Initializer::Normal { mean: 0.0, std: 1.0 }")]
    pub initializer: Initializer,
}

impl QEmbeddingConfig {
    /// A float table, which takes no memory until it is used or loaded.
    pub fn init(&self, device: &Device) -> QEmbedding {
        Embedding { weight: self.initializer.init([self.n_embedding, self.d_model], device) }.into()
    }
}

/// A lookup table that stands in for Burn's `Embedding`, and can be held packed.
///
/// It also serves as the output head of a model whose head is tied to its embedding.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_quant::{Format, QEmbeddingConfig, QuantizeModule};
///
/// let device = Device::flex();
/// let mut table = QEmbeddingConfig::new(1000, 64).init(&device);
/// table.quantize(Format::Q8_0)?;
/// let hidden = table.forward(Tensor::from_data([[7, 999]], &device));
/// assert_eq!(table.project(hidden).dims(), [1, 2, 1000]);
/// # Ok::<(), burn_quant::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct QEmbedding {
    weight: Weight,
}

layer_module!(QEmbedding { weight });

impl QEmbedding {
    /// A layer around a table of shape `[n_embedding, d_model]`, whose memory it shares.
    pub fn from_packed(table: QTensor) -> Self {
        Self { weight: Weight::new(Values::Packed(ParamId::new(), table), Role::Embedding) }
    }

    /// Turns `[batch, length]` indices into `[batch, length, d_model]`, decoding only those rows.
    ///
    /// # Panics
    ///
    /// Where [`QEmbedding::try_forward`] returns an error.
    #[track_caller]
    pub fn forward(&self, indices: Tensor<2, Int>) -> Tensor<3> {
        or_panic(self.try_forward(indices), "QEmbedding::forward")
    }

    /// As [`QEmbedding::forward`].
    ///
    /// # Errors
    ///
    /// If an index is negative or beyond the last row.
    pub fn try_forward(&self, indices: Tensor<2, Int>) -> crate::Result<Tensor<3>> {
        let ([batch, length], [rows, d_model]) = (indices.dims(), self.weight.dims());
        let flat = with_dims(indices.clone(), [batch * length]);
        let output = match self.table()? {
            Some(table) => with_dims(
                self.weight.through_rows(&flat, table.select_rows(flat.clone())?),
                [batch, length, d_model],
            ),
            None => {
                checked_indices(&flat, rows)?;
                embedding(self.weight.to_float(), indices)
            }
        };
        Ok(self.weight.watch_lookup(flat, output))
    }

    /// Turns indices on the host into `[length, d_model]`. A GPU then need not read them back to check them.
    ///
    /// # Errors
    ///
    /// If an index is beyond the last row.
    pub fn look_up(&self, indices: &[u32]) -> crate::Result<Tensor<2>> {
        let rows = self.weight.dims()[0];
        if let Some(&index) = indices.iter().find(|&&index| index as usize >= rows) {
            return Err(crate::Error::index_out_of_range(index.into(), rows));
        }
        let flat = Tensor::<1, Int>::from_data(indices, &self.weight.device());
        let output = match self.table()? {
            Some(table) => {
                self.weight.through_rows(&flat, table.checked_rows(flat.clone())?).unsqueeze_dim(0)
            }
            None => embedding(self.weight.to_float(), flat.clone().unsqueeze_dim(0)),
        };
        Ok(self.weight.watch_lookup(flat, output).squeeze_dim(0))
    }

    fn table(&self) -> crate::Result<Option<&QTensor>> {
        self.weight.check_frozen()?;
        Ok(self.weight.tuned()?.or(self.weight.packed()))
    }

    /// The tied output head: turns `[.., d_model]` into `[.., n_embedding]` scores.
    ///
    /// # Panics
    ///
    /// Where [`QEmbedding::try_project`] returns an error.
    #[track_caller]
    pub fn project<const D: usize>(&self, hidden: Tensor<D>) -> Tensor<D> {
        or_panic(self.try_project(hidden), "QEmbedding::project")
    }

    /// As [`QEmbedding::project`].
    ///
    /// # Errors
    ///
    /// If the input's last axis is not `d_model`.
    pub fn try_project<const D: usize>(&self, hidden: Tensor<D>) -> crate::Result<Tensor<D>> {
        self.weight.linear(hidden)
    }

    /// The whole table as floats of shape `[n_embedding, d_model]`.
    pub fn float_weight(&self) -> Tensor<2> {
        self.weight.to_float()
    }

    /// The table, once it is packed.
    pub fn packed(&self) -> Option<&QTensor> {
        self.weight.in_use()
    }

    /// The format of the table, once it is packed.
    pub fn format(&self) -> Option<Format> {
        self.weight.format().or(self.weight.trained_format())
    }

    /// Sets how [`QEmbedding::project`] multiplies. The default is [`Compute::Int8`].
    #[must_use]
    pub fn with_compute(mut self, compute: Compute) -> Self {
        self.weight.compute = compute;
        self
    }

    /// Marks the layer as one that a [`Policy`](crate::Policy) leaves float, unless a rule names it.
    #[must_use]
    pub fn with_full_precision(mut self) -> Self {
        self.weight.full_precision = true;
        self
    }

    fn describe(&self, content: Content) -> Content {
        let [n_embedding, d_model] = self.weight.dims();
        content.add("n_embedding", &n_embedding).add("d_model", &d_model)
    }
}

/// A table that Burn has quantized is packed as it is.
impl From<Embedding> for QEmbedding {
    fn from(embedding: Embedding) -> Self {
        let (param, attached) = super::attached::Attached::take(embedding.weight);
        let mut weight = Weight::new(Values::Float(param), Role::Embedding);
        weight.attach(attached);
        Self { weight }
    }
}

/// A table in a scheme stays quantized, code for code. One in another format stays packed on
/// [`device`](crate::device) and is decoded elsewhere.
impl From<QEmbedding> for Embedding {
    fn from(layer: QEmbedding) -> Self {
        Self { weight: layer.weight.to_param() }
    }
}
