//! The `seqfeed` command. It uses only the library's public API.

mod access;
mod admin;
mod check;
mod demo;
mod documents;
mod jsonl;
mod load;
mod output;
mod selection;
mod serve;
mod signals;
mod status;
mod tail;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A change feed for storage engines: a small node, and the tools to run it
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node that stores documents, and serves them and their changes
    Serve(serve::Arguments),
    /// Print a node's changes as JSON Lines
    Tail(tail::Arguments),
    /// Write each line of a JSON Lines file as a document
    Load(load::Arguments),
    /// Write a document
    Put(documents::Put),
    /// Print a document's value
    Get(documents::Get),
    /// Delete a document
    Delete(documents::Delete),
    /// Show a node's roles, seqnos and lag
    Status(status::Arguments),
    /// Move partitions to another node, while writes go on
    Move(admin::Move),
    /// Make the best surviving copy of each partition active, once its old node is gone
    Promote(admin::Promote),
    /// Let a node that has restarted take writes again, if no replica has taken its place
    Confirm(admin::Confirm),
    /// Say which nodes count for durable writes
    Topology(admin::SetTopology),
    /// Have a node follow another source, or rejoin the node that has replaced it
    Follow(admin::Follow),
    /// Look for damage in the folder of a node that is not running
    Check(check::Arguments),
    /// Show a live, a late and a stalled subscriber ending up equal to the store
    Demo(demo::Arguments),
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(arguments) => serve::run(arguments),
        Command::Tail(arguments) => block_on(tail::run(arguments)),
        Command::Load(arguments) => block_on(load::run(arguments)),
        Command::Put(command) => block_on(command.run()),
        Command::Get(command) => block_on(command.run()),
        Command::Delete(command) => block_on(command.run()),
        Command::Status(arguments) => block_on(status::run(arguments)),
        Command::Move(command) => block_on(command.run()),
        Command::Promote(command) => block_on(command.run()),
        Command::Confirm(command) => block_on(command.run()),
        Command::Topology(command) => block_on(command.run()),
        Command::Follow(command) => block_on(command.run()),
        Command::Check(arguments) => check::run(&arguments),
        Command::Demo(arguments) => demo::run(&arguments, &mut io::stdout().lock()),
    }
}

/// The command has the main thread, where it may block on its output. Signals have another.
fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command);
    // A name lookup that has timed out may still be under way.
    runtime.shutdown_background();
    outcome
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    let is_a_check = matches!(command, Command::Demo(_));
    let Err(error) = run(command) else {
        return ExitCode::SUCCESS;
    };
    let closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    if error.downcast_ref().is_some_and(closed_pipe) {
        // Its reader has all that it wants. But a check that was cut short has not passed.
        return ExitCode::from(u8::from(is_a_check));
    }
    let _ = writeln!(
        io::stderr(),
        "seqfeed: {}",
        output::printable(&format!("{error:#}"))
    );
    ExitCode::FAILURE
}
