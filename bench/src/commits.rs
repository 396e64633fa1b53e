//! The transactions that the benchmarks of real stores commit. The seed is fixed.

use crate::workload::{KEY_BYTES, Size};

/// Values are cut from this much noise, so that a store that compresses gains little.
const NOISE_BYTES: usize = 1 << 20;

/// A key, and the offset in the noise at which its value starts.
pub type Row = ([u8; KEY_BYTES], usize);

#[derive(Clone, Copy, Debug)]
pub enum KeyOrder {
    /// Every second key is an overwrite.
    Random,
    /// Every key is new.
    Ascending,
}

#[derive(Debug)]
pub struct Commits {
    random: fastrand::Rng,
    order: KeyOrder,
    rows: u64,
    /// How many different keys there have been.
    pub keys: u64,
    noise: Vec<u8>,
    size: Size,
}

impl Commits {
    pub fn new(order: KeyOrder, size: Size) -> Self {
        let (mut random, mut noise) = (
            fastrand::Rng::with_seed(1),
            vec![0; NOISE_BYTES + size.value_bytes()],
        );
        random.fill(&mut noise);
        Self {
            random,
            order,
            rows: 0,
            keys: 0,
            noise,
            size,
        }
    }

    fn next_key(&mut self) -> u128 {
        self.rows += 1;
        let is_new = matches!(self.order, KeyOrder::Ascending) || self.rows % 2 == 1;
        self.keys += u64::from(is_new);
        let id = if is_new {
            self.keys
        } else {
            self.random.u64(1..=self.keys)
        };
        match self.order {
            KeyOrder::Random => fastrand::Rng::with_seed(id).u128(..),
            KeyOrder::Ascending => id.into(),
        }
    }

    pub fn next(&mut self, rows: usize) -> Vec<Row> {
        Vec::from_iter((0..rows).map(|_| {
            (
                self.next_key().to_be_bytes(),
                self.random.usize(..NOISE_BYTES),
            )
        }))
    }

    pub fn edits<'a>(&'a self, rows: &'a [Row]) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        (rows.iter())
            .map(|(key, start)| (&key[..], &self.noise[*start..][..self.size.value_bytes()]))
    }
}
