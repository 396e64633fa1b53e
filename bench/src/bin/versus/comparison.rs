//! Runs one comparison, in which seqfeed ("ours") and a peer ("theirs") take turns.
//!
//! A machine's speed drifts, so the rounds are short, and a ratio is the median of the ratios of
//! the pairs of rounds.

use anyhow::Result;
use seqfeed_bench::placement::round_trip;

/// Runs one round, and returns its rate in changes a second.
pub type Side = Box<dyn FnMut() -> Result<f64>>;

pub struct Comparison {
    pub ours: Side,
    pub theirs: Side,
}

/// Medians over the rounds.
pub struct Summary {
    pub ours: f64,
    pub theirs: f64,
    pub ratio: f64,
    pub lowest_ratio: f64,
    pub highest_ratio: f64,
    /// The round trip of a cache line between the two cores, measured just before each pair.
    pub round_trip_ns: f64,
}

impl Comparison {
    pub fn run(mut self, rounds: u16) -> Result<Summary> {
        // The first pair warms the caches and the allocator.
        (self.ours)()?;
        (self.theirs)()?;
        let mut pairs = Vec::new();
        for _ in 0..rounds {
            let round_trip_ns = round_trip().as_nanos() as f64;
            pairs.push(((self.ours)()?, (self.theirs)()?, round_trip_ns));
        }
        let sorted = |measurement: fn(&(f64, f64, f64)) -> f64| {
            let mut measurements = Vec::from_iter(pairs.iter().map(measurement));
            measurements.sort_by(f64::total_cmp);
            measurements
        };
        let median = |all: &[f64]| f64::midpoint(all[(all.len() - 1) / 2], all[all.len() / 2]);
        let ratios = sorted(|(ours, theirs, _)| ours / theirs);
        Ok(Summary {
            ours: median(&sorted(|pair| pair.0)),
            theirs: median(&sorted(|pair| pair.1)),
            ratio: median(&ratios),
            lowest_ratio: ratios[0],
            highest_ratio: ratios[ratios.len() - 1],
            round_trip_ns: median(&sorted(|pair| pair.2)),
        })
    }
}

#[test]
fn the_ratio_is_the_median_of_the_pairs_after_the_first() {
    let side = |rates: [f64; 4]| -> Side {
        let mut rates = rates.into_iter();
        Box::new(move || Ok(rates.next().unwrap()))
    };
    let comparison = Comparison {
        ours: side([1000.0, 2.0, 30.0, 40.0]),
        theirs: side([1.0, 1.0, 30.0, 10.0]),
    };
    let summary = comparison.run(3).unwrap();
    assert_eq!((summary.ours, summary.theirs), (30.0, 10.0));
    assert_eq!(
        (summary.lowest_ratio, summary.ratio, summary.highest_ratio),
        (1.0, 2.0, 4.0)
    );
}
