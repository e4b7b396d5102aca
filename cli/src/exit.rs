//! How every command ends: a refusal is a message and exit status 1.

use std::io::{self, Write};
use std::process::ExitCode;

pub fn run<Command: clap::Parser>(command: impl FnOnce(Command) -> anyhow::Result<()>) -> ExitCode {
    let parsed = Command::try_parse().unwrap_or_else(|error| {
        let _ = error.print();
        std::process::exit(error.use_stderr().into())
    });
    let Err(error) = command(parsed) else { return ExitCode::SUCCESS };
    // Whoever was reading has seen enough.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    // Some errors tell of their causes themselves.
    let causes = error.chain().map(ToString::to_string);
    note(causes.fold("error".to_owned(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    }));
    ExitCode::FAILURE
}

/// As `eprintln!`, which panics if nobody is reading.
pub fn note(text: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Prints the `log`'s messages that pass this filter, or the one in `RUST_LOG`. The first call decides.
pub fn show_log(filter: &str) {
    env_logger::try_init_from_env(env_logger::Env::new().default_filter_or(filter)).ok();
}
