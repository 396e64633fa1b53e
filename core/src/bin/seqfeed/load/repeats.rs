//! Counting the documents that replace an earlier one of the same load.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use seqfeed::net::Write;

/// Their hashes fill a table of 72 MiB.
const MAX_KEYS: usize = 7_000_000;

pub struct Repeats {
    hasher: RandomState,
    /// Two keys share a hash in about one of a million loads that fill this.
    hashes: HashSet<u64>,
    max_keys: usize,
    count: u64,
    /// Whether a key was not remembered, so that its repeats cannot be counted.
    has_overflowed: bool,
}

impl Repeats {
    pub fn new() -> Self {
        Self {
            hasher: RandomState::new(),
            hashes: HashSet::new(),
            max_keys: MAX_KEYS,
            count: 0,
            has_overflowed: false,
        }
    }

    pub fn note(&mut self, writes: &[Write]) {
        for write in writes {
            let hash = self.hasher.hash_one(&write.key);
            if self.hashes.contains(&hash) {
                self.count += 1;
            } else if self.hashes.len() < self.max_keys {
                self.hashes.insert(hash);
            } else {
                self.has_overflowed = true;
            }
        }
    }

    /// What to add to a sentence that says how many were loaded. It is empty if none was replaced.
    pub fn remark(&self) -> String {
        let replaced = format!(
            "{} of them replaced an earlier one with the same key",
            self.count
        );
        match (self.count, self.has_overflowed) {
            (0, false) => String::new(),
            (_, false) => format!("; {replaced}"),
            (_, true) => format!(
                "; at least {replaced} (only the first {} keys were remembered)",
                self.max_keys
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_its_limit_it_stops_growing_and_says_so() {
        let mut repeats = Repeats {
            max_keys: 2,
            ..Repeats::new()
        };
        repeats.note(&["a", "b", "c", "c", "a"].map(Write::delete));
        assert_eq!(repeats.hashes.len(), 2);
        assert!(repeats.remark().starts_with("; at least 1 of them"));
    }
}
