//! What an encoding loses.

/// Squared errors, over the squares of what they are errors of.
#[derive(Clone, Copy, Debug)]
pub struct Errors {
    pub weights: f64,
    pub outputs: Option<f64>,
}

impl Errors {
    pub fn of_weights(weights: f64) -> Self {
        Self { weights, outputs: None }
    }

    /// Over the experts of a layer.
    pub fn mean(all: &[Self]) -> Self {
        let mean =
            |all: Vec<f64>| (!all.is_empty()).then(|| all.iter().sum::<f64>() / all.len() as f64);
        Self {
            weights: mean(all.iter().map(|one| one.weights).collect()).unwrap_or(0.0),
            outputs: mean(all.iter().filter_map(|one| one.outputs).collect()),
        }
    }
}

/// A squared error, and the square of the values that it is an error of.
#[derive(Clone, Copy, Debug, Default)]
pub struct ErrorSum {
    error: f64,
    size: f64,
}

impl ErrorSum {
    pub fn add(&mut self, values: &[f32], decoded: &[f32]) {
        // Four sums at once, since one would wait on itself.
        let mut sums = [[0.0; 4]; 2];
        for (values, decoded) in values.chunks(4).zip(decoded.chunks(4)) {
            for (lane, (&value, &decoded)) in values.iter().zip(decoded).enumerate() {
                sums[0][lane] += f64::from(decoded - value).powi(2);
                sums[1][lane] += f64::from(value).powi(2);
            }
        }
        self.error += sums[0].iter().sum::<f64>();
        self.size += sums[1].iter().sum::<f64>();
    }

    pub fn relative(self) -> f64 {
        share(self.error, self.size)
    }
}

pub fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}
