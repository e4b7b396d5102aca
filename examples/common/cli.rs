//! How every command ends: a refusal is a message and exit status 1.

use std::process::ExitCode;

pub fn run<Command: clap::Parser>(command: impl FnOnce(Command) -> anyhow::Result<()>) -> ExitCode {
    let parsed = Command::try_parse().unwrap_or_else(|error| {
        let _ = error.print();
        std::process::exit(error.use_stderr().into())
    });
    match command(parsed) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
