//! Models of a feed on a map: its compactor and the writer thread, against a host's commits and reads.

use std::rc::Rc;
use std::time::Instant;

use seqfeed_loom::stores::map::{Feed, Map, Options};
use seqfeed_loom::{
    Background, Durability, DurabilityLevel, Edit, Event, Request, Seqno, Topology, TryRecvError,
};

use crate::support::Bound::Preemptions;
use crate::support::{Roles, TinyMap, config, model, work_until_idle};

const TABLE: &str = "rows";
/// With the sizes divided by this, one commit makes a flush due, and a few make no writer help.
const DIVISOR: usize = 2048;

fn attach(map: &TinyMap) -> (Rc<Feed>, Background) {
    let options = Options::new(config())
        .table(TABLE)
        .divide_sizes(DIVISOR)
        .inline_value_bytes(0);
    let (feed, background) = Feed::attach_unthreaded(map.clone(), options).unwrap();
    (Rc::new(feed), background)
}

/// Sets `key` to the seqno that its change gets, so that a reader can compare the two.
fn commit(feed: &Feed, key: &[u8], seqno: u8) {
    let mut txn = feed.begin_write().unwrap();
    txn.set_durability(Durability::Buffered);
    let given = txn
        .open_table(TABLE)
        .unwrap()
        .insert(key, &[seqno])
        .unwrap();
    assert_eq!(given, Seqno(seqno.into()));
    txn.commit().unwrap();
}

/// Returns the seqno that a new view has for `key`, which must be that of the row beside it.
fn view(feed: &Feed, map: &TinyMap, key: &[u8]) -> u64 {
    let (snapshot, mut row) = (map.snapshot().unwrap(), 0);
    snapshot
        .get(TABLE, key, &mut |value| row = value[0].into())
        .unwrap();
    let (seqno, _) = feed.metadata(&*snapshot, 0, key).unwrap().unwrap();
    assert_eq!(seqno.0, row);
    row
}

/// Opens a feed with two keys that only its map has, and steps it `steps` times or until its flush has switched.
fn flush_for(steps: usize) -> (TinyMap, Rc<Feed>, Background, usize) {
    let map = TinyMap::default();
    let (feed, background) = attach(&map);
    commit(&feed, b"a", 1);
    commit(&feed, b"b", 2);
    drop((feed, background));
    let (feed, mut background) = attach(&map);
    let mut stepper = background.stepper();
    let taken = (0..steps)
        .take_while(|_| !map.has_switched() && stepper.step(Instant::now()))
        .count();
    drop(stepper);
    (map, feed, background, taken)
}

/// The switch is queued and then committed, by the compactor or with the host's overwrite. One
/// view looks a key up, and another serves a backfill.
#[test]
fn switch_vs_commit_and_view() {
    static STEPS_TO_SWITCH: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    model(Preemptions(0), |race| {
        race.role(|| {
            STEPS_TO_SWITCH.get_or_init(|| flush_for(usize::MAX).3);
        });
    });
    model(Preemptions(2), |race| {
        let (map, feed, background, _) = flush_for(STEPS_TO_SWITCH.get().unwrap() - 2);
        // A scan lasts only as long as its stepper, which must outlive the race.
        let stepper = Rc::new(std::cell::RefCell::new(
            Box::leak(Box::new(background)).stepper(),
        ));
        let (compactor, writer, reader) = (
            Rc::clone(&stepper),
            Rc::clone(&feed),
            (Rc::clone(&feed), map.clone()),
        );
        let mut subscription = feed
            .engine()
            .subscribe(Request::from_start().include_buffered())
            .unwrap();
        assert!(subscription.try_recv().is_err() && !map.has_switched());
        race.role(move || {
            let mut stepper = compactor.borrow_mut();
            (0..2).for_each(|_| _ = stepper.step(Instant::now()));
        });
        race.role(move || commit(&writer, b"a", 3));
        race.role(move || _ = view(&reader.0, &reader.1, b"a"));
        race.afterwards(move || {
            let seqnos = || [b"a", b"b"].map(|key| view(&feed, &map, key));
            assert!(map.has_switched());
            assert_eq!(seqnos(), [3, 2]);
            let mut stepper = stepper.borrow_mut();
            while stepper.step(Instant::now()) {}
            assert_eq!(seqnos(), [3, 2]);
            let mut values = Vec::new();
            while values.last() != Some(&3) {
                match subscription.try_recv() {
                    Ok(Some(Event::Batch(batch))) => {
                        values.extend(batch.changes().map(|change| change.value()[0]))
                    }
                    Err(TryRecvError::Empty) => assert!(stepper.step(Instant::now())),
                    other => panic!("unexpected {other:?}"),
                }
            }
            assert!(values == [1, 2, 3] || values == [2, 3], "{values:?}");
        });
    });
}

/// The commit that makes a flush due must wake the thread, which may be about to sleep.
#[test]
fn compactor_vs_commit() {
    model(Preemptions(1), |race| {
        let map = TinyMap::default();
        let (feed, mut background) = attach(&map);
        work_until_idle(&mut background);
        race.background(background);
        race.role(move || {
            commit(&feed, b"a", 1);
            map.wait_for_a_flush();
            feed.engine().close();
        });
    });
}

/// The writer thread commits a prepare, which takes both write locks. A transaction reads that
/// prepare's key, and must store its own prepares before that commit can come between.
#[test]
fn commit_with_vs_writer_thread() {
    model(Preemptions(1), |race| {
        let options = Options::new(config()).table(TABLE);
        let (feed, mut background) = Feed::attach_unthreaded(TinyMap::default(), options).unwrap();
        let (topology, level) = (Topology::new(["a"]).unwrap(), DurabilityLevel::Majority);
        feed.engine().set_topology(0, topology).unwrap();
        work_until_idle(&mut background);
        drop(
            feed.engine()
                .prepare(0, Edit::put(b"k", b""), level)
                .unwrap(),
        );
        race.background(background);
        race.role(move || {
            let txn = feed.begin_write().unwrap();
            let mut table = txn.open_table(TABLE).unwrap();
            let has_seen_the_commit = table.get(b"k").unwrap().is_some();
            table.insert(b"a", b"").unwrap();
            table.insert(b"b", b"").unwrap();
            let write = txn.commit_with(level).unwrap();
            let last_prepare = 3 + u64::from(has_seen_the_commit);
            assert_eq!(write.prepared_seqno(), Seqno(last_prepare));
            assert_eq!(write.wait(), Ok(Seqno(6)));
            feed.engine().close();
        });
    });
}
