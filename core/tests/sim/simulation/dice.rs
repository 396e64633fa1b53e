//! The source of every choice.

use fastrand::Rng;

/// Choices from a seed, or from a fuzzer's bytes.
#[derive(Debug)]
pub struct Dice<'a> {
    /// `None` for a seed, which never runs out.
    bytes: Option<&'a [u8]>,
    /// Takes over from the bytes, so that a run which has used them up can still heal.
    rng: Rng,
}

#[allow(dead_code, reason = "a fuzz target has no use for seeds")]
impl<'a> Dice<'a> {
    pub fn from_seed(seed: u64) -> Self {
        Self {
            bytes: None,
            rng: Rng::with_seed(seed),
        }
    }

    pub fn from_bytes(bytes: &'a [u8]) -> Self {
        Self {
            bytes: Some(bytes),
            ..Self::from_seed(0)
        }
    }
}

impl Dice<'_> {
    pub(crate) fn is_spent(&self) -> bool {
        self.bytes.is_some_and(<[u8]>::is_empty)
    }

    /// A number in `0..bound`.
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        let width = if bound <= 256 { 1 } else { 2 };
        let Some(bytes) = self.bytes.as_mut().filter(|bytes| !bytes.is_empty()) else {
            // Not `usize`, so that a seed means the same on every target.
            return self.rng.u64(..bound as u64) as usize;
        };
        let taken;
        (taken, *bytes) = bytes.split_at(width.min(bytes.len()));
        taken
            .iter()
            .fold(0, |sum, &byte| sum << 8 | usize::from(byte))
            % bound
    }

    pub(crate) fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
