//! Prints the results of `versus`, as a table or as a line of JSON for each row.

use std::io::{self, Write};

use seqfeed_bench::standalone::Measurement;
use seqfeed_bench::workload::KEY_BYTES;
use serde_json::{Value, json};

use crate::comparison::Summary;

#[derive(Clone, Copy)]
pub enum OutputFormat {
    Table,
    Json,
}

impl OutputFormat {
    pub fn begin(self, rounds: u16) -> io::Result<()> {
        eprintln!(
            "{KEY_BYTES} B keys and 100 B values, or 1 KiB values in a row that ends in _1k. One thread writes, and one\n\
             checksums every byte. Against channels and rings, seqfeed is the engine alone, over a store that keeps\n\
             nothing. Its writer is held to about 2 MB ahead of the reader, which is the peers' capacity, and a backfill\n\
             fails the round. Medians of {rounds} alternating rounds; rates in million changes a second. The trip is a cache\n\
             line's from one core to the other and back, in nanoseconds: the peers' rates depend on it.\n"
        );
        match self {
            Self::Table => writeln!(
                io::stdout(),
                "{:<27}{:>9}{:>9}{:>8}{:>8}  {:<13}{:>5}  against",
                "",
                "seqfeed",
                "peer",
                "ratio",
                "target",
                "range",
                "trip"
            ),
            Self::Json => Ok(()),
        }
    }

    pub fn summary(
        self,
        name: &str,
        against: &str,
        target: Option<f64>,
        summary: &Summary,
    ) -> io::Result<()> {
        let &Summary {
            ours,
            theirs,
            ratio,
            lowest_ratio,
            highest_ratio,
            round_trip_ns,
        } = summary;
        let range = format!("{lowest_ratio:.2}-{highest_ratio:.2}");
        let goal = target.map_or(String::new(), |target| format!("{target:.2}"));
        let short = if target.is_some_and(|target| ratio < target) {
            "SHORT: "
        } else {
            ""
        };
        self.line(
            &format!(
                "{name:<27}{:>9.3}{:>9.3}{ratio:>8.2}{goal:>8}  {range:<13}{round_trip_ns:>5.0}  {short}{against}",
                ours / 1e6,
                theirs / 1e6
            ),
            &json!({
                "name": name,
                "ratio": rounded(ratio),
                "range": [rounded(lowest_ratio), rounded(highest_ratio)],
                "round_trip_ns": round_trip_ns,
                "target": target.map(rounded),
                "seqfeed_per_second": ours.round(),
                "peer_per_second": theirs.round(),
            }),
        )
    }

    pub fn skipped(self, name: &str, reason: &str) -> io::Result<()> {
        self.line(
            &format!("{name:<27}skipped: {reason}"),
            &json!({ "name": name, "skipped": reason }),
        )
    }

    pub fn measurements(self, name: &str, measurements: &[Measurement]) -> io::Result<()> {
        let (mut text, mut object) = (format!("{name:<27}"), json!({ "name": name }));
        for measurement in measurements {
            text += &format!("  {} {:.2}", measurement.name, measurement.value);
            object[&measurement.name] = rounded(measurement.value).into();
        }
        self.line(&text, &object)
    }

    fn line(self, text: &str, object: &Value) -> io::Result<()> {
        match self {
            Self::Table => writeln!(io::stdout(), "{text}"),
            Self::Json => writeln!(io::stdout(), "{object}"),
        }
    }
}

/// Rounds down, so that no row seems to reach a target that it missed.
fn rounded(value: f64) -> f64 {
    (value * 1000.0).floor() / 1000.0
}
