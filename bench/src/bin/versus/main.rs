//! Runs seqfeed and its peers on the same work, and prints how many times as fast seqfeed is.

mod chart;
mod comparison;
mod report;
mod rows;
mod watchdog;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Parser;
use seqfeed_bench::databases::DatabaseKind;
use seqfeed_bench::standalone::{self, Measurement, NODE_ROWS, NodeRun, SQLITE_WORKS};
use seqfeed_bench::workload::Size;

use report::OutputFormat;
use rows::{ROWS, Scale};
use watchdog::watch;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(about = "Compares seqfeed with its peers")]
struct Arguments {
    /// Rows to run; all by default
    names: Vec<String>,
    /// Leave this row out
    #[arg(long, value_name = "NAME")]
    skip: Vec<String>,
    /// Print one line of JSON for each row
    #[arg(long)]
    json: bool,
    /// Timed rounds for each side
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Work on less data, to check that the rows verify; the figures then mean nothing
    #[arg(long, conflicts_with = "chart")]
    brief: bool,
    /// Draw the ratios for 100 B values in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// The `seqfeed` command, for the rows that run nodes [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
}

type Measure = fn(u16) -> Result<Vec<Measurement>>;

/// The rows that have no peer. A row that runs for a set time takes a second a round, up to five.
const STANDALONE: &[(&str, Measure)] = &[
    ("latency_at_10k", |rounds| {
        standalone::latency(10_000, seconds(rounds))
    }),
    ("latency_at_1m", |rounds| {
        standalone::latency(1_000_000, seconds(rounds))
    }),
    ("idle_cpu", |rounds| standalone::idle_cpu(seconds(rounds))),
    ("replica_apply", standalone::replica_apply),
    ("takeover_pause", standalone::takeover_pause),
];

fn seconds(rounds: u16) -> u32 {
    rounds.min(5).into()
}

fn main() -> Result<()> {
    let Arguments {
        names,
        skip,
        json,
        rounds,
        brief,
        chart,
        program,
    } = Arguments::parse();
    let sizes = [(Size::Small, ""), (Size::Large, "_1k")];
    let comparisons = Vec::from_iter(sizes.into_iter().flat_map(|(size, suffix)| {
        (ROWS.iter()).map(move |row| (format!("{}{suffix}", row.name), row, size))
    }));
    let stores = [(DatabaseKind::Redb, "redb"), (DatabaseKind::Fjall, "fjall")];
    let feed_costs = Vec::from_iter(stores.into_iter().flat_map(|(kind, store)| {
        standalone::commit_works(kind)
            .map(move |work| (format!("feed_cost_{store}_{}", work.name), kind, work))
    }));
    let mut known = Vec::from_iter(comparisons.iter().map(|(name, ..)| name.as_str()));
    known.extend(STANDALONE.iter().map(|&(name, _)| name));
    known.extend(feed_costs.iter().map(|(name, ..)| name.as_str()));
    known.extend(SQLITE_WORKS.iter().map(|work| work.name));
    known.extend(NODE_ROWS.iter().map(|row| row.name));
    if let Some(unknown) = (names.iter().chain(&skip)).find(|name| !known.contains(&name.as_str()))
    {
        bail!(
            "there is no row {unknown:?}; the rows are {}",
            known.join(", ")
        );
    }
    let is_chosen = |name: &str| {
        let is_in = |list: &[String]| list.iter().any(|listed| listed == name);
        (names.is_empty() || is_in(&names)) && !is_in(&skip)
    };

    let report = if json {
        OutputFormat::Json
    } else {
        OutputFormat::Table
    };
    report.begin(rounds)?;
    let mut charted = Vec::new();
    for (name, row, size) in comparisons.iter().filter(|(name, ..)| is_chosen(name)) {
        let run = || match (row.set_up)(Scale { size: *size, brief })? {
            Ok(comparison) => comparison.run(rounds).map(Ok),
            Err(reason) => Ok(Err(reason)),
        };
        let summary = match watch(name, rounds, run)? {
            Ok(summary) => summary,
            Err(reason) => {
                report.skipped(name, reason)?;
                continue;
            }
        };
        let is_small = *size == Size::Small;
        report.summary(name, row.against, row.target.filter(|_| is_small), &summary)?;
        charted.extend(is_small.then_some((*row, summary)));
    }
    if let Some(path) = chart {
        chart::draw(&path, &charted).context("the chart")?;
    }
    for &(name, measure) in STANDALONE.iter().filter(|(name, _)| is_chosen(name)) {
        report.measurements(name, &watch(name, rounds, || measure(rounds))?)?;
    }
    for (name, kind, work) in feed_costs.iter().filter(|(name, ..)| is_chosen(name)) {
        let measure = || standalone::feed_cost(*kind, *work, rounds.min(3), brief);
        report.measurements(name, &watch(name, rounds, measure)?)?;
    }
    for work in SQLITE_WORKS.into_iter().filter(|work| is_chosen(work.name)) {
        let measure = || standalone::sqlite_feed_cost(work, rounds.min(3), brief);
        report.measurements(work.name, &watch(work.name, rounds, measure)?)?;
    }
    let program = program.unwrap_or(std::env::current_exe()?.with_file_name("seqfeed"));
    let run = NodeRun {
        program,
        rounds,
        brief,
    };
    for row in NODE_ROWS.iter().filter(|row| is_chosen(row.name)) {
        match watch(row.name, rounds, || row.run(&run))? {
            Ok(measurements) => report.measurements(row.name, &measurements)?,
            Err(reason) => report.skipped(row.name, reason)?,
        }
    }
    Ok(())
}
