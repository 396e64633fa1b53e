//! The `seqfeed` command. It uses only the library's public API.

mod demo;
mod jsonl;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A change feed for storage engines
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show a live, a late and a stalled subscriber ending up equal to the store
    Demo(demo::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Demo(arguments) => demo::run(&arguments, &mut io::stdout().lock()),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    let closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    if !error.downcast_ref().is_some_and(closed_pipe) {
        let _ = writeln!(
            io::stderr(),
            "seqfeed: {}",
            printable(&format!("{error:#}"))
        );
    }
    ExitCode::FAILURE
}

/// Errors quote users' text, which must not be able to drive the terminal.
fn printable(message: &str) -> String {
    let escape = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    message.chars().map(escape).collect()
}
