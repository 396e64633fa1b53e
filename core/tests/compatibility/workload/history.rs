//! Leaves, in a host's own `Map`, each kind of row that a history has.
//!
//! The feed has a partition rule, and keeps every version and old values. Two flushes leave segments,
//! a dead list, two runs of the index and retained versions. One transaction stays in the journal.
//!
//! | name | is left |
//! |---|---|
//! | `audit` | reading every version, just after the first transaction |
//! | `filtered` | with one filter in both partitions |
//! | `new` | at zero, in a partition that has been purged |
//! | `owing` | owing a rollback |

use seqfeed::stores::map::{Feed, Options, PartitionRule, Retention};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Durability, Edit, Engine, Event, Request, Seqno};

use super::stamped;
use crate::feeds::{drain, next};
use crate::files::NamedBytes;
use crate::hosts::{MemoryMap, ORDERS, USERS};

/// The history has only the checksum of a value this long.
pub const LONG: &str = "a value that is not inline";

/// The options but for the partition rule and the retention.
pub fn bare_options() -> Options {
    let config = Config::new().partitions(2).seed(100);
    Options::new(config).table(USERS.0).table(ORDERS.0)
}

pub fn options() -> Options {
    (bare_options().partition_by(PartitionRule::Delimiter(b'/')))
        .keep_history(Retention::Bytes(1 << 20))
        .keep_old_values(true)
}

/// Commits edits of the users and of the orders together.
pub fn commit(feed: &Feed, users: &[Edit<'_>], orders: &[Edit<'_>]) {
    let txn = feed.begin_write().unwrap();
    for (table, edits) in [(USERS, users), (ORDERS, orders)] {
        let mut table = txn.open_table(table.0).unwrap();
        (edits.iter()).for_each(|&edit| _ = table.apply(edit).unwrap().unwrap());
    }
    txn.commit().unwrap();
}

pub fn run() -> NamedBytes {
    let map = MemoryMap::default();
    let feed = Feed::attach(map.clone(), options().verify(true)).unwrap();
    let engine = feed.engine();
    let first = [
        "ada/1",
        "ada/2",
        "ada/3",
        "barbara/1",
        "barbara/2",
        "barbara/3",
    ];
    let first = first.map(|key| Edit::put(key.as_bytes(), b"first"));
    let lamp = Edit::put(b"ada/lamp", LONG.as_bytes()).with_metadata(stamped(ORDERS));
    commit(&feed, &first, &[lamp]);
    let audit = Request::from_start().partitions([0]).old_values();
    read_as(engine, "audit", audit);
    feed.compact().unwrap();

    let second = [
        Edit::put(b"ada/1", b"second"),
        Edit::delete(b"barbara/1"),
        Edit::delete(b"barbara/3"),
    ];
    commit(&feed, &second, &[]);
    assert_eq!(engine.purge(1, Seqno(5)).unwrap(), Seqno(5));
    feed.compact().unwrap();
    read_as(engine, "filtered", Request::from_start().collections([0]));
    let new = engine.subscribe_as("new", Request::from_start().partitions([1]));
    new.unwrap().close().wait().unwrap();
    owe_a_rollback(engine);
    feed.close().unwrap();

    // These sizes cut the transaction into several rows. With no thread, nothing flushes them.
    let options = options().divide_sizes(4096).verify(true);
    let (feed, _background) = Feed::attach_unthreaded(map.clone(), options).unwrap();
    let third = [
        Edit::put(b"ada/2", LONG.as_bytes()),
        Edit::expire(b"ada/3").with_metadata(stamped(USERS)),
        Edit::put(b"ada/4", b""),
    ];
    commit(&feed, &third, &[]);
    map.rows()
}

fn read_as(engine: &Engine, name: &str, request: Request) {
    let mut reader = engine.subscribe_as(name, request.until_now()).unwrap();
    drain(&mut reader);
    reader.acknowledge(reader.positions()).unwrap();
    reader.close().wait().unwrap();
}

/// The name ends at a valid position, so that only its flag shows that it owes a rollback.
fn owe_a_rollback(engine: &Engine) {
    let store = MemoryStore::new();
    let other = Engine::open(store.clone(), Config::new().seed(900)).unwrap();
    let partition = other.partition(0).unwrap();
    (store.write(&partition, [Edit::put(b"k", b"v"); 6], Durability::Synced)).unwrap();
    let unrelated = other.subscribe(Request::from_now()).unwrap().positions();

    let request = Request::from_positions(unrelated).partitions([0]);
    let mut reader = engine.subscribe_as("owing", request).unwrap();
    assert!(matches!(next(&mut reader), Some(Event::Rollback(_))));
    reader.close().wait().unwrap();

    let now = engine.subscribe(Request::from_now().partitions([0]));
    let request = Request::from_positions(now.unwrap().positions()).partitions([0]);
    (engine
        .subscribe_as("owing", request)
        .unwrap()
        .close()
        .wait())
    .unwrap();
}
