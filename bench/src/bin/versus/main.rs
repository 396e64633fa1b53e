//! Runs seqfeed and its peers on the same work, and prints how many times as fast seqfeed is.
//!
//! A machine's speed drifts, so the two sides take turns in short rounds, and a ratio is the
//! median of the ratios of those pairs.

mod rows;

use std::io::Write;

use anyhow::{Context, Result, bail};
use clap::Parser;

use rows::{Contest, ROWS};
use seqfeed_bench::work::{KEY_BYTES, VALUE_BYTES, WINDOW_CHANGES};

#[derive(Parser)]
#[command(about = "Compares seqfeed with its peers")]
struct Arguments {
    /// Rows to run; all by default
    names: Vec<String>,
    /// Print one line of JSON for each row
    #[arg(long)]
    json: bool,
    /// Timed rounds for each side
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

/// Medians over the rounds. Rates are in changes a second.
struct Outcome {
    ours: f64,
    theirs: f64,
    ratio: f64,
    ratio_range: (f64, f64),
}

fn measure(mut contest: Contest, rounds: u16) -> Result<Outcome> {
    // The first pair warms the caches and the allocator.
    (contest.ours)()?;
    (contest.theirs)()?;
    let mut pairs = Vec::new();
    for _ in 0..rounds {
        pairs.push(((contest.ours)()?, (contest.theirs)()?));
    }
    let sorted = |figure: fn(&(f64, f64)) -> f64| {
        let mut figures = Vec::from_iter(pairs.iter().map(figure));
        figures.sort_by(f64::total_cmp);
        figures
    };
    let median = |all: &[f64]| f64::midpoint(all[(all.len() - 1) / 2], all[all.len() / 2]);
    let ratios = sorted(|(ours, theirs)| ours / theirs);
    Ok(Outcome {
        ours: median(&sorted(|pair| pair.0)),
        theirs: median(&sorted(|pair| pair.1)),
        ratio: median(&ratios),
        ratio_range: (ratios[0], ratios[ratios.len() - 1]),
    })
}

fn main() -> Result<()> {
    let Arguments {
        names,
        json,
        rounds,
    } = Arguments::parse();
    let known = Vec::from_iter(ROWS.iter().map(|row| row.name));
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        bail!(
            "there is no row {unknown:?}; the rows are {}",
            known.join(", ")
        );
    }
    eprintln!(
        "{KEY_BYTES} B keys and {VALUE_BYTES} B values; one writer thread; one reader thread that checksums every byte.\n\
         Against channels, seqfeed is the engine alone, over a store that keeps nothing. Its writer is held\n\
         to {WINDOW_CHANGES} changes ahead of the reader, which is the channels' capacity, and a backfill fails the round.\n\
         Medians of {rounds} alternating rounds; rates in million changes a second.\n"
    );
    let mut out = std::io::stdout().lock();
    if !json {
        writeln!(
            out,
            "{:<22}{:>9}{:>9}{:>8}  {:<14}against",
            "", "seqfeed", "peer", "ratio", "range"
        )?;
    }
    for row in ROWS
        .iter()
        .filter(|row| names.is_empty() || names.iter().any(|name| name == row.name))
    {
        let outcome = (row.set_up)()
            .and_then(|contest| measure(contest, rounds))
            .context(row.name)?;
        let Outcome {
            ours,
            theirs,
            ratio,
            ratio_range: (low, high),
        } = outcome;
        if json {
            writeln!(out, r#"{{"name":"{}","ratio":{ratio:.3}}}"#, row.name)?;
        } else {
            let (ours, theirs, range) = (ours / 1e6, theirs / 1e6, format!("{low:.2}-{high:.2}"));
            writeln!(
                out,
                "{:<22}{ours:>9.2}{theirs:>9.2}{ratio:>8.2}  {range:<14}{}",
                row.name, row.against
            )?;
        }
    }
    Ok(())
}
