//! `seqfeed watch`: attaches a feed to a SQLite database, and prints its changes as `tail` does.
//!
//! Signals are caught only once the feed is attached. Until then one ends the process, which loses
//! nothing.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use seqfeed::Config;
use seqfeed::stores::sqlite::SqliteFeed;
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::output::note;
use crate::signals::StopSignals;
use crate::sqlite::{Attachment, describe};
use crate::tail::lines::LineFormat;
use crate::tail::{self, ChangeFilter, Origin, Source, StandardOutput};

#[derive(clap::Args)]
pub struct WatchArguments {
    /// The SQLite database. It gets a log and triggers, and the folder FILE-seqfeed beside it
    #[arg(value_name = "FILE")]
    database: PathBuf,
    /// Only this table. Can be given more than once [default: all]
    #[arg(long, value_name = "NAME")]
    table: Vec<String>,
    /// Resume from this file if it exists, and keep it up to date
    #[arg(long, value_name = "FILE")]
    position: Option<PathBuf>,
    /// Stop once all that the database has now has been printed
    #[arg(long)]
    to_now: bool,
    /// Print each row as JSON, and not as a string. Its line then has "json":true
    #[arg(long)]
    json_values: bool,
    /// Remove all that `watch` has added, and print nothing
    #[arg(long, conflicts_with_all = ["table", "position", "to_now", "json_values"])]
    detach: bool,
}

pub fn run(arguments: WatchArguments) -> Result<()> {
    if arguments.detach {
        return detach(&arguments.database);
    }
    // An error ends the command, which then prints it.
    let warnings = filter_fn(|event| *event.level() == Level::WARN);
    let lines = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(io::stderr);
    let lines = lines.log_internal_errors(false).with_filter(warnings);
    tracing_subscriber::registry().with(lines).init();
    crate::block_on(watch(arguments))
}

async fn watch(arguments: WatchArguments) -> Result<()> {
    let printer = StandardOutput::printer(arguments.position.as_deref(), false)?;
    let mut saved = printer.resume_point();
    saved.delivered.extend(saved.printed.into_values());
    let attachment = Attachment {
        path: &arguments.database,
        tables: &arguments.table,
        config: Config::new(),
        partitions: None,
        // A short run would end before the background comparison did, time after time.
        verify: arguments.to_now,
        resumed: (arguments.position.as_deref()).map(|file| (file, saved.delivered)),
    };
    let feed = Arc::new(attachment.attach()?);
    let collections = arguments.table.iter().map(|name| {
        (feed.collection(name)).with_context(|| format!("the database has no table {name:?}"))
    });
    let source = Source {
        name: None,
        origin: Origin::Sqlite(Arc::clone(&feed)),
        partitions: None,
        filter: ChangeFilter {
            collections: collections.collect::<Result<_>>()?,
            ..ChangeFilter::default()
        },
        to_now: arguments.to_now,
        history: tail::HistoryRequest::default(),
        format: LineFormat {
            json_values: arguments.json_values,
            ..LineFormat::default()
        },
    };
    let printed = tail::print(&source, printer, &mut StopSignals::catch()?, false).await;
    drop(source);
    // The feed's own error says the same as the end of its stream, in fewer words.
    let closed = Arc::into_inner(feed).map_or(Ok(()), SqliteFeed::close);
    closed.with_context(|| format!("cannot watch {}", arguments.database.display()))?;
    printed
}

fn detach(database: &Path) -> Result<()> {
    let path = database.display();
    let (names, folder) =
        SqliteFeed::detach(database).with_context(|| format!("cannot detach from {path}"))?;
    if !names.is_empty() {
        note(&format!("removed {} from {path}", describe(&names)));
    }
    match folder {
        Some(folder) => note(&format!("removed {}", folder.display())),
        None if names.is_empty() => note(&format!("{path} has no feed")),
        None => {}
    }
    Ok(())
}
