//! The `history` target, for format 2. It takes the tables as one of a workload's commits left them,
//! which may be in the middle of a flush, a merge or a removal. It damages rows of the history, with
//! checksums that match, and then uses a feed on them. Any call may fail, but none may panic, loop
//! for ever or allocate much. With no damage, none may fail.

mod host;
mod memory_map;

use std::sync::LazyLock;

use seqfeed::stores::map::{Feed, HISTORY_TABLE, MemoryTables, Options, Retention};
use seqfeed::{Config, Seqno};

pub(crate) use self::host::{TABLES, use_feed};
pub use self::memory_map::MemoryMap;
pub use crate::damage::{set_checksum, varint};
use crate::{Choices, Milestones, damage, node};

const PARTITIONS: u16 = 2;

/// The tables after each commit of the workload.
static VERSIONS: LazyLock<Vec<MemoryTables>> =
    LazyLock::new(|| [workload(false), workload(true)].concat());

pub fn run(input: &[u8]) -> Milestones {
    let mut choices = Choices::new(input);
    let mut tables = VERSIONS[choices.below(VERSIONS.len())].clone();
    let damages = choices.pick(&[0, 1, 1, 1, 1, 2, 2, 4]);
    for _ in 0..damages {
        let rows = tables.rows_mut(HISTORY_TABLE);
        if choices.one_in(16) {
            // A row from another time is well formed, but does not fit the others.
            let other = VERSIONS[choices.below(VERSIONS.len())].rows(HISTORY_TABLE);
            let key = damage::pick_key(&mut choices, other).unwrap();
            rows.insert(key.clone(), other[&key].clone());
        } else if let Some(key) = damage::pick_key(&mut choices, rows) {
            damage::row(&mut choices, rows, key, |key, row| set_checksum(key, row));
        }
    }
    use_feed(&mut choices, tables, PARTITIONS, damages == 0)
}

/// The sizes are so small that a few dozen changes make several segments and runs.
pub fn options(partitions: u16, retains: bool) -> Options {
    let config = Config::new()
        .partitions(partitions)
        .memory_budget_bytes(2048 * usize::from(partitions));
    let options = Options::new(config)
        .table(TABLES[0])
        .divide_sizes(512)
        .keep_tombstones(2);
    match retains {
        true => options
            .keep_history(Retention::Bytes(600))
            .keep_old_values(true),
        false => options.drop_history(true),
    }
}

/// Leaves every kind of row in the history.
fn workload(retains: bool) -> Vec<MemoryTables> {
    let map = MemoryMap::new(MemoryTables::default());
    let options = options(PARTITIONS, retains).table(TABLES[1]);
    let (feed, mut background) = Feed::attach_unthreaded(map.clone(), options).unwrap();
    let (mut stepper, mut bytes) = (background.stepper(), [0; 2048]);
    fastrand::Rng::with_seed(retains.into()).fill(&mut bytes);
    let (mut choices, engine) = (Choices::new(&bytes), feed.engine());
    map.record(|| {
        for round in 0..24 {
            host::write(&mut choices, &feed).unwrap();
            node::run_until_idle(&mut stepper, std::time::Instant::now());
            match round {
                12 => _ = engine.purge(0, Seqno::MAX).unwrap(),
                16 => feed.drop_table(TABLES[1]).unwrap(),
                17 => _ = feed.create_table(TABLES[1]).unwrap(),
                23 => engine.delete_partition(1).unwrap(),
                _ => {}
            }
        }
    })
}
