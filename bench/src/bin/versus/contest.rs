//! Two sides that take turns.
//!
//! A machine's speed drifts, so the rounds are short, and a ratio is the median of the ratios of
//! the pairs of rounds.

use anyhow::Result;

/// Runs one round, and returns its rate in changes a second.
pub type Side = Box<dyn FnMut() -> Result<f64>>;

pub struct Contest {
    pub ours: Side,
    pub theirs: Side,
}

/// Medians over the rounds.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub ours: f64,
    pub theirs: f64,
    pub ratio: f64,
    pub lowest_ratio: f64,
    pub highest_ratio: f64,
}

impl Contest {
    pub fn run(mut self, rounds: u16) -> Result<Outcome> {
        // The first pair warms the caches and the allocator.
        (self.ours)()?;
        (self.theirs)()?;
        let mut pairs = Vec::new();
        for _ in 0..rounds {
            pairs.push(((self.ours)()?, (self.theirs)()?));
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
            lowest_ratio: ratios[0],
            highest_ratio: ratios[ratios.len() - 1],
        })
    }
}

#[test]
fn the_ratio_is_the_median_of_the_pairs_after_the_first() {
    let side = |rates: [f64; 4]| -> Side {
        let mut rates = rates.into_iter();
        Box::new(move || Ok(rates.next().unwrap()))
    };
    let contest = Contest {
        ours: side([1000.0, 2.0, 30.0, 40.0]),
        theirs: side([1.0, 1.0, 30.0, 10.0]),
    };
    let expected = Outcome {
        ours: 30.0,
        theirs: 10.0,
        ratio: 2.0,
        lowest_ratio: 1.0,
        highest_ratio: 4.0,
    };
    assert_eq!(contest.run(3).unwrap(), expected);
}
