//! Runs seqfeed and its peers on the same work, and prints how many times as fast seqfeed is.

mod chart;
mod contest;
mod report;
mod rows;
mod watchdog;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Parser;
use seqfeed_bench::alone::{self, Figure};
use seqfeed_bench::work::Size;

use report::Report;
use rows::{ROWS, Scale};
use watchdog::watch;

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
}

type Measure = fn(u16) -> Result<Vec<Figure>>;

/// The rows that have no peer. One that runs for a time takes a second a round, up to five.
const ALONE: &[(&str, Measure)] = &[
    ("latency_at_10k", |rounds| {
        alone::latency(10_000, seconds(rounds))
    }),
    ("latency_at_1m", |rounds| {
        alone::latency(1_000_000, seconds(rounds))
    }),
    ("idle_cpu", |rounds| alone::idle_cpu(seconds(rounds))),
    ("replica_apply", alone::replica_apply),
    ("takeover_pause", alone::takeover_pause),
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
    } = Arguments::parse();
    let sizes = [(Size::Small, ""), (Size::Large, "_1k")];
    let contests = Vec::from_iter(sizes.into_iter().flat_map(|(size, suffix)| {
        (ROWS.iter()).map(move |row| (format!("{}{suffix}", row.name), row, size))
    }));
    let mut known = Vec::from_iter(contests.iter().map(|(name, ..)| name.as_str()));
    known.extend(ALONE.iter().map(|&(name, _)| name));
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

    let report = if json { Report::Json } else { Report::Table };
    report.begin(rounds)?;
    let mut charted = Vec::new();
    for (name, row, size) in contests.iter().filter(|(name, ..)| is_chosen(name)) {
        let run = || match (row.set_up)(Scale { size: *size, brief })? {
            Ok(contest) => contest.run(rounds).map(Ok),
            Err(reason) => Ok(Err(reason)),
        };
        let outcome = match watch(name, rounds, run)? {
            Ok(outcome) => outcome,
            Err(reason) => {
                report.skipped(name, reason)?;
                continue;
            }
        };
        let is_small = *size == Size::Small;
        report.outcome(name, row.against, row.target.filter(|_| is_small), &outcome)?;
        charted.extend(is_small.then_some((*row, outcome)));
    }
    if let Some(path) = chart {
        chart::draw(&path, &charted).context("the chart")?;
    }
    for &(name, measure) in ALONE.iter().filter(|(name, _)| is_chosen(name)) {
        report.figures(name, &watch(name, rounds, || measure(rounds))?)?;
    }
    Ok(())
}
