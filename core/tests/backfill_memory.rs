//! A feed on redb takes the same memory to write and to backfill, however many rows it has.
//!
//! This test has its own process, because it counts every thread. `--nocapture` shows the counts.

#![cfg(feature = "redb")]

#[path = "memory_bound/meter.rs"]
mod meter;

use redb::{Database, TableDefinition};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Durability, Event, Request};

const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
const CACHE_BYTES: usize = 1 << 20;
/// Four chunks are in flight, the reader holds one, and one more allows for everything else.
const CHUNKS_BYTES: usize = 6 * (256 << 10);

fn peak_bytes_of_a_backfill(rows: u128) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let attach = |cache_bytes| {
        let path = folder.path().join("rows.redb");
        let database = Database::builder()
            .set_cache_size(cache_bytes)
            .create(path)
            .unwrap();
        // The attach then leaves no background work, which would be counted too.
        let options = Options::new(Config::new()).table(TABLE).verify(true);
        RedbFeed::attach(database, options).unwrap()
    };
    {
        let feed = attach(1 << 30);
        let transaction = feed.begin_write().unwrap();
        let mut table = transaction.open_table(TABLE).unwrap();
        for row in 0..rows {
            table.insert(&row.to_be_bytes(), &[7; 100]).unwrap();
        }
        drop(table);
        transaction.commit().unwrap();
    }

    let (feed, mut read) = (attach(CACHE_BYTES), 0);
    let peak = meter::process_peak_bytes(|| {
        let request = Request::from_start().until_now();
        let mut changes = feed.engine().subscribe(request).unwrap();
        while let Some(Event::Batch(batch)) = changes.recv().unwrap() {
            read += batch.changes().count() as u128;
        }
    });
    assert_eq!((read, feed.engine().stats().backfills), (rows, 1));
    peak
}

/// The history's sizes are divided by 16, so that a small table reaches the largest flush.
fn peak_bytes_of_writing(rows: u32) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let database = Database::builder()
        .set_cache_size(CACHE_BYTES)
        .create(folder.path().join("rows.redb"))
        .unwrap();
    let options = Options::new(Config::new().memory_budget_bytes(CACHE_BYTES))
        .table(TABLE)
        .divide_sizes(16);
    let feed = RedbFeed::attach(database, options).unwrap();
    meter::process_peak_bytes(|| {
        for first in (0..rows).step_by(500) {
            let mut transaction = feed.begin_write().unwrap();
            if first % 10_000 != 0 {
                transaction.set_durability(Durability::Buffered);
            }
            let mut table = transaction.open_table(TABLE).unwrap();
            for row in first..first + 500 {
                // Every second row is an overwrite.
                let key = if row % 2 == 0 { row } else { row / 4 * 2 };
                table.insert(&key.to_be_bytes(), &[7; 100]).unwrap();
            }
            drop(table);
            transaction.commit().unwrap();
        }
        feed.compact().unwrap();
    })
}

#[test]
fn ten_times_the_rows_take_the_same_memory() {
    for rows in [30_000, 300_000] {
        let peak = peak_bytes_of_writing(rows);
        println!("writing {rows} rows: {} KiB", peak >> 10);
        // The cache and the log have a MiB each. The rest is for a flush and for redb's transactions.
        assert!(
            (CACHE_BYTES..5 * CACHE_BYTES).contains(&peak),
            "{peak} bytes"
        );
    }
    for rows in [30_000, 300_000] {
        let peak = peak_bytes_of_a_backfill(rows);
        println!("a backfill of {rows} rows: {} KiB", peak >> 10);
        let expected = 256 << 10..=CACHE_BYTES + CHUNKS_BYTES;
        assert!(expected.contains(&peak), "{peak} bytes");
    }
}
