//! The work of a round, which is the same for every contestant.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

pub const KEY_BYTES: usize = 16;
pub const VALUE_BYTES: usize = 100;

/// How far a writer may be ahead of its reader: a channel's capacity, and seqfeed's window.
pub const WINDOW_CHANGES: u64 = 16_384;

/// Distinct keys and values, few enough to stay in the writer's cache.
const SAMPLES: usize = 128;

/// The changes to write, and how.
#[derive(Debug)]
pub struct Work {
    samples: Vec<(Vec<u8>, Vec<u8>)>,
    /// How many changes a round writes.
    pub changes: u64,
    /// How many go in one transaction, or one message.
    pub per_publish: u64,
    /// How many subscribers the one reading thread drains.
    pub subscribers: usize,
}

impl Work {
    /// `changes` is rounded up to whole windows.
    pub fn new(changes: u64, per_publish: u64, subscribers: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes = |len| (0..len).map(|_| random.u8(..)).collect::<Vec<u8>>();
        Self {
            samples: (0..SAMPLES)
                .map(|_| (bytes(KEY_BYTES), bytes(VALUE_BYTES)))
                .collect(),
            changes: changes.max(1).next_multiple_of(WINDOW_CHANGES),
            per_publish,
            subscribers,
        }
    }

    /// The key and the value of change number `index`. The compiler cannot know their lengths.
    #[inline]
    pub fn change(&self, index: u64) -> (&[u8], &[u8]) {
        let (key, value) = &self.samples[index as usize % SAMPLES];
        (key, value)
    }

    /// What each subscriber must have counted by the end of a round.
    fn expected(&self) -> Tally {
        let mut tally = Tally::default();
        for (key, value) in (0..self.changes).map(|index| self.change(index)) {
            tally.add(key, value);
        }
        tally
    }

    /// Runs `write` on a thread of its own and `read` on this one, and checks what was read.
    /// Returns the time from the start to the reader's last checksum.
    pub fn time(
        &self,
        write: impl FnOnce() -> Result<()> + Send,
        read: impl FnOnce(&mut [Tally]) -> Result<()>,
    ) -> Result<Duration> {
        let mut tallies = vec![Tally::default(); self.subscribers];
        let elapsed = std::thread::scope(|scope| {
            let start = Instant::now();
            let writer = scope.spawn(write);
            let read = read(&mut tallies);
            let elapsed = start.elapsed();
            let written = writer.join().map_err(|_| anyhow!("the writer panicked"))?;
            read.and(written).map(|()| elapsed)
        })?;
        let expected = self.expected();
        for tally in black_box(tallies) {
            ensure!(
                tally == expected,
                "a subscriber counted {tally:?}, not {expected:?}"
            );
        }
        Ok(elapsed)
    }
}

/// What one subscriber has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub changes: u64,
    checksum: u64,
    /// The sum of all the checksums so far, which differs if changes come in another order.
    order: u64,
}

impl Tally {
    /// Reads every byte.
    #[inline]
    pub fn add(&mut self, key: &[u8], value: &[u8]) {
        self.changes += 1;
        self.checksum = self
            .checksum
            .wrapping_add(sum(key))
            .wrapping_add(sum(value));
        self.order = self.order.wrapping_add(self.checksum);
    }

    /// Whether both have read the same changes, in whatever order.
    pub fn has_the_changes_of(&self, other: &Self) -> bool {
        (self.changes, self.checksum) == (other.changes, other.checksum)
    }
}

#[inline]
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    let rest = rest.iter().map(|&byte| u64::from(byte));
    words.fold(0, u64::wrapping_add).wrapping_add(rest.sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(spoil: impl Fn(u64, &mut Vec<u8>) -> bool) -> Result<Duration> {
        let work = Work::new(1, 1, 1);
        let read = |tallies: &mut [Tally]| {
            for index in 0..work.changes {
                let (key, value) = work.change(index);
                let mut value = value.to_vec();
                if spoil(index, &mut value) {
                    tallies[0].add(key, &value);
                }
            }
            Ok(())
        };
        work.time(|| Ok(()), read)
    }

    #[test]
    fn the_order_of_changes_counts() {
        let tally = |keys: [&[u8]; 2]| {
            let mut tally = Tally::default();
            keys.iter().for_each(|key| tally.add(key, b""));
            tally
        };
        assert_ne!(tally([b"a", b"b"]), tally([b"b", b"a"]));
    }

    #[test]
    fn a_round_fails_on_a_lost_change_or_any_wrong_byte() {
        assert!(round(|_, _| true).is_ok());
        assert!(round(|index, _| index != 7).is_err());
        for byte in [0, 50, VALUE_BYTES - 1] {
            let flip = |index, value: &mut Vec<u8>| {
                value[byte] ^= u8::from(index == 7);
                true
            };
            assert!(round(flip).is_err(), "byte {byte}");
        }
    }
}
