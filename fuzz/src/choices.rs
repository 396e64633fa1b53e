//! Turns the fuzzer's bytes into a series of decisions, from which the targets build their inputs.
//! Any bytes are valid, and the same bytes always make the same decisions.

use arbitrary::{Arbitrary, Unstructured};
use seqfeed::Seqno;

/// Zeros, and the end of the input, choose what a well-behaved peer would do.
#[derive(Debug)]
pub struct Choices<'a>(Unstructured<'a>);

impl<'a> Choices<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(Unstructured::new(input))
    }

    pub fn is_exhausted(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.0.choose_index(count).unwrap_or(0)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) + 1 == count
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Returns `usual`, except for one time in 32.
    pub fn mostly<T: Arbitrary<'a> + Default>(&mut self, usual: T) -> T {
        if self.one_in(32) { self.any() } else { usual }
    }

    /// Nearly always returns `usual`, and otherwise a neighbour, an extreme or any number.
    pub fn near(&mut self, usual: u64) -> Seqno {
        Seqno(match self.any::<u8>() {
            ..=246 => usual,
            247 => usual.wrapping_sub(1),
            248 => usual.wrapping_add(1),
            249 => usual.wrapping_add(2),
            250 => 0,
            251 => u64::MAX,
            252 => u64::MAX - 1,
            253 => u64::MAX - 4,
            254 => self.any::<u8>().into(),
            255 => self.any(),
        })
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.bytes(len).unwrap_or_default()
    }

    /// Returns a section of a frame, which is empty half of the time, as most real ones are.
    pub fn section(&mut self, most: usize) -> &'a [u8] {
        if self.one_in(2) {
            self.bytes(most)
        } else {
            &[]
        }
    }

    /// Now and then, changes one of `bytes`.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        if !bytes.is_empty() && self.one_in(32) {
            bytes[self.below(bytes.len())] = self.any();
        }
    }
}
