//! Background compaction, a step at a time. An adapter always has threads, so this uses a map in memory.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use seqfeed::stores::map::{
    ApplyError, Feed, HISTORY_TABLE, Map, MapSnapshot, MemoryTables, Options, WriteBatch,
    WriteError,
};
use seqfeed::{BoxError, Config, Stepper};

use crate::adapters::feeds::{Rows, numbered};
use crate::adapters::history::{DEAD_LIST, rows_of_kind};

/// Far more than any work here takes.
const MAX_STEPS: usize = 2000;
/// A step that fails returns false too, so it takes several in a row to show that the work has stopped.
const IDLE_STEPS: usize = 100;

#[derive(Clone, Default)]
struct MemoryMap(Arc<Mutex<MemoryTables>>);

impl MemoryMap {
    fn history(&self) -> Rows {
        self.0.lock().unwrap().rows(HISTORY_TABLE).clone()
    }
}

impl Map for MemoryMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        Ok(Box::new(self.0.lock().unwrap().clone()))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        self.0.lock().unwrap().apply(batch);
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

fn try_put(feed: &Feed, rows: &Rows) -> Result<(), WriteError> {
    let txn = feed.begin_write()?;
    let mut table = txn.open_table("users")?;
    for (key, value) in rows {
        table.insert(key, value)?;
    }
    txn.commit()
}

/// Steps until there is nothing to do. Returns false if that does not come.
fn becomes_idle(stepper: &mut Stepper<'_>) -> bool {
    let mut idle_steps = 0;
    (0..MAX_STEPS).any(|_| {
        idle_steps = if stepper.step(Instant::now()) {
            0
        } else {
            idle_steps + 1
        };
        idle_steps == IDLE_STEPS
    })
}

#[test]
fn a_compactor_that_meets_damage_fences_the_partitions_and_stops() {
    let map = MemoryMap::default();
    let options = Options::new(Config::new().partitions(1)).table("users");
    let options = options.inline_value_bytes(100).divide_sizes(64);
    let (feed, mut background) = Feed::attach_unthreaded(map.clone(), options).unwrap();
    let mut stepper = background.stepper();
    try_put(&feed, &numbered(0..200, &[1; 100])).unwrap();
    feed.compact().unwrap();
    assert!(becomes_idle(&mut stepper));

    // A flush reads the last dead list before it writes its index run, and the others after.
    let history = map.history();
    let lists = Vec::from_iter(rows_of_kind(&history, DEAD_LIST));
    assert!(lists.len() > 1);
    (map.0.lock().unwrap().rows_mut(HISTORY_TABLE)).insert(lists[0].0.to_vec(), b"damaged".into());
    // This makes one flush due, and is too little for the writer to have to help with it.
    try_put(&feed, &numbered(0..150, &[2; 100])).unwrap();

    let has_stopped = becomes_idle(&mut stepper);
    let stopped = map.history();
    assert!(feed.engine().partition(0).unwrap().begin().is_err());
    assert!(
        has_stopped,
        "the compactor goes on, and the history has grown from {} to {} rows",
        history.len(),
        stopped.len()
    );
    assert!((0..MAX_STEPS).all(|_| !stepper.step(Instant::now())));
    assert!(map.history() == stopped);
}
