//! What is known of a weight that belongs to one of Burn's own layers.

use burn::tensor::DType;
use burn::tensor::quantization::QuantScheme;

use crate::Compute;

/// What keeps a parameter float.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Device,
    /// It is in no layer, and has more axes than a matrix.
    Shape,
}

/// What a [`Weight`] knows of the parameter that it was made from.
#[derive(Clone, Debug)]
pub struct Stock {
    pub obstacle: Option<Obstacle>,
    pub is_named_weight: bool,
    pub bare: bool,
    /// Whether the parameter is no longer lazy.
    pub is_made: bool,
    pub reparameterized: bool,
    /// The type of its values, once decoded.
    pub dtype: DType,
    /// Its scheme and bytes, if Burn has quantized it.
    pub quantized: Option<(QuantScheme, usize)>,
    /// Whether the weight has had other values set since.
    pub changed: bool,
    /// What has been asked for since.
    pub requires_grad: Option<bool>,
    pub compute: Compute,
    /// As the layer computes with it, which a lazy parameter may not report.
    pub shape: Vec<usize>,
}
