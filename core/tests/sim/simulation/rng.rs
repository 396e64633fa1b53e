//! The random number generator behind every choice in both simulations. It draws from a seed or
//! from a fuzzer's bytes, and the same input always produces the same run.

use fastrand::Rng;

#[derive(Debug)]
pub struct SimRng<'a> {
    /// The fuzzer's unused bytes, or `None` for a seed, which never runs out.
    bytes: Option<&'a [u8]>,
    /// This also takes over once the bytes are used up, so that the run can still converge.
    rng: Rng,
}

#[allow(dead_code, reason = "a fuzz target has no use for seeds")]
impl<'a> SimRng<'a> {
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

impl SimRng<'_> {
    pub(crate) fn is_spent(&self) -> bool {
        self.bytes.is_some_and(<[u8]>::is_empty)
    }

    /// Returns a number in `0..bound`.
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        let width = if bound <= 256 { 1 } else { 2 };
        let Some(bytes) = self.bytes.as_mut().filter(|bytes| !bytes.is_empty()) else {
            // A `u64` is drawn, so that a seed means the same on every target.
            return self.rng.u64(..bound as u64) as usize;
        };
        let taken;
        (taken, *bytes) = bytes.split_at(width.min(bytes.len()));
        let push_byte = |sum: usize, &byte: &u8| sum << 8 | usize::from(byte);
        taken.iter().fold(0, push_byte) % bound
    }

    pub(crate) fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
