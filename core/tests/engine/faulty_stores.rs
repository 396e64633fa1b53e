//! A store that fails, panics or lies ends one stream, with the cause.

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    BoxError, Chunk, Edit, Engine, MAX_KEY_BYTES, OpenError, PartitionId, RecvError,
    RecvTimeoutError, Request, Scanned, Seqno, Store, StoreError, Subscription, TryRecvError, View,
};

use crate::support::*;

fn failure(feed: &mut Subscription) -> StoreError {
    match feed.recv_timeout(DEADLINE) {
        Err(RecvTimeoutError::Recv(RecvError::Store {
            partition: 0,
            cause,
            ..
        })) => cause,
        other => panic!("expected the store's failure, not {other:?}"),
    }
}

#[test]
fn an_error_or_a_panic_ends_the_stream_and_the_thread_lives_on() {
    let (host, _background) = TestHost::on_disk(tiny(2), |host| host.fill(0, 3, 1));
    let host = TestHost::threaded_on(host.store.clone(), tiny(2).backfill_threads(1));
    let cases = [
        (Call::View, Fault::Error, "the store failed: no View today"),
        (Call::View, Fault::Panic, "the store panicked: View blew up"),
        (Call::Scan, Fault::Error, "the store failed: no Scan today"),
        (Call::Scan, Fault::Panic, "the store panicked: Scan blew up"),
    ];
    for (seqno, (call, fault, message)) in (1..).zip(cases) {
        let mut feed = host.subscribe(
            host.subscribe(Request::from_now().partitions([1]))
                .positions(),
        );
        host.store.inject(call, fault);
        assert_eq!(causes::with_causes(&failure(&mut feed)), message);
        host.store.heal();
        assert_eq!(host.store.seen().open_views, 0);

        let mut checker = Checker::default();
        host.fill(1, seqno, 1);
        checker.follow(&mut feed, |checker| checker.seqno(1) == seqno);
        assert_eq!(checker.changes, 1, "the other stream goes on");
        checker.follow(&mut host.subscribe(feed.positions()), |checker| {
            checker.seqno(0) == 3
        });
        assert_eq!(checker.changes, 4, "and a new subscription gets the rest");
    }
}

#[test]
fn a_store_that_fails_at_open_is_an_error() {
    for call in [Call::Load, Call::Sync, Call::View, Call::Save] {
        for fault in [Fault::Error, Fault::Panic] {
            let store = SpyStore::default();
            store.inject(call, fault);
            assert!(
                matches!(Engine::open(store, tiny(1)), Err(OpenError::Store(_))),
                "{call:?}"
            );
        }
    }
}

#[test]
fn a_stream_does_not_wait_for_a_stepper_that_is_gone() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 9, 250));
    let mut feed = host.subscribe(Request::from_start());
    next_batch(&mut feed, &mut background.stepper());
    assert!(matches!(
        feed.try_recv(),
        Err(TryRecvError::Recv(RecvError::Store { .. }))
    ));
}

/// A store whose views claim to end at 5, and answer every scan with the given function.
#[derive(Clone)]
struct LyingStore(MemoryStore, fn(&mut Chunk) -> Scanned);

impl Store for LyingStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.0.load_state()
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.0.save_state(states)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.0.sync()
    }

    fn view(&self, _: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(self.clone()))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.0.purge(partition, through)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.0.clear(partition)
    }
}

impl View for LyingStore {
    fn high_seqno(&self) -> Seqno {
        Seqno(5)
    }

    fn purge_seqno(&self) -> Seqno {
        Seqno::ZERO
    }

    fn scan(&mut self, _: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        Ok(self.1(chunk))
    }
}

fn push(chunk: &mut Chunk, seqnos: &[u64], key_bytes: usize) -> Scanned {
    for &seqno in seqnos {
        chunk.push(Edit::put(&vec![0; key_bytes], b"").at(Seqno(seqno)));
    }
    Scanned::All
}

#[test]
fn a_scan_that_breaks_its_contract_delivers_nothing() {
    let expect = |scan: fn(&mut Chunk) -> Scanned, expected: &str| {
        let engine = Engine::open(LyingStore(MemoryStore::new(), scan), tiny(1)).unwrap();
        let cause = failure(&mut engine.subscribe(Request::from_start()).unwrap());
        assert_eq!(
            cause.to_string(),
            format!("the store broke its contract: {expected}")
        );
    };
    expect(
        |chunk| push(chunk, &[2, 1], 1),
        "a scan gave seqno 1 after 2",
    );
    expect(
        |chunk| push(chunk, &[2, 2], 1),
        "a scan gave seqno 2 after 2",
    );
    expect(
        |chunk| push(chunk, &[1, 6], 1),
        "a view that ends at 5 gave seqno 6",
    );
    expect(
        |chunk| push(chunk, &[1, 2], 300),
        "a scan pushed seqno 2 into a full chunk",
    );
    expect(
        |chunk| push(chunk, &[1], MAX_KEY_BYTES + 1),
        "at seqno 1, the key has 16385 bytes; the limit is 16384",
    );
    expect(
        |_| Scanned::Part,
        "a scan after seqno 0 neither ended nor gave a change",
    );
}

#[test]
fn a_change_that_was_published_and_never_committed_is_not_passed_over() {
    let host = TestHost::threaded(tiny(1));
    host.put("committed", [0; 5000]);
    let partition = host.partition(0);
    let mut transaction = partition.begin().unwrap();
    transaction
        .put(b"too large for memory", &[0; 5000])
        .unwrap();
    transaction.publish(seqfeed::Durability::Synced);
    let cause = failure(&mut host.subscribe(Request::from_start())).to_string();
    assert!(
        cause.ends_with("seqno 2 was published, but a later view ends at 1"),
        "{cause}"
    );
}
