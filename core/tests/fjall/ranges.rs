//! Ranges and prefixes inside a transaction, against a model.

use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeBounds;

use fastrand::Rng;
use seqfeed::Durability::Synced;
use seqfeed::MAX_KEY_BYTES;
use seqfeed::stores::fjall::{Range, WriteError};

use crate::support::*;

fn random_key(rng: &mut Rng) -> Vec<u8> {
    match rng.u8(..20) {
        0 => vec![0xff; rng.usize(31..35)],
        _ => Vec::from_iter((0..rng.usize(..4)).map(|_| rng.choice([0, 1, 0xfe, 0xff]).unwrap())),
    }
}

fn random_bound(rng: &mut Rng) -> Bound<Vec<u8>> {
    match rng.u8(..3) {
        0 => Unbounded,
        1 => Included(random_key(rng)),
        _ => Excluded(random_key(rng)),
    }
}

/// Takes rows from either end, and compares each with the model's.
fn check(rng: &mut Rng, mut rows: Range<'_>, model: &Rows, has: impl Fn(&Vec<u8>) -> bool) {
    let mut expected = model.clone().into_iter().filter(|(key, _)| has(key));
    let back_in_four = rng.u8(..=4);
    loop {
        let (row, expected) = match rng.u8(..4) < back_in_four {
            true => (rows.next_back(), expected.next_back()),
            false => (rows.next(), expected.next()),
        };
        assert_eq!(row.transpose().unwrap(), expected);
        if expected.is_none() {
            return;
        }
    }
}

#[test]
fn ranges_and_prefixes_see_the_stored_rows_under_the_transactions_writes() {
    let (feed, mut model, rng) = (fresh(options(2)), Rows::new(), &mut Rng::with_seed(3));
    for round in 0..12 {
        let txn = feed.begin_write().unwrap();
        let mut table = txn.open_table(USERS).unwrap();
        for step in 0..40 {
            let key = random_key(rng);
            if rng.u8(..3) == 0 {
                table.remove(&key).unwrap();
                model.remove(&key);
            } else {
                table.insert(&key, &[round, step]).unwrap();
                model.insert(key, vec![round, step]);
            }
            let (bounds, prefix) = ((random_bound(rng), random_bound(rng)), random_key(rng));
            let rows = table.range(bounds.clone());
            check(rng, rows, &model, |key| bounds.contains(key));
            let rows = table.prefix(&prefix);
            check(rng, rows, &model, |key| key.starts_with(&prefix));
        }
        txn.commit().unwrap();
    }
}

#[test]
fn a_transaction_can_write_as_it_iterates() {
    let feed = fresh(options(2));
    put(&feed, &numbered(0..3000, b"old"), Synced);
    let txn = feed.begin_write().unwrap();
    let (mut table, mut count) = (txn.open_table(USERS).unwrap(), 0);
    for row in table.prefix("key-") {
        assert_eq!(row.unwrap().0, key(2 * count));
        table.remove(&key(2 * count + 1)).unwrap();
        count += 1;
    }
    txn.commit().unwrap();
    let even = numbered((0..3000).step_by(2), b"old");
    assert_eq!((count, applied(&read_all(&feed), 0)), (1500, even));
}

#[test]
fn an_unfed_table_has_ranges_and_no_bound_is_too_long() {
    let (feed, huge) = (fresh(options(1)), vec![7; 70_000]);
    plain_put(feed.database(), NOTES, &numbered(0..3, b"stored"));
    let txn = feed.begin_write().unwrap();
    let mut notes = txn.open_unfed_table(NOTES).unwrap();
    notes.remove(&key(1)).unwrap();
    notes.insert(&key(3), b"stored").unwrap();
    let rows: Result<Rows, _> = notes.prefix("").unwrap().rev().collect();
    assert_eq!(rows.unwrap(), numbered([0, 2, 3], b"stored"));
    assert!(matches!(
        notes.range(huge.as_slice()..),
        Err(WriteError::Table(_))
    ));

    let mut users = txn.open_table(USERS).unwrap();
    users.insert(&huge[..MAX_KEY_BYTES], b"").unwrap();
    assert_eq!(
        users
            .range(..huge.as_slice())
            .rev()
            .map(Result::unwrap)
            .count(),
        1
    );
    assert_eq!(users.range(huge.as_slice()..).count(), 0);
    assert_eq!(users.prefix(&huge).count(), 0);
}
