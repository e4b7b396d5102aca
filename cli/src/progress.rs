//! How far the work has come and the time left, on standard error.

use std::thread;
use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::exit::note;

/// How often a line is written where there is no terminal to draw a bar on.
const LOG_EVERY: Duration = Duration::from_secs(10);

/// A bar whose message stands after it.
pub fn bar(task: &str, len: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{prefix:>11} [{bar:30}] {percent:>3}%, {eta} left {msg}")
            .expect("the template is valid")
            .progress_chars("=> ");
    let bar = ProgressBar::new(len)
        .with_style(style)
        .with_prefix(task.to_owned())
        .with_finish(ProgressFinish::AndClear);
    if bar.is_hidden() {
        log(&bar);
    }
    bar
}

fn log(bar: &ProgressBar) {
    let watched = bar.downgrade();
    thread::spawn(move || {
        loop {
            thread::sleep(LOG_EVERY);
            let Some(bar) = watched.upgrade().filter(|bar| !bar.is_finished()) else { return };
            if let (done @ 1.., Some(len @ 1..)) = (bar.position(), bar.length()) {
                let left = HumanDuration(bar.eta());
                note(format!("{}: {}%, about {left} left", bar.prefix(), 100 * done / len));
            }
        }
    });
}

/// Shows how far a load or a conversion has come.
pub fn follow(bar: &ProgressBar, progress: burn_quant::checkpoint::Progress<'_>) {
    bar.set_length(progress.total);
    bar.set_position(progress.done);
}
