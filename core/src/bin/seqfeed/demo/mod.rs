//! `seqfeed demo`: two writers, three subscribers and a restart, on a temporary redb file.
//!
//! The live subscriber reads from the start, the late one joins half way, and the stalled one holds
//! a batch and stops. The demo fails unless all three end with the same documents as the store.
//! `cluster` has the other demo, of a failover.

mod cluster;
mod folder;
mod subscriber;
mod workload;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::thread::{self, ScopedJoinHandle};

use anyhow::{Result, anyhow, ensure};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Batch, Config, Durability, Seqno, partition_of};

use crate::files::create_private;
use subscriber::Subscriber;
use workload::DemoChange;

const DOCUMENTS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("documents");
const PARTITIONS: u16 = 4;
/// The log is small, so that the late and the stalled subscribers need backfills.
const BUDGET_KIB: usize = 512;
const WRITERS: u16 = 2;
const CHANGES_PER_COMMIT: usize = 50;
const COMMITS_PER_SYNC: usize = 4;

type Contents = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(clap::Args)]
pub struct DemoArguments {
    /// JSON Lines, or a JSON array, to write (up to 256 MiB; `-` is standard input), in place of generated documents
    #[arg(requires = "key")]
    file: Option<PathBuf>,
    /// The field that holds each document's key, such as id, or user.id for a nested one
    #[arg(long, value_name = "FIELD", requires = "file")]
    key: Option<String>,
    /// Show a failover instead: start etcd and three nodes, and kill one under load. etcd must be on the PATH
    #[arg(long, conflicts_with_all = ["file", "key"])]
    cluster: bool,
}

pub fn run(arguments: &DemoArguments, out: &mut impl Write) -> Result<()> {
    if arguments.cluster {
        return cluster::run(out);
    }
    let changes = match (&arguments.file, &arguments.key) {
        (Some(file), Some(key)) => workload::read(file, key)?,
        _ => workload::generate(),
    };
    let folder = folder::create(|| ())?;
    let file = folder.path().join("demo.redb");
    create_private(&file)?;
    let mut subscribers =
        ["live", "late", "stalled"].map(|name| Subscriber::new(name, folder.path()));
    writeln!(
        out,
        "{} changes from {WRITERS} writers, to {PARTITIONS} partitions of a temporary redb file, with {BUDGET_KIB} KiB of log.",
        changes.len()
    )?;

    let (before, after) = changes.split_at(changes.len().div_ceil(2));
    writeln!(
        out,
        "\nFirst run: {} changes. The stalled subscriber reads one batch and stops.",
        before.len()
    )?;
    one_run(&file, before, &mut subscribers, Stalled::StaysStalled, out)?;
    writeln!(
        out,
        "\nAfter a restart: {} changes. Each subscriber resumes from its saved positions.",
        after.len()
    )?;
    one_run(&file, after, &mut subscribers, Stalled::CatchesUp, out)?;

    let stored = read_with_plain_redb(&file)?;
    writeln!(
        out,
        "\nPlain redb finds {} keys, with checksum {:08x}.",
        stored.len(),
        checksum(&stored)
    )?;
    ensure!(
        stored == workload::final_contents(&changes),
        "the store does not hold what was written"
    );
    for subscriber in &subscribers {
        subscriber.check(&stored)?;
    }
    writeln!(out, "All three subscribers agree with the store.")?;
    Ok(())
}

#[derive(PartialEq, Eq)]
enum Stalled {
    StaysStalled,
    CatchesUp,
}

