//! The `seqfeed` command: a small node on redb (`serve`), the tools that talk to one, and a feed
//! over SQLite (`watch`).
//!
//! This file parses the command line, calls the subcommand's module, and turns its error into a
//! message and an exit code. The command uses only the library's public API.

mod access;
mod admin;
mod backup;
mod check;
mod cluster;
mod collections;
mod compact;
mod demo;
mod documents;
mod files;
mod forward;
mod jsonl;
mod load;
mod output;
mod selection;
mod serve;
mod signals;
mod sqlite;
mod status;
mod subscribers;
mod tail;
mod text;
mod watch;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A change feed for storage engines: a small node, and the tools to run it
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node that stores documents and serves their changes, or serves a SQLite database's
    Serve(Box<serve::ServeArguments>),
    /// Print a node's changes as JSON Lines
    Tail(tail::TailArguments),
    /// Publish a node's changes to NATS JetStream
    Forward(forward::ForwardArguments),
    /// Print the changes to a SQLite database as JSON Lines
    Watch(watch::WatchArguments),
    /// Write each object of a JSON Lines file, or of a JSON array, as a document
    Load(load::LoadArguments),
    /// Write a document
    Put(documents::PutArguments),
    /// Print a document's value
    Get(documents::GetArguments),
    /// Delete a document
    Delete(documents::DeleteArguments),
    /// Show a node's roles, seqnos and lag, and its cluster
    Status(status::StatusArguments),
    /// List a node's named subscribers, and their lag
    Subscribers(subscribers::ListArguments),
    /// Drop a named subscriber, so that the node keeps nothing for it
    DropSubscriber(subscribers::DropArguments),
    /// List the collections
    Collections(collections::ListArguments),
    /// Add a collection to every partition
    CreateCollection(collections::CreateArguments),
    /// Delete a collection and all its documents, on every node
    DropCollection(collections::DropArguments),
    /// Move partitions to another node, while writes go on
    Move(admin::MoveArguments),
    /// Make the best surviving copy of each partition active, once its old node is gone
    Promote(admin::PromoteArguments),
    /// Let a node that has restarted take writes again, if no replica has taken its place
    Confirm(admin::ConfirmArguments),
    /// Say which nodes count for durable writes
    Topology(admin::TopologyArguments),
    /// Have a node follow another source, or rejoin the node that has replaced it
    Follow(admin::FollowArguments),
    /// Move every partition off a node of a cluster on etcd
    Drain(cluster::DrainArguments),
    /// Have a cluster on etcd give up a node that is gone for good
    Retire(cluster::RetireArguments),
    /// Form a cluster on etcd from nodes that have data: a manual cluster, or one whose etcd is lost
    Adopt(cluster::AdoptArguments),
    /// Copy a running node, or its whole cluster, into a new folder
    Backup(backup::BackupArguments),
    /// Look for damage in the folder of a node that is not running
    Check(check::CheckArguments),
    /// Shrink the store of a node that is not running
    Compact(compact::CompactArguments),
    /// Show a live, a late and a stalled subscriber ending up equal to the store
    Demo(demo::DemoArguments),
    /// Print the script with which a shell completes this command's arguments
    Completions {
        /// The shell that will read the script
        shell: Shell,
    },
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(arguments) => serve::run(*arguments),
        Command::Tail(arguments) => block_on(tail::run(arguments)),
        Command::Forward(arguments) => block_on(forward::run(arguments)),
        Command::Watch(arguments) => watch::run(arguments),
        Command::Load(arguments) => block_on(load::run(arguments)),
        Command::Put(arguments) => block_on(arguments.run()),
        Command::Get(arguments) => block_on(arguments.run()),
        Command::Delete(arguments) => block_on(arguments.run()),
        Command::Status(arguments) => block_on(status::run(arguments)),
        Command::Subscribers(arguments) => block_on(arguments.run()),
        Command::DropSubscriber(arguments) => block_on(arguments.run()),
        Command::Collections(arguments) => block_on(arguments.run()),
        Command::CreateCollection(arguments) => block_on(arguments.run()),
        Command::DropCollection(arguments) => block_on(arguments.run()),
        Command::Move(arguments) => block_on(arguments.run()),
        Command::Promote(arguments) => block_on(arguments.run()),
        Command::Confirm(arguments) => block_on(arguments.run()),
        Command::Topology(arguments) => block_on(arguments.run()),
        Command::Follow(arguments) => block_on(arguments.run()),
        Command::Drain(arguments) => block_on(arguments.run()),
        Command::Retire(arguments) => block_on(arguments.run()),
        Command::Adopt(arguments) => block_on(arguments.run()),
        Command::Backup(arguments) => block_on(backup::run(arguments)),
        Command::Check(arguments) => check::run(&arguments),
        Command::Compact(arguments) => compact::run(&arguments),
        Command::Demo(arguments) => demo::run(&arguments, &mut io::stdout().lock()),
        Command::Completions { shell } => print_completions(shell),
    }
}

fn print_completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "seqfeed", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Runs `command` on the main thread, where it may block on its output. A worker thread receives
/// signals meanwhile.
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
    let command = Cli::parse().command;
    let is_demo = matches!(command, Command::Demo(_));
    let Err(error) = run(command) else {
        return ExitCode::SUCCESS;
    };
    let closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    if error.downcast_ref().is_some_and(closed_pipe) {
        // The reader has all that it wants. But the demo is a check, and has not passed yet.
        return ExitCode::from(u8::from(is_demo));
    }
    let _ = writeln!(
        io::stderr(),
        "seqfeed: {}",
        output::printable(&format!("{error:#}"))
    );
    ExitCode::FAILURE
}
