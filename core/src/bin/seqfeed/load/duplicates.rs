//! Counts the documents that replace an earlier one of the same load, for the summary of `load`.
//!
//! Only a hash of each key is kept, and past `MAX_KEYS` the count is a lower bound.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use seqfeed::net::Key;

/// The hashes of this many keys fill a table of 72 MiB.
const MAX_KEYS: usize = 7_000_000;

pub struct DuplicateKeys {
    hasher: RandomState,
    /// Two keys share a hash in about one of a million loads that fill this.
    hashes: HashSet<u64>,
    max_keys: usize,
    count: u64,
    /// Whether a key was not remembered, so that its repeats cannot be counted.
    has_overflowed: bool,
}

impl DuplicateKeys {
    pub fn new() -> Self {
        Self {
            hasher: RandomState::new(),
            hashes: HashSet::new(),
            max_keys: MAX_KEYS,
            count: 0,
            has_overflowed: false,
        }
    }

    pub fn record(&mut self, key: &Key) {
        let hash = self.hasher.hash_one(key);
        if self.hashes.contains(&hash) {
            self.count += 1;
        } else if self.hashes.len() < self.max_keys {
            self.hashes.insert(hash);
        } else {
            self.has_overflowed = true;
        }
    }

    /// Returns a clause for the sentence that counts the documents loaded. It may be empty.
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
    fn past_the_limit_the_set_stops_growing_and_the_count_is_a_lower_bound() {
        let mut duplicates = DuplicateKeys {
            max_keys: 2,
            ..DuplicateKeys::new()
        };
        for key in ["a", "b", "c", "c", "a"] {
            duplicates.record(&key.into());
        }
        assert_eq!(duplicates.hashes.len(), 2);
        assert!(duplicates.remark().starts_with("; at least 1 of them"));
    }
}
