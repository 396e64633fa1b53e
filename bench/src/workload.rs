//! The workload of a round, which is the same for seqfeed and every peer. Each reader checksums
//! every byte, so a round fails if a change is lost, damaged or out of order.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::placement::on_two_cores;

pub const KEY_BYTES: usize = 16;

/// The number of distinct keys and values, which is small enough to stay in the writer's cache.
const SAMPLES: usize = 128;

/// The size of every value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Small = 100,
    Large = 1024,
}

impl Size {
    pub const fn value_bytes(self) -> usize {
        self as usize
    }

    pub const fn change_bytes(self) -> usize {
        KEY_BYTES + self.value_bytes()
    }

    /// Returns how many changes of this size hold about the bytes of `count` small ones.
    pub fn scale(self, count: u64) -> u64 {
        match self {
            Self::Small => count,
            Self::Large => count / 8,
        }
    }

    /// How far a writer may be ahead of its reader, in changes: a peer's capacity, and seqfeed's
    /// window. About 2 MB.
    pub fn window(self) -> u64 {
        self.scale(16_384)
    }
}

/// The changes to write, and how.
#[derive(Debug)]
pub struct Workload {
    samples: Box<[(Vec<u8>, Vec<u8>); SAMPLES]>,
    pub size: Size,
    /// How many changes a round writes.
    pub changes: u64,
    /// How many changes go in one transaction, or one message.
    pub per_publish: u64,
    /// How many subscribers the one reading thread drains.
    pub subscribers: usize,
}

impl Workload {
    /// One subscriber, one change per publish, and eight times the default memory budget.
    pub fn new(size: Size) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes = |len| (0..len).map(|_| random.u8(..)).collect::<Vec<u8>>();
        let sample = |_| (bytes(KEY_BYTES), bytes(size.value_bytes()));
        Self {
            samples: Box::new(std::array::from_fn(sample)),
            size,
            changes: size.scale(4 << 20),
            per_publish: 1,
            subscribers: 1,
        }
    }

    /// The numbers of the changes that start a publish.
    pub fn publishes(&self) -> impl Iterator<Item = u64> + use<> {
        let per_publish = self.per_publish;
        (0..self.changes / per_publish).map(move |index| index * per_publish)
    }

    /// The key and the value of change number `index`. The compiler cannot know their lengths.
    #[inline]
    pub fn change(&self, index: u64) -> (&[u8], &[u8]) {
        let (key, value) = &self.samples[index as usize % SAMPLES];
        (key, value)
    }

    /// Appends one publish's keys and values to `bytes`, end to end.
    #[inline]
    pub fn pack(&self, first: u64, bytes: &mut Vec<u8>) {
        for index in first..first + self.per_publish {
            let (key, value) = self.change(index);
            bytes.extend_from_slice(key);
            bytes.extend_from_slice(value);
        }
    }

    /// Packs one publish into one allocation, the cheapest way for a message to own borrowed bytes.
    #[inline]
    pub fn packed(&self, first: u64) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.per_publish as usize * self.size.change_bytes());
        self.pack(first, &mut bytes);
        bytes
    }

    /// Packs one publish for several owners.
    #[inline]
    pub fn shared(&self, first: u64, scratch: &mut Vec<u8>) -> Arc<[u8]> {
        scratch.clear();
        self.pack(first, scratch);
        Arc::from(&scratch[..])
    }

    /// Copies one change into `slot` with no allocation, which only works for a fixed size.
    #[inline]
    pub fn fill<const BYTES: usize>(&self, index: u64, slot: &mut [u8; BYTES]) {
        let (key, value) = self.change(index);
        slot[..KEY_BYTES].copy_from_slice(key);
        slot[KEY_BYTES..].copy_from_slice(value);
    }

    /// Counts the changes of a message.
    #[inline]
    pub fn unpack(&self, mut message: &[u8], tally: &mut Tally) {
        let mut sum = *tally;
        while let Some((change, rest)) = message.split_at_checked(self.size.change_bytes()) {
            let (key, value) = change.split_at(KEY_BYTES);
            sum.add(key, value);
            message = rest;
        }
        *tally = sum;
    }

    /// What each subscriber must have counted by the end of a round.
    pub fn expected(&self) -> Tally {
        let mut tally = Tally::default();
        for (key, value) in (0..self.changes).map(|index| self.change(index)) {
            tally.add(key, value);
        }
        tally
    }

    /// Times a round with [`race`], and checks what each subscriber has read.
    pub fn time(
        &self,
        write: impl FnOnce() -> Result<()> + Send,
        read: impl FnOnce(&mut [Tally]) -> Result<()> + Send,
    ) -> Result<Duration> {
        let mut tallies = vec![Tally::default(); self.subscribers];
        let elapsed = race(write, || read(&mut tallies))?;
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

/// Runs `write` and `read` on a core each. Returns the time from the start to the reader's last
/// checksum.
pub fn race(
    write: impl FnOnce() -> Result<()> + Send,
    read: impl FnOnce() -> Result<()> + Send,
) -> Result<Duration> {
    let (written, read) = on_two_cores(write, || {
        let start = Instant::now();
        read().map(|()| start.elapsed())
    });
    read.and_then(|elapsed| written.map(|()| elapsed))
}

/// A count and a checksum of what one subscriber has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub changes: u64,
    checksum: u64,
    /// The sum of all the checksums so far, which differs if changes come in another order.
    order: u64,
}

impl Tally {
    /// Reads every byte. The usual lengths are spelled out, so that this compiles to the same code
    /// whether or not the compiler knows the caller's lengths.
    #[inline(always)]
    pub fn add(&mut self, key: &[u8], value: &[u8]) {
        const SMALL: usize = Size::Small.value_bytes();
        let sum = match (key.len(), value.len()) {
            (KEY_BYTES, SMALL) => sum(&key[..KEY_BYTES]).wrapping_add(sum(&value[..SMALL])),
            _ => sum_of_any_length(key, value),
        };
        self.changes += 1;
        self.checksum = self.checksum.wrapping_add(sum);
        self.order = self.order.wrapping_add(self.checksum);
    }

    /// Whether both have read the same changes, in whatever order.
    pub fn has_the_changes_of(&self, other: &Self) -> bool {
        (self.changes, self.checksum) == (other.changes, other.checksum)
    }
}

#[inline(never)]
fn sum_of_any_length(key: &[u8], value: &[u8]) -> u64 {
    sum(key).wrapping_add(sum(value))
}

#[inline(always)]
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    let rest = rest.iter().map(|&byte| u64::from(byte));
    words.fold(0, u64::wrapping_add).wrapping_add(rest.sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(spoil: impl Fn(u64, &mut Vec<u8>) -> bool + Sync) -> Result<Duration> {
        let mut work = Workload::new(Size::Small);
        work.changes = 1000;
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
        for byte in [0, 50, 99] {
            let flip = |index, value: &mut Vec<u8>| {
                value[byte] ^= u8::from(index == 7);
                true
            };
            assert!(round(flip).is_err(), "byte {byte}");
        }
    }
}