/// Opens the file, writes `changes` while the subscribers do as their names say, and closes it.
fn one_run(
    file: &Path,
    changes: &[DemoChange],
    subscribers: &mut [Subscriber; 3],
    in_the_end: Stalled,
    out: &mut impl Write,
) -> Result<()> {
    let config = Config::new()
        .partitions(PARTITIONS)
        .memory_budget_bytes(BUDGET_KIB << 10);
    let feed = RedbFeed::attach(
        Database::create(file)?,
        Options::new(config).table(DOCUMENTS),
    )?;
    let (engine, ends) = (feed.engine(), last_seqnos(&feed, changes)?);
    let [live, late, stalled] = subscribers;
    let (early_changes, later_changes) = changes.split_at(changes.len().div_ceil(2));

    let mut live_subscription = live.subscribe(engine, &ends)?;
    let mut stalled_subscription = stalled.subscribe(engine, &ends)?;
    thread::scope(|scope| {
        let live = scope.spawn(|| live.read_to_the_end(&mut live_subscription));
        let written = (|| {
            write(&feed, early_changes)?;
            let _held = stalled.read_one(&mut stalled_subscription)?;
            let mut late_subscription = late.subscribe(engine, &ends)?;
            let late = scope.spawn(move || late.read_to_the_end(&mut late_subscription));
            write(&feed, later_changes)?;
            join(late)
        })();
        // After a failure, closing the engine stops the subscribers from waiting for ever.
        written.inspect_err(|_| engine.close()).and(join(live))
    })?;
    if in_the_end == Stalled::CatchesUp {
        stalled.read_to_the_end(&mut stalled_subscription)?;
    }

    for subscriber in subscribers {
        subscriber.save_and_report(out)?;
    }
    let stats = engine.stats();
    writeln!(
        out,
        "  {} backfills read the file; the log took {} KiB.",
        stats.backfills,
        stats.log_bytes >> 10
    )?;
    feed.close()?;
    Ok(())
}

/// Returns the high seqno that each partition will have once `changes` are written.
fn last_seqnos(feed: &RedbFeed, changes: &[DemoChange]) -> Result<Vec<Seqno>> {
    let high = |id| Ok(feed.engine().partition(id)?.high_seqno());
    let mut ends = (0..PARTITIONS).map(high).collect::<Result<Vec<_>>>()?;
    for change in changes {
        ends[usize::from(partition_of(&change.key, PARTITIONS))].0 += 1;
    }
    Ok(ends)
}

/// Writes on `WRITERS` threads. Each key has one writer, so its last change is the one that stays.
fn write(feed: &RedbFeed, changes: &[DemoChange]) -> Result<()> {
    thread::scope(|scope| {
        let writers = Vec::from_iter((0..WRITERS).map(|writer| {
            let own = move |change: &&DemoChange| {
                partition_of(&change.key, WRITERS * PARTITIONS) / PARTITIONS == writer
            };
            scope.spawn(move || commit(feed, &Vec::from_iter(changes.iter().filter(own))))
        }));
        writers.into_iter().try_for_each(join)
    })?;
    Ok(feed.sync()?)
}

fn commit(feed: &RedbFeed, changes: &[&DemoChange]) -> Result<()> {
    for (changes, number) in changes.chunks(CHANGES_PER_COMMIT).zip(1..) {
        let mut transaction = feed.begin_write()?;
        if number % COMMITS_PER_SYNC != 0 {
            transaction.set_durability(Durability::Buffered);
        }
        let mut table = transaction.open_table(DOCUMENTS)?;
        for DemoChange { key, value } in changes {
            match value {
                Some(value) => _ = table.insert(key, value)?,
                None => ensure!(table.remove(key)?.is_some(), "a key has gone missing"),
            }
        }
        drop(table);
        transaction.commit()?;
    }
    Ok(())
}

fn join(thread: ScopedJoinHandle<'_, Result<()>>) -> Result<()> {
    thread
        .join()
        .map_err(|_| anyhow!("a thread of the demo panicked"))?
}

fn read_with_plain_redb(file: &Path) -> Result<Contents> {
    let database = Database::open(file)?;
    let table = database.begin_read()?.open_table(DOCUMENTS)?;
    let mut contents = Contents::new();
    for row in table.iter()? {
        let (key, value) = row?;
        contents.insert(key.value().to_vec(), value.value().to_vec());
    }
    Ok(contents)
}

fn apply_batch(contents: &mut Contents, batch: &Batch) {
    for change in batch.changes() {
        match change.op().is_tombstone() {
            true => contents.remove(change.key()),
            false => contents.insert(change.key().to_vec(), change.value().to_vec()),
        };
    }
}

/// Counts the keys that only one side has, or whose values differ.
fn differing_keys(expected: &Contents, found: &Contents) -> usize {
    let wrong = (expected.iter()).filter(|&(key, value)| found.get(key) != Some(value));
    let surplus = found.keys().filter(|key| !expected.contains_key(*key));
    wrong.count() + surplus.count()
}

fn checksum(contents: &Contents) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for part in contents.iter().flat_map(|(key, value)| [key, value]) {
        hasher.update(&(part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    hasher.finalize()
}
