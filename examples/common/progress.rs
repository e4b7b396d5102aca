//! Progress bars, on standard error and only for a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar whose message stands after it.
pub fn bar(task: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:>10} [{bar:40}] {percent:>3}% {msg}")
        .expect("the template is valid")
        .progress_chars("=> ");
    ProgressBar::new(len)
        .with_style(style)
        .with_prefix(task.to_owned())
        .with_finish(ProgressFinish::AndClear)
}

/// Shows how far a load or a conversion has come.
pub fn follow(bar: &ProgressBar, progress: burn_quant::checkpoint::Progress<'_>) {
    bar.set_length(progress.total);
    bar.set_position(progress.done);
}
