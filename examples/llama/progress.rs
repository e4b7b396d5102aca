//! Progress bars, on standard error and only for a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn bar(task: &'static str, len: usize) -> ProgressBar {
    styled("{prefix:>10} [{bar:40}] {pos}/{len} {msg}", len as u64).with_prefix(task)
}

pub fn download_bar(file: &str, bytes: u64) -> ProgressBar {
    styled("{prefix} [{bar:40}] {bytes}/{total_bytes}", bytes).with_prefix(file.to_owned())
}

fn styled(template: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template)
        .expect("the template is valid")
        .progress_chars("=> ");
    ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear)
}
