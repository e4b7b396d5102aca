use core::fmt;

use crate::Format;

/// What quantizing did to a module. It prints as a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The layers, in the module's order.
    pub layers: Vec<LayerReport>,
}

/// What quantizing did to one layer's weight.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerReport {
    /// The layer's path in the module, such as `blocks.0.up`.
    pub path: String,
    /// The format that it has now.
    pub format: Format,
    /// The memory that it took.
    pub bytes_before: usize,
    /// The memory that it takes now.
    pub bytes_after: usize,
}

impl Report {
    /// The memory that the weights took.
    pub fn bytes_before(&self) -> usize {
        self.layers.iter().map(|layer| layer.bytes_before).sum()
    }

    /// The memory that the weights take now.
    pub fn bytes_after(&self) -> usize {
        self.layers.iter().map(|layer| layer.bytes_after).sum()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self
            .layers
            .iter()
            .map(|layer| layer.format.to_string().len())
            .fold("format".len(), usize::max);
        let width =
            self.layers.iter().map(|layer| layer.path.len()).fold("layer".len(), usize::max);
        writeln!(
            f,
            "{:width$}  {:names$} {:>12} {:>12}",
            "layer", "format", "bytes before", "bytes after"
        )?;
        for LayerReport { path, format, bytes_before, bytes_after } in &self.layers {
            writeln!(f, "{path:width$}  {format:names$} {bytes_before:12} {bytes_after:12}")?;
        }
        write!(
            f,
            "{:width$}  {:names$} {:12} {:12}",
            "total",
            "",
            self.bytes_before(),
            self.bytes_after()
        )
    }
}
