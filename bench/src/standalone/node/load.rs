//! The rows `node_load_growth` and `node_get_during_load`: `seqfeed load` of random keys.

use std::io::{BufWriter, Read, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use seqfeed::Durability;
use tempfile::NamedTempFile;

use super::NodeRun;
use super::served::{ServedNode, command};
use crate::databases::{Database, DatabaseKind};
use crate::process::{Process, Usage};
use crate::standalone::Measurement;
use crate::tcp::runtime;

const DOCUMENT_BYTES: usize = 110;
/// About what a node commits and syncs at once.
const COMMIT_DOCUMENTS: usize = 16_384;
/// What `load` sorts at once.
const ROUND_DOCUMENTS: usize = 1 << 18;
const READ_INTERVAL: Duration = Duration::from_millis(1);
const SLOW_READ: Duration = Duration::from_millis(5);

fn key(id: u64) -> String {
    format!("{:016x}", fastrand::Rng::with_seed(id).u64(..))
}

fn document(key: &str) -> String {
    format!(r#"{{"id":"{key}","text":"{key:.<75}"}}"#)
}

/// A `seqfeed load` that is under way.
pub struct RunningLoad {
    process: Process,
    documents: u64,
    _file: NamedTempFile,
}

impl RunningLoad {
    pub fn start(
        run: &NodeRun,
        node: &ServedNode,
        ids: Range<u64>,
        options: &[&str],
    ) -> Result<Self> {
        let mut file = BufWriter::new(NamedTempFile::new()?);
        (ids.clone()).try_for_each(|id| writeln!(file, "{}", document(&key(id))))?;
        let file = file.into_inner()?;
        let mut load = command(&run.program, &["load", "--key", "id", &node.address]);
        Ok(Self {
            process: Process(load.args(options).arg(file.path()).spawn()?),
            documents: ids.end - ids.start,
            _file: file,
        })
    }

    pub fn finish(mut self) -> Result<()> {
        let mut printed = String::new();
        (self.process.0.stdout.as_mut().context("no pipe")?).read_to_string(&mut printed)?;
        ensure!(
            printed == format!("Loaded {} documents.\n", self.documents),
            "the load failed"
        );
        Ok(())
    }
}

/// Returns what a new node uses for the load, its compaction included, and the load's time.
fn load_node(run: &NodeRun, documents: u64, options: &[&str]) -> Result<(Usage, Duration)> {
    let node = ServedNode::start(&run.program, &[])?;
    let before = node.usage_at_rest()?;
    let load = RunningLoad::start(run, &node, 0..documents, options)?;
    let start = Instant::now();
    load.finish()?;
    let (elapsed, usage) = (start.elapsed(), node.usage_at_rest()?.since(before));
    ensure!(
        node.metric("changes_total")? == documents,
        "the node has other changes"
    );
    Ok((usage, elapsed))
}

/// Loads the same rows into plain redb, in synced commits, with each `round` of them sorted first.
fn load_redb(documents: u64, round: usize) -> Result<Usage> {
    let mut keys = Vec::from_iter((0..documents).map(key));
    keys.chunks_mut(round).for_each(<[String]>::sort_unstable);
    let values = Vec::from_iter(keys.iter().map(|key| document(key)));
    let folder = tempfile::tempdir()?;
    let database = Database::open(folder.path(), DatabaseKind::Redb, None)?;
    let before = Usage::of(std::process::id())?;
    for (keys, values) in keys
        .chunks(COMMIT_DOCUMENTS)
        .zip(values.chunks(COMMIT_DOCUMENTS))
    {
        let rows = keys
            .iter()
            .map(String::as_bytes)
            .zip(values.iter().map(String::as_bytes));
        database.commit(rows, Durability::Synced)?;
    }
    Ok(Usage::of(std::process::id())?.since(before))
}

/// Compares a load with one of ten times the documents. The short one varies more, so it is the
/// median of up to five.
pub fn growth(run: &NodeRun) -> Result<Vec<Measurement>> {
    let (few, many) = if run.brief {
        (3000, 30_000)
    } else {
        (200_000, 2_000_000)
    };
    let median = |load: &dyn Fn() -> Result<Usage>| {
        let mut all = (0..run.rounds.min(5))
            .map(|_| load())
            .collect::<Result<Vec<_>>>()?;
        all.sort_by(|a, b| a.cpu_seconds.total_cmp(&b.cpu_seconds));
        anyhow::Ok(all[all.len() / 2])
    };
    let small = median(&|| Ok(load_node(run, few, &[])?.0))?;
    let (large, elapsed) = load_node(run, many, &[])?;
    let unsorted = |documents| Ok(load_node(run, documents, &["--in-order"])?.0);
    let unsorted = (median(&|| unsorted(few))?, unsorted(many)?);
    let redb = |round| anyhow::Ok((median(&|| load_redb(few, round))?, load_redb(many, round)?));
    let (plain, sorted) = (redb(1)?, redb(ROUND_DOCUMENTS)?);
    // A brief load may take less than one tick of the clock.
    let growth = |(small, large): (Usage, Usage)| large.cpu_seconds / small.cpu_seconds.max(0.01);
    let per_byte =
        |usage: Usage, documents| usage.written_bytes / (documents as f64 * DOCUMENT_BYTES as f64);
    Ok(Measurement::all([
        ("small_cpu_seconds", small.cpu_seconds),
        ("large_cpu_seconds", large.cpu_seconds),
        ("cpu_growth", growth((small, large))),
        ("small_written_per_byte", per_byte(small, few)),
        ("large_written_per_byte", per_byte(large, many)),
        (
            "large_documents_per_second",
            many as f64 / elapsed.as_secs_f64(),
        ),
        ("in_order_cpu_growth", growth(unsorted)),
        ("in_order_written_per_byte", per_byte(unsorted.1, many)),
        ("redb_cpu_growth", growth(plain)),
        ("redb_written_per_byte", per_byte(plain.1, many)),
        ("sorted_redb_cpu_growth", growth(sorted)),
        ("sorted_redb_written_per_byte", per_byte(sorted.1, many)),
    ]))
}

/// One client reads random documents of an earlier load, with a pause after each, during another.
///
/// A stall delays only one of its reads, so the share of the time in slow reads is reported too.
pub fn get_latency(run: &NodeRun) -> Result<Vec<Measurement>> {
    let (present, added) = if run.brief {
        (1000, 20_000)
    } else {
        (100_000, 1_000_000)
    };
    let node = ServedNode::start(&run.program, &[])?;
    RunningLoad::start(run, &node, 0..present, &[])?.finish()?;
    let (runtime, mut times) = (runtime()?, Vec::new());
    let mut client = runtime.block_on(node.connect())?;
    let mut load = RunningLoad::start(run, &node, present..present + added, &[])?;
    let start = Instant::now();
    while times.is_empty() || load.process.0.try_wait()?.is_none() {
        let (key, asked) = (key(fastrand::u64(..present)), Instant::now());
        let found = runtime.block_on(client.get(&key.as_str().into()))?;
        times.push(asked.elapsed());
        let value = found.map(|found| found.content.value);
        ensure!(
            value == Some(document(&key).into()),
            "a read gave another document"
        );
        std::thread::sleep(READ_INTERVAL);
    }
    let elapsed = start.elapsed();
    load.finish()?;
    times.sort_unstable();
    let slow: Duration = times.iter().filter(|&&time| time > SLOW_READ).sum();
    let micros = |percent: usize| times[(times.len() - 1) * percent / 100].as_secs_f64() * 1e6;
    Ok(Measurement::all([
        ("reads", times.len() as f64),
        ("p50_us", micros(50)),
        ("p99_us", micros(99)),
        ("longest_us", micros(100)),
        (
            "share_of_time_in_reads_over_5_ms",
            slow.div_duration_f64(elapsed),
        ),
    ]))
}

#[test]
fn a_document_has_the_size_that_bytes_written_are_divided_by() {
    assert_eq!(document(&key(1)).len(), DOCUMENT_BYTES);
}
