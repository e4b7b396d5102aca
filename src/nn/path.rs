//! The dotted paths of layers and parameters.

/// `name` below `path`, either of which may be empty.
pub fn join(path: &str, name: &str) -> String {
    if path.is_empty() || name.is_empty() {
        format!("{path}{name}")
    } else {
        format!("{path}.{name}")
    }
}

/// The path of the layer whose weight is offered as `name` below `path`. A parameter that is not
/// called `weight` is a layer of its own.
pub fn layer_path(path: &[String], name: &str) -> String {
    join(&path.join("."), if name == "weight" { "" } else { name })
}
