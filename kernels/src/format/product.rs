//! The ways to multiply by a packed matrix.

/// The squared error that rounding a row to bytes may be expected to cost, over the square of its outputs.
pub const ROUNDING_TOLERANCE: f32 = 5e-4;

/// The mean squared error of a rounded value, over the square of the largest in its step.
pub const ROUNDING_ERROR: f32 = 1.0 / (12.0 * 127.0 * 127.0);

/// How a product treats its activations.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Compute {
    /// Activations stay float. Each output is within 1e-5 of Σ|w||x| of the product with the
    /// decoded weight.
    Exact,
    /// Activations are rounded to eight bits, with a scale for each 32, and multiplied as integers.
    /// Those that are so large that this would harm the result stay float, so the normalised mean
    /// squared error is below 1e-3 for any outliers. NF4's levels are rounded too, to multiples of
    /// 1/127. Where no integer kernel is faster, it computes as [`Compute::Float16`] does.
    #[default]
    Int8,
    /// Activations are rounded to E4M3 floats, with a scale for each row, and then multiplied as
    /// under [`Compute::Exact`]. Gradients pass the rounding unchanged.
    Fp8,
    /// On a GPU's matrix units, activations and decoded weights are rounded to 16-bit floats, and
    /// summed in f32. The normalised mean squared error is below 5e-5, with or without outliers.
    /// Elsewhere it computes as [`Compute::Exact`] does.
    Float16,
}

impl Compute {
    #[doc(hidden)]
    pub fn allows_integers(self) -> bool {
        self == Self::Int8
    }

    /// The mode of a product across the weight's blocks, such as a gradient. It is never rounded to bytes.
    #[doc(hidden)]
    pub fn across(self) -> Self {
        if self == Self::Exact { Self::Exact } else { Self::Float16 }
    }
}

/// A product of an input's rows with a packed matrix `W`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Product {
    /// `input · W` if set, and otherwise `input · Wᵀ`, as a layer computes it.
    pub sums_rows: bool,
    pub compute: Compute,
}

impl Product {
    pub fn forward(compute: Compute) -> Self {
        Self { sums_rows: false, compute }
    }

    pub fn output_dims(&self, input: &[usize], layout: &super::Layout) -> Vec<usize> {
        [&input[..input.len() - 1], &[self.lengths(layout.matrix()).1]].concat()
    }

    /// The lengths of an input's row and an output's row, for a matrix of this shape.
    pub fn lengths(&self, [rows, cols]: [usize; 2]) -> (usize, usize) {
        if self.sums_rows { (rows, cols) } else { (cols, rows) }
    }
}
