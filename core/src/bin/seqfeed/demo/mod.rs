//! `seqfeed demo`: writers, three kinds of subscriber and a restart, on a temporary redb file.

mod folder;
mod script;
mod subscriber;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::thread::{self, ScopedJoinHandle};

use anyhow::{Result, anyhow, ensure};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Durability, Seqno, partition_of};

use script::Step;
use subscriber::Subscriber;

const DOCUMENTS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("documents");
const PARTITIONS: u16 = 4;
/// Small, so that the late and the stalled subscribers fall out of memory.
const BUDGET_KIB: usize = 512;
const WRITERS: u16 = 2;
const STEPS_PER_COMMIT: usize = 50;
const COMMITS_PER_SYNC: usize = 4;

type State = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(clap::Args)]
pub struct Arguments {
    /// JSON Lines to write (up to 256 MiB; `-` is standard input), in place of generated documents
    #[arg(requires = "key")]
    file: Option<PathBuf>,
    /// The field that holds each document's key
    #[arg(long, value_name = "FIELD", requires = "file")]
    key: Option<String>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let steps = match (&arguments.file, &arguments.key) {
        (Some(file), Some(key)) => script::read(file, key)?,
        _ => script::generate(),
    };
    let folder = folder::create()?;
    let file = folder.path().join("demo.redb");
    folder::private_file(&file)?;
    let mut subscribers =
        ["live", "late", "stalled"].map(|name| Subscriber::new(name, folder.path()));
    writeln!(
        out,
        "{} changes from {WRITERS} writers, to {PARTITIONS} partitions of a temporary redb file, with {BUDGET_KIB} KiB of log.",
        steps.len()
    )?;

    let (before, after) = steps.split_at(steps.len().div_ceil(2));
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
        stored == script::outcome(&steps),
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

/// Opens the file, writes `steps` while the subscribers do as their names say, and closes it.
fn one_run(
    file: &Path,
    steps: &[Step],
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
    let (engine, ends) = (feed.engine(), last_seqnos(&feed, steps)?);
    let [live, late, stalled] = subscribers;
    let (early_steps, later_steps) = steps.split_at(steps.len().div_ceil(2));

    let mut live_feed = live.subscribe(engine, &ends)?;
    let mut stalled_feed = stalled.subscribe(engine, &ends)?;
    thread::scope(|scope| {
        let live = scope.spawn(|| live.read_to_the_end(&mut live_feed));
        let written = (|| {
            write(&feed, early_steps)?;
            let _held = stalled.read_one(&mut stalled_feed)?;
            let mut late_feed = late.subscribe(engine, &ends)?;
            let late = scope.spawn(move || late.read_to_the_end(&mut late_feed));
            write(&feed, later_steps)?;
            join(late)
        })();
        // Nobody may be left waiting for changes that will never come.
        written.inspect_err(|_| engine.close()).and(join(live))
    })?;
    if in_the_end == Stalled::CatchesUp {
        stalled.read_to_the_end(&mut stalled_feed)?;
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

/// Where each partition will end once `steps` are written.
fn last_seqnos(feed: &RedbFeed, steps: &[Step]) -> Result<Vec<Seqno>> {
    let high = |id| Ok(feed.engine().partition(id)?.high_seqno());
    let mut ends = (0..PARTITIONS).map(high).collect::<Result<Vec<_>>>()?;
    for step in steps {
        ends[usize::from(partition_of(&step.key, PARTITIONS))].0 += 1;
    }
    Ok(ends)
}

/// Each key has one writer, so its last step is the one that stays.
fn write(feed: &RedbFeed, steps: &[Step]) -> Result<()> {
    thread::scope(|scope| {
        let writers = Vec::from_iter((0..WRITERS).map(|writer| {
            let own = move |step: &&Step| {
                partition_of(&step.key, WRITERS * PARTITIONS) / PARTITIONS == writer
            };
            scope.spawn(move || commit(feed, &Vec::from_iter(steps.iter().filter(own))))
        }));
        writers.into_iter().try_for_each(join)
    })?;
    Ok(feed.sync()?)
}

fn commit(feed: &RedbFeed, steps: &[&Step]) -> Result<()> {
    for (steps, number) in steps.chunks(STEPS_PER_COMMIT).zip(1..) {
        let mut transaction = feed.begin_write()?;
        if number % COMMITS_PER_SYNC != 0 {
            transaction.set_durability(Durability::Buffered);
        }
        let mut table = transaction.open_table(DOCUMENTS)?;
        for Step { key, value } in steps {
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

fn read_with_plain_redb(file: &Path) -> Result<State> {
    let database = Database::open(file)?;
    let table = database.begin_read()?.open_table(DOCUMENTS)?;
    let mut state = State::new();
    for row in table.iter()? {
        let (key, value) = row?;
        state.insert(key.value().to_vec(), value.value().to_vec());
    }
    Ok(state)
}

fn checksum(state: &State) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for part in state.iter().flat_map(|(key, value)| [key, value]) {
        hasher.update(&(part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    hasher.finalize()
}
